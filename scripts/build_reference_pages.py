"""Write the reference pages from the code: python -m scripts.build_reference_pages

docs/commands.md comes from the parsers, docs/json.md from schemas/, and docs/python.md from the
public names.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

import dflash_forge
from dflash_forge.cli.app import build_app
from dflash_forge.cli.arguments import COMMANDS, QUESTIONS

ROOT = Path(__file__).parents[1]
STAMP = "<!-- Written by `python -m scripts.build_reference_pages`. Do not edit. -->"


def reference_pages() -> dict[Path, str]:
    pages = {"commands": _commands(), "json": _json(), "python": _python()}
    return {
        ROOT / f"docs/{name}.md": "\n\n".join(filter(None, [STAMP, *parts])) + "\n"
        for name, parts in pages.items()
    }


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = ([" ".join(c.split()).replace("|", r"\|") for c in row] for row in (headings, *rows))
    head, *body = (f"| {' | '.join(row)} |" for row in cells)
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def _commands() -> Iterator[str]:
    parsers = typer.main.get_command(build_app([])).commands
    yield "# Commands"
    for question, group in QUESTIONS.items():
        rows = [(f"[{name}](#{name})", command.summary) for name, command in group.items()]
        yield _table((question, ""), rows)
    for name, command in COMMANDS.items():
        yield f"## {name}\n\n{command.summary}\n\n```sh\ndflash-forge {name} {command.example}\n```"
        yield _table(("Argument", "Meaning"), [_argument(each) for each in parsers[name].params])


def _argument(parameter: Any) -> tuple[str, str]:
    is_option = parameter.param_type_name == "option"
    flags = ", ".join(parameter.opts + parameter.secondary_opts) if is_option else ""
    notes = [
        parameter.help,
        parameter.required and "Required.",
        parameter.default and f"Default: `{parameter.default}`.",
        parameter.envvar and f"Or set `{parameter.envvar}`.",
    ]
    spelling = " ".join(filter(None, [flags, parameter.metavar]))
    return f"`{spelling}`", " ".join(filter(None, notes))


def _json() -> Iterator[str]:
    yield "# JSON"
    for name in ("failure", *COMMANDS):
        schema = json.loads((ROOT / f"schemas/{name}.schema.json").read_text(encoding="utf-8"))
        yield f"## {name}\n\n[{schema['title']}](../schemas/{name}.schema.json)"
        if name != "failure":  # findings are the same everywhere
            schema["$defs"]["Finding"] = {"type": "[finding](#failure)"}
        yield _table(("Key", "Type", "Holds"), list(_keys(schema, schema["$defs"])))


def _keys(node: Any, definitions: Any, path: str = "") -> Iterator[tuple[str, str, str]]:
    for form in _forms(node, definitions):
        for key, child in form.get("properties", {}).items():
            name = f"{path}.{key}".lstrip(".")
            yield f"`{name}`", _type(child, definitions), child.get("description", "")
            yield from _keys(child, definitions, name)
        for inner, step in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(form.get(inner), dict):
                yield from _keys(form[inner], definitions, path + step)


def _forms(node: Any, definitions: Any) -> list[Any]:
    """The alternatives of a node, with references followed."""
    if "$ref" in node:
        return [definitions[node["$ref"].rpartition("/")[2]]]
    return [form for each in node.get("anyOf", ()) for form in _forms(each, definitions)] or [node]


def _type(node: Any, definitions: Any) -> str:
    names = []
    for form in _forms(node, definitions):
        if "enum" in form:
            names += [f"`{value}`" for value in form["enum"]]
        elif form.get("items"):
            names.append(f"list of {_type(form['items'], definitions)}")
        else:
            names.append(form.get("type", "any"))
    return " or ".join(dict.fromkeys(names))


def _python() -> Iterator[str]:
    public = {name: getattr(dflash_forge, name) for name in dflash_forge.__all__}
    yield "# Python\n\nSee also [an example](ci.md#from-python) and [the options](commands.md)."
    for name, value in sorted(public.items(), key=lambda item: inspect.isclass(item[1])):
        yield f"## {name}"
        if not dataclasses.is_dataclass(value):
            yield _signature(name, value)
        # A dataclass without a docstring is given its signature as one.
        yield "" if (value.__doc__ or "").startswith(f"{name}(") else _docstring(value)
        if inspect.isclass(value):
            yield from _members(value)
        if score := getattr(value, "score", None):
            yield _signature(f"{name}.score", score)


def _docstring(value: Any) -> str:
    return inspect.cleandoc(value.__doc__ or "")


def _signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    lines = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in lines:
            lines.append("*")
        default = getattr(each.default, "__name__", repr(each.default))
        typed = f"{'**' * (each.kind is each.VAR_KEYWORD)}{each.name}: {each.annotation}"
        lines += [typed if each.default is each.empty else f"{typed} = {default}"]
    body = "".join(f"    {line},\n" for line in lines if not line.startswith("self:"))
    returned = "" if inspect.isclass(function) else f" -> {signature.return_annotation}"
    return f"```python\n{name}(\n{body}){returned}\n```"


def _members(cls: type) -> Iterator[str]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    rows = [(f"`{each.name}`", f"`{each.type}`") for each in fields]
    for name, member in inspect.getmembers(cls):
        function = member.fget if isinstance(member, property) else member
        if not name.startswith("_") and inspect.isfunction(function):
            shown = f"`{name}`" if isinstance(member, property) else f"`{name}()`"
            rows.append((shown, f"`{function.__annotations__['return']}` {_docstring(function)}"))
    if rows:
        yield _table(("Attribute", "Type"), rows)


if __name__ == "__main__":
    for path, text in reference_pages().items():
        path.write_text(text, encoding="utf-8")
