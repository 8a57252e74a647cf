"""Write each command's schema from its report class: python -m scripts.build_report_schemas

A field's trailing comment, or a property's docstring, becomes the key's description.
"""

from __future__ import annotations

import inspect
import re
from dataclasses import is_dataclass
from functools import cache, reduce
from operator import or_
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
from typing_extensions import NotRequired, TypedDict, is_typeddict

import dflash_forge
from dflash_forge.commands.report import Report
from dflash_forge.core.jsontext import dump_json
from dflash_forge.core.typed_json import Key, json_keys

ROOT = Path(__file__).parents[1]
DRAFT = "https://json-schema.org/draft/2020-12/schema"


def report_schemas() -> dict[Path, str]:
    failure = _schema(Report, "What any command prints with --json when it exits with status 2")
    failure["properties"]["findings"]["minItems"] = 1
    schemas = {"failure": failure}
    for name in (name for name in dflash_forge.__all__ if name.endswith("Report")):
        command = name.removesuffix("Report").lower().replace("infer", "infer-config")
        schemas[command] = _schema(getattr(dflash_forge, name), f"dflash-forge {command} --json")
    return {ROOT / f"schemas/{name}.schema.json": dump_json(each) for name, each in schemas.items()}


def _schema(report: type, title: str) -> dict[str, Any]:
    _, definitions = msgspec.json.schema_components([_json_type(report)])
    return {
        "$schema": DRAFT,
        **definitions.pop(report.__name__),
        "title": title,
        "$defs": definitions,
    }


@cache
def _json_type(hint: Any) -> Any:
    """The type of `jsonable(value)`, with a TypedDict in place of each dataclass."""
    if is_dataclass(hint):
        return TypedDict(hint.__name__.removeprefix("_"), _key_types(hint))
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return reduce(or_, map(_json_type, arguments))
    if origin not in (None, Literal):
        return origin[tuple(map(_json_type, arguments))]
    return str if hint is Path else hint


def _key_types(cls: type) -> dict[str, Any]:
    fields, types = get_type_hints(cls), {}
    keys = {name: Key(name, None) for name in fields} if is_typeddict(cls) else json_keys(cls)
    for name, key in keys.items():
        if key.attribute in fields:
            hint, description = fields[key.attribute], _comment(cls, key.attribute)
        else:
            getter = getattr(cls, key.attribute).fget
            hint, description = get_type_hints(getter)["return"], inspect.getdoc(getter)
        if key.mode == "inline":
            inner, *none = get_args(hint) or (hint,)
            types |= {k: NotRequired[v] if none else v for k, v in _key_types(inner).items()}
            continue
        if key.mode == "optional":
            hint = reduce(or_, (each for each in get_args(hint) if each is not NoneType))
        hint = _json_type(hint)
        if description:
            hint = Annotated[hint, msgspec.Meta(description=description.replace("None", "null"))]
        types[name] = NotRequired[hint] if key.mode == "optional" else hint
    return types


def _comment(cls: type, field: str) -> str | None:
    found = re.search(rf"^    {field}: .*?  # (.*)$", inspect.getsource(cls), re.MULTILINE)
    return found[1] if found else None


if __name__ == "__main__":
    for path, text in report_schemas().items():
        path.write_text(text, encoding="utf-8")
