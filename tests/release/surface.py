"""What a release offers, described as plain data, and the runs that show it."""

import dataclasses
import inspect
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import typer

import dflash_forge as api
from dflash_forge.cli.app import build_app
from tests.support.cli import forge
from tests.support.engine_servers import Vllm

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASES = sorted(path.parent for path in HERE.glob("*/interface.json"))
TARGET = "example/tiny"
REQUIRED = "<required>"
NEED_TORCH = ("smoke", "recover", "trace", "compare", "tune")

# Run in a copy of a release's `files` folder. URL stands for the stand-in server.
COMMANDS = {
    "inspect": "inspect drafter --tensors --scan",
    "infer-config": "infer-config drafter/model.safetensors -t target -o new.json",
    "validate": "validate drafter -t target",
    "diff": "diff drafter other --values",
    "export": f"export drafter -t {TARGET} --for vllm -o out",
    "probe": "probe URL --smoke smoke.json",
    "smoke": "smoke drafter -t target --trace smoke.trace --against other/config.json --device cpu",
    "recover": "recover planted/drafter -t example/planted --trace planted/trace.safetensors"
    " --config planted/wrong.json -o planted/drafter/config.json --device cpu",
    "trace": "trace -t target --prompts prompts.jsonl --max-new-tokens 4 -o new.trace --device cpu",
    "compare": "compare drafter other -t target --trace smoke.trace --device cpu",
    "tune": "tune drafter -t target --trace smoke.trace --server URL --device cpu",
    "failure": "inspect missing.safetensors",
}
CALLS = {
    "inspect": lambda url: api.inspect("drafter", tensors=True, scan=True),
    "infer-config": lambda url: api.infer_config("drafter/model.safetensors", target="target"),
    "validate": lambda url: api.validate("drafter", target="target"),
    "diff": lambda url: api.diff("drafter", "other", values=True),
    "export": lambda url: api.export("drafter", output="lib", engine="vllm", target="target"),
    "probe": lambda url: api.probe(url, smoke="smoke.json"),
    "smoke": lambda url: api.smoke(
        "drafter", target="target", trace="smoke.trace", against="other/config.json", device="cpu"
    ),
    "recover": lambda url: api.recover(
        "planted/drafter",
        target="example/planted",
        trace="planted/trace.safetensors",
        config="planted/wrong.json",
        device="cpu",
    ),
    "trace": lambda url: api.trace(
        "target", "lib.trace", prompts="prompts.jsonl", max_new_tokens=4, device="cpu"
    ),
    "compare": lambda url: api.compare(
        ["drafter", "other"], target="target", trace="smoke.trace", device="cpu"
    ),
    "tune": lambda url: api.tune(
        "drafter", target="target", trace="smoke.trace", server=url, device="cpu"
    ),
}


def load(path):
    return json.loads(Path(path).read_text())


def cache_as(hub_id, folder):
    """Puts a target in the hub cache `./cache`, so that files record an id and not a path."""
    repo, commit = Path("cache", "models--" + hub_id.replace("/", "--")), "0" * 40
    shutil.copytree(folder, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)


def plant():
    """Inputs for recover, which are too large to store."""
    from tests.support import recover, targets

    Path("planted").mkdir()
    cache_as("example/planted", recover.plant(Path("planted")).target)
    targets.save_config(recover.TRUTH, Path("planted/wrong.json"), target_layer_ids=(0, 1))
    Path("planted/drafter/config.json").unlink()


def run(line):
    with Vllm() as server:
        return forge(*line.replace("URL", server.url).split())


def call(name):
    with Vllm() as server:
        return CALLS[name](server.url)


def _default(value):
    if value is inspect.Parameter.empty:
        return REQUIRED
    return "<callable>" if callable(value) else repr(value)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, _default(each.default)] for each in found]


def _members(cls):
    for name in dir(cls):
        if name.startswith("_") or hasattr(Exception, name):
            continue
        if name not in getattr(cls, "__dataclass_fields__", ()):
            member = getattr(cls, name)
            yield name, parameters(member) if inspect.isroutine(member) else None


def public(name):
    value = getattr(api, name)
    described = {"parameters": parameters(value)}
    if inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        described |= {"fields": [each.name for each in fields], "members": dict(_members(value))}
    return described


def command_line():
    root = typer.main.get_command(build_app([]))
    described = {}
    for name, command in {"": root, **root.commands}.items():
        arguments, flags = [], {}
        for each in command.params:
            default = each.default if isinstance(each.default, str | int | float) else None
            facts = [REQUIRED if each.required else repr(default), each.nargs]
            if each.param_type_name == "argument":
                arguments.append([each.name, *facts])
                continue
            takes = "nothing" if each.is_flag else "values" if each.multiple else "value"
            for flag in each.opts + each.secondary_opts:
                flags[flag] = [*facts, takes, each.envvar, each.opts + each.secondary_opts]
        described[name] = {"arguments": arguments, "flags": flags}
    return described


def finding_codes():
    text = (ROOT / "docs/findings.md").read_text()
    return sorted(set(re.findall(r"^\| `([a-z0-9-]+)` \|", text, re.MULTILINE)))


def _items(value):
    if isinstance(value, Mapping):
        return list(value.values())
    plain = isinstance(value, list | tuple | set | frozenset) and not hasattr(value, "_fields")
    return list(value) if plain else None


def attribute_paths(value, path="", depth=4):
    """Such as `.engines[].effective[].status`, where `[]` is any item of a list or mapping."""
    if (items := _items(value)) is not None:
        return set().union(*(attribute_paths(item, f"{path}[]", depth) for item in items))
    paths = set()
    if depth and type(value).__module__.startswith("dflash_forge"):
        inherited = {name for base in (str, tuple) if isinstance(value, base) for name in dir(base)}
        for name in set(dir(value)) - inherited:
            if not name.startswith("_"):
                paths.add(f"{path}.{name}")
                paths |= attribute_paths(getattr(value, name), f"{path}.{name}", depth - 1)
    return paths


def reaches(report, path):
    """By names alone: the types along the way may be renamed, moved or replaced."""
    values = [report]
    for step in re.findall(r"\[\]|\w+", path):
        if step == "[]":
            values = [item for value in values for item in _items(value) or ()]
        else:
            values = [getattr(value, step) for value in values if hasattr(value, step)]
    return bool(values)


def json_type(value):
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}
    return "null" if value is None else names.get(type(value), "number")


def fits(value, types):
    kind = json_type(value)
    return kind in types or (kind == "integer" and "number" in types)


def nodes(value, path=""):
    yield path, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from nodes(item, f"{path}/{key}")
    elif isinstance(value, list):
        for item in value:
            yield from nodes(item, f"{path}/[]")


def key_paths(report):
    types = {}
    for path, value in nodes(report):
        types.setdefault(path, set()).add(json_type(value))
    return {path: " ".join(sorted(kinds)) for path, kinds in types.items()}


def schema_faults(value, rules, path=""):
    """`rules` maps a path, with `*` for any other key, to its types and its required keys."""
    if path not in rules:
        return
    types, required = (part.split() for part in rules[path])
    if types and not fits(value, types):
        yield f"{path} is {json_type(value)}, not {types}"
    if isinstance(value, dict):
        yield from (f"{path}/{key} is missing" for key in required if key not in value)
        for key, item in value.items():
            step = key if f"{path}/{key}" in rules else "*"
            yield from schema_faults(item, rules, f"{path}/{step}")
    elif isinstance(value, list):
        for item in value:
            yield from schema_faults(item, rules, f"{path}/[]")


def figures(report):
    return {key: report[key] for key in ("acceptance_length", "per_position", "steps")}


def figure_rows(page):
    """The values, not the labels, of the rows of the Figures table that start with a number."""
    section = page.split("## Figures")[1].split("\n## ")[0]
    return re.findall(r"\| (\d[^|]*) \|$", section, re.MULTILINE)
