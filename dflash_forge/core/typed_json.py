"""The JSON form of a dataclass, which gives each report its output and its schema.

Every field is a key, and so is every `json_property`. A property named `_x` gives the key `x`,
in place of a field of that name.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from inspect import getmembers
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

__all__ = ["inline_property", "json_property"]  # mypy exports a renamed import only if told

# For `field(metadata=...)`.
HIDDEN = {"json": "hidden"}
INLINE = {"json": "inline"}  # its keys become the parent's; None has no keys
OPTIONAL = {"json": "optional"}  # left out where it is None

if TYPE_CHECKING:
    from builtins import property as inline_property
    from builtins import property as json_property
else:

    class json_property(property):
        """A property that is also a key."""

    class inline_property(json_property):
        """A property whose keys become the parent's."""


class Key(NamedTuple):
    attribute: str
    mode: str | None


class JsonObject:
    def to_json(self) -> dict[str, Any]:
        return dict(jsonable(self))


@cache
def json_keys(cls: type[Any]) -> dict[str, Key]:
    """Constants such as `format` come first, and keyword-only fields such as `findings` last."""
    ordered = sorted(fields(cls), key=lambda each: each.init)
    keys = {each.name: Key(each.name, each.metadata.get("json")) for each in ordered}
    for attribute, member in getmembers(cls, lambda each: isinstance(each, json_property)):
        name = attribute.removeprefix("_")
        mode = keys[name].mode if name in keys else None
        keys[name] = Key(attribute, "inline" if isinstance(member, inline_property) else mode)
    keys |= {each.name: keys.pop(each.name) for each in ordered if each.kw_only}
    return {name: key for name, key in keys.items() if key.mode != "hidden"}


def jsonable(value: Any) -> Any:
    """The value as JSON would return it: dataclasses become dicts, and tuples lists."""
    kind: type = type(value)
    if is_dataclass(value):
        built: dict[str, Any] = {}
        for name, key in json_keys(kind).items():
            item = jsonable(getattr(value, key.attribute))
            if key.mode == "inline":
                built.update(item or {})
            elif item is not None or key.mode != "optional":
                built[name] = item
        return built
    if isinstance(value, Mapping):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [jsonable(item) for item in value]
    return str(value) if isinstance(value, Path) else value
