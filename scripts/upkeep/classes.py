"""Which model classes a release of an engine has, and which of its targets can be tapped.

The result goes into engines/catalog/NAME_classes.json, which `ModelClasses` reads.
"""

from __future__ import annotations

import ast
import inspect
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from dflash_forge.engines.engine import Engine
from dflash_forge.engines.model_classes import ABSENT, CAPTURES, DSPARK_ONLY, PRESENT
from dflash_forge.engines.versions import version_numbers
from scripts.upkeep.capture import why_not_captured
from scripts.upkeep.python_source import Class, defined_name, find_class, statements

FORMAT_VERSION = 1
Marks = dict[str, dict[str, str]]  # "targets" or "drafters", then class name, then its mark


def _is_block_drafter(name: str, model: Class) -> bool:
    names = " ".join([name, *(each.name for each in model.lineage)])
    return "DFlash" in names or "DSpark" in names


def _captures(name: str, model: Class, request: str) -> bool:
    if flaw := why_not_captured(model, request):
        print(f"{name} takes {request}, but cannot be tapped: {flaw}.", file=sys.stderr)
    return not flaw


def read_vllm(root: Path) -> Marks:
    """The runner demands the SupportsEagle3 protocol, which carries `supports_eagle3`."""
    package = "vllm.model_executor.models"
    tables = {defined_name(node): node for node in statements(root, f"{package}.registry")}

    def entries(table: str) -> Iterator[tuple[str, Class]]:
        node = tables[table]
        assert isinstance(node, ast.Assign)
        for name, (module, class_name) in ast.literal_eval(node.value).items():
            home = module if module.startswith("vllm.") else f"{package}.{module}"
            if model := find_class(root, home, class_name):
                yield name, model
            else:
                print(f"{name} is left out: its class was not found.", file=sys.stderr)

    kinds = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
    targets = {}
    for name, model in (entry for kind in kinds for entry in entries(kind)):
        is_asked = model.has("supports_eagle3")
        works = is_asked and _captures(name, model, "set_aux_hidden_state_layers")
        targets[name] = CAPTURES if works else PRESENT
    speculative = entries("_SPECULATIVE_DECODING_MODELS")
    drafters = {name: PRESENT for name, model in speculative if _is_block_drafter(name, model)}
    return {"targets": targets, "drafters": drafters}


# The methods that SGLang's runner looks for on a target. DSpark can use either.
_SGLANG_REQUESTS = {
    "set_dflash_layers_to_capture": CAPTURES,
    "set_dspark_layers_to_capture": DSPARK_ONLY,
}


def read_sglang(root: Path) -> Marks:
    """Each model file lists its classes in EntryClass."""
    marks: Marks = {"targets": {}, "drafters": {}}
    for path in sorted((root / "sglang" / "srt" / "models").glob("*.py")):
        for model in _entry_classes(root, f"sglang.srt.models.{path.stem}"):
            if _is_block_drafter(model.name, model):
                marks["drafters"][model.name] = PRESENT
                continue
            working = (
                mark
                for request, mark in _SGLANG_REQUESTS.items()
                if model.has(request) and _captures(model.name, model, request)
            )
            marks["targets"][model.name] = next(working, PRESENT)
    return marks


def _entry_classes(root: Path, module: str) -> Iterator[Class]:
    for node in statements(root, module):
        if defined_name(node) == "EntryClass":
            names = (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
            yield from filter(None, (find_class(root, module, name) for name in names))


def _llama_cpp_architectures(root: Path) -> dict[str, bool]:
    """Whether the graph of each LLM_ARCH_ fills `t_layer_inp`, itself or through one it reuses."""
    header = (root / "src/models/models.h").read_text()
    bodies = dict(re.findall(r"^struct (llama_model_\w+)(.*?)^};", header, re.M | re.S))
    builders: dict[str, str] = {}
    for path in (root / "src/models").glob("*.cpp"):
        text = path.read_text()
        builders |= dict.fromkeys(re.findall(r"(llama_model_\w+)::build_arch_graph", text), text)

    def captures(model: str, seen: frozenset[str] = frozenset()) -> bool:
        text = bodies.get(model, "") + builders.get(model, "")
        pattern = r"(llama_model_\w+)::graph" if model in builders else r"public (llama_model_\w+)"
        reused = set(re.findall(pattern, text)) - seen - {model}
        return "t_layer_inp[" in text or any(captures(each, seen | {model}) for each in reused)

    switch = (root / "src/llama-model.cpp").read_text()
    cases = re.findall(r"((?:case LLM_ARCH_\w+:\s*)+)return new (\w+)", switch)
    return {
        name: captures(model) for labels, model in cases for name in re.findall(r"H_(\w+)", labels)
    }


def read_llama_cpp(root: Path) -> Marks:
    """Targets go by their GGUF architecture, and by each class that the converter turns into it.

    Drafters are the classes that it turns into the architecture dflash.
    """
    captures = _llama_cpp_architectures(root)
    names = re.findall(r'LLM_ARCH_(\w+),\s*"(.+?)"', (root / "src/llama-arch.cpp").read_text())
    marks = {name: CAPTURES if captures[key] else PRESENT for key, name in names if key in captures}
    constants = (root / "gguf-py/gguf/constants.py").read_text()
    spelled = dict(re.findall(r'MODEL_ARCH\.(\w+):\s*"(.+?)"', constants))
    drafters: dict[str, str] = {}
    for path in sorted((root / "conversion").glob("*.py")):
        module = f"conversion.{path.stem}"
        for node in statements(root, module):
            if not isinstance(node, ast.ClassDef):
                continue
            members = Class(root, module, node).members("model_arch")
            stated = next((ast.unparse(member) for _, member in members), "")
            architecture = spelled.get(stated.rpartition(".")[2], "")
            chosen = re.findall(r"self\.model_arch = gguf.MODEL_ARCH.(\w+)", ast.unparse(node))
            others = {marks.get(spelled.get(key, "")) for key in chosen}
            if marks.get(architecture) == PRESENT and CAPTURES in others:
                continue  # it picks the architecture when it runs
            if architecture == "dflash":
                drafters |= dict.fromkeys(_registered_names(node), PRESENT)
            elif architecture in marks and architecture != "clip":
                marks |= dict.fromkeys(_registered_names(node), marks[architecture])
    return {"targets": marks, "drafters": drafters}


def _registered_names(node: ast.ClassDef) -> Iterator[str]:
    for decorator in node.decorator_list:
        match decorator:
            case ast.Call(func=ast.Attribute(attr="register"), args=names):
                yield from map(ast.literal_eval, names)


READERS = {"vllm": read_vllm, "sglang": read_sglang, "llama.cpp": read_llama_cpp}
_MEANINGS = {
    ABSENT: "absent",
    PRESENT: "present",
    CAPTURES: "tappable",
    DSPARK_ONLY: "tappable by DSpark",
}


def path_of(engine: Engine) -> Path:
    rules = Path(inspect.getfile(engine.code))
    return rules.with_name(f"{rules.stem}_classes.json")


def record(path: Path, version: str, marks: Marks) -> list[str]:
    """Returns a line for each class whose mark is not that of the release before."""
    old = json.loads(path.read_text()) if path.exists() else {"releases": []}
    releases = sorted({*old["releases"], version}, key=lambda each: (version_numbers(each), each))
    new: dict[str, object] = {"version": FORMAT_VERSION, "releases": releases}
    at, news = releases.index(version), []
    for kind, found in marks.items():
        rows = {}
        for name in sorted({*old.get(kind, ()), *found}):
            row = dict(zip(old["releases"], old.get(kind, {}).get(name, ""), strict=False))
            row[version] = found.get(name, ABSENT)
            rows[name] = "".join(row.get(release, ABSENT) for release in releases)
            if at and (before := rows[name][at - 1]) != row[version]:
                news.append(f"{name}: {_MEANINGS[before]} -> {_MEANINGS[row[version]]}")
        new[kind] = rows
    path.write_text(json.dumps(new, indent=1) + "\n")
    return news
