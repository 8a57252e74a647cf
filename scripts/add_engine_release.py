"""Record which model classes a release of an engine has, and which can be tapped.

    python -m scripts.add_engine_release vllm 0.36.0
    python -m scripts.add_engine_release llama_cpp COMMIT --source CHECKOUT

The wheel is downloaded unless --source holds its files. The source is parsed, never run.
The result goes into engines/catalog/NAME_classes.json, which `ModelClasses` reads.
"""

from __future__ import annotations

import argparse
import ast
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from dflash_forge.engines.faults import ABSENT, CAPTURES, PRESENT, version_numbers

CATALOG = Path(__file__).parents[1] / "dflash_forge" / "engines" / "catalog"
FORMAT_VERSION = 1
Marks = dict[str, dict[str, str]]  # "targets" or "drafters", then class name, then its mark


@cache
def statements(root: Path, module: str) -> list[ast.stmt]:
    """A module's top level, with that of its `if` and `try` blocks."""
    path = root.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    found = list(_flat(ast.parse(path.read_bytes()).body)) if path.exists() else []
    for node in found:
        if isinstance(node, ast.ImportFrom) and node.level:
            parent = package.rsplit(".", node.level - 1)[0]
            node.module = ".".join(filter(None, (parent, node.module)))
    return found


def _flat(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _flat(node.body + node.orelse)
        else:
            yield node


def _assigned(node: ast.stmt) -> str | None:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def lineage(root: Path, module: str, name: str) -> Iterator[ast.ClassDef]:
    """A class and its ancestors in the package, through imports and aliases."""
    for node in statements(root, module):
        match node:
            case ast.ClassDef() if node.name == name:
                yield node
                for base in node.bases:
                    plain = base.value if isinstance(base, ast.Subscript) else base
                    if ast.unparse(plain) != name:
                        yield from lineage(root, module, ast.unparse(plain))
                return
            case ast.Assign(value=ast.Name(id=original)) if _assigned(node) == name != original:
                yield from lineage(root, module, original)
                return
            case ast.ImportFrom(module=str(origin)):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        yield from lineage(root, origin, alias.name)
                        return


def has_member(classes: list[ast.ClassDef], member: str) -> bool:
    nodes = (node for each in classes for node in each.body)
    return any(member in (getattr(node, "name", None), _assigned(node)) for node in nodes)


def is_block_drafter(name: str, classes: list[ast.ClassDef]) -> bool:
    names = " ".join([name, *(each.name for each in classes)])
    return "DFlash" in names or "DSpark" in names


def read_vllm(root: Path) -> Marks:
    """The runner demands the SupportsEagle3 protocol, which carries `supports_eagle3`."""
    package = "vllm.model_executor.models"
    tables = {_assigned(node): node for node in statements(root, f"{package}.registry")}

    def entries(table: str) -> Iterator[tuple[str, list[ast.ClassDef]]]:
        node = tables[table]
        assert isinstance(node, ast.Assign)
        for name, (module, class_name) in ast.literal_eval(node.value).items():
            home = module if module.startswith("vllm.") else f"{package}.{module}"
            yield name, list(lineage(root, home, class_name))

    kinds = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
    targets = {}
    for name, classes in (entry for kind in kinds for entry in entries(kind)):
        if classes:
            targets[name] = CAPTURES if has_member(classes, "supports_eagle3") else PRESENT
        else:
            print(f"{name} is left out: its class was not found.", file=sys.stderr)
    speculative = entries("_SPECULATIVE_DECODING_MODELS")
    drafters = {name: PRESENT for name, classes in speculative if is_block_drafter(name, classes)}
    return {"targets": targets, "drafters": drafters}


def read_sglang(root: Path) -> Marks:
    """Each model file lists its classes in EntryClass; the runner looks for one method on them."""
    marks: Marks = {"targets": {}, "drafters": {}}
    for path in sorted((root / "sglang" / "srt" / "models").glob("*.py")):
        module = f"sglang.srt.models.{path.stem}"
        entries = (node for node in statements(root, module) if _assigned(node) == "EntryClass")
        for node in (part for entry in entries for part in ast.walk(entry)):
            classes = list(lineage(root, module, node.id)) if isinstance(node, ast.Name) else []
            if not classes:
                continue
            name = classes[0].name
            if is_block_drafter(name, classes):
                marks["drafters"][name] = PRESENT
            elif has_member(classes, "set_dflash_layers_to_capture"):
                marks["targets"][name] = CAPTURES
            else:
                marks["targets"][name] = PRESENT
    return marks


def _llama_cpp_architectures(root: Path) -> dict[str, bool]:
    """Whether the graph of each LLM_ARCH_ fills `t_layer_inp`, itself or through one it reuses."""
    header = (root / "src/models/models.h").read_text()
    bodies = dict(re.findall(r"^struct (llama_model_\w+)(.*?)^};", header, re.M | re.S))
    builders = {}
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
    """Targets go by their GGUF architecture, and by each class that the converter turns into it."""
    captures = _llama_cpp_architectures(root)
    names = re.findall(r'LLM_ARCH_(\w+),\s*"(.+?)"', (root / "src/llama-arch.cpp").read_text())
    marks = {name: CAPTURES if captures[key] else PRESENT for key, name in names if key in captures}
    constants = (root / "gguf-py/gguf/constants.py").read_text()
    spelled = dict(re.findall(r'MODEL_ARCH\.(\w+):\s*"(.+?)"', constants))
    for path in sorted((root / "conversion").glob("*.py")):
        module = f"conversion.{path.stem}"
        for node in statements(root, module):
            if not isinstance(node, ast.ClassDef):
                continue
            members = (part for each in lineage(root, module, node.name) for part in each.body)
            stated = next((ast.unparse(m) for m in members if _assigned(m) == "model_arch"), "")
            architecture = spelled.get(stated.rpartition(".")[2], "")
            chosen = re.findall(r"self\.model_arch = gguf.MODEL_ARCH.(\w+)", ast.unparse(node))
            others = {marks.get(spelled.get(key, "")) for key in chosen}
            if marks.get(architecture) == PRESENT and CAPTURES in others:
                continue  # it picks the architecture when it runs
            if architecture in marks and architecture != "clip":
                marks |= dict.fromkeys(_registered_names(node), marks[architecture])
    return {"targets": marks, "drafters": {}}


def _registered_names(node: ast.ClassDef) -> Iterator[str]:
    for decorator in node.decorator_list:
        match decorator:
            case ast.Call(func=ast.Attribute(attr="register"), args=names):
                yield from map(ast.literal_eval, names)


READERS = {"vllm": read_vllm, "sglang": read_sglang, "llama_cpp": read_llama_cpp}


def record(path: Path, version: str, marks: Marks) -> None:
    """Numbered releases add up. A commit has no order, so it replaces the one before."""
    is_kept = path.exists() and version_numbers(version)
    old = json.loads(path.read_text()) if is_kept else {"releases": []}
    releases = sorted({*old["releases"], version}, key=lambda each: (version_numbers(each), each))
    new: dict[str, object] = {"version": FORMAT_VERSION, "releases": releases}
    for kind, found in marks.items():
        rows = {}
        for name in sorted({*old.get(kind, ()), *found}):
            row = dict(zip(old["releases"], old.get(kind, {}).get(name, ""), strict=False))
            row[version] = found.get(name, ABSENT)
            rows[name] = "".join(row.get(release, ABSENT) for release in releases)
        new[kind] = rows
    path.write_text(json.dumps(new, indent=1) + "\n")


def download(requirement: str, folder: Path) -> Path:
    """Unpack the Python files of a wheel, without its GPU libraries."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", scratch]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
        with zipfile.ZipFile(next(Path(scratch).iterdir())) as wheel:
            wanted = [name for name in wheel.namelist() if name.endswith((".py", "/METADATA"))]
            wheel.extractall(folder, wanted)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=READERS)
    parser.add_argument("version")
    parser.add_argument("--source", type=Path, help="the unpacked wheel, or llama.cpp's checkout")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = given.source or download(f"{given.engine}=={given.version}", Path(scratch))
        marks = READERS[given.engine](root)
    record(CATALOG / f"{given.engine}_classes.json", given.version, marks)


if __name__ == "__main__":
    main()
