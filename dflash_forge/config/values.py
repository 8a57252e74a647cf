"""Turning what a file or a flag says into a typed value: "16", 16.0 and 16 are all 16."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dflash_forge.findings import ForgeError


@dataclass(frozen=True)
class Kind:
    description: str
    convert: Callable[[Any], Any]  # raises ValueError
    schema: dict[str, Any]

    def read(self, value: Any, key: str, origin: str) -> Any:
        try:
            return self.convert(value)
        except (ValueError, OverflowError):
            raise ForgeError(
                "config-value-invalid",
                f"In {origin}, {key} is {json.dumps(value)[:80]}, which is not {self.description}.",
                f"Set {key} to {self.description}.",
            ) from None


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(value)
    if not math.isfinite(number := float(value)):
        raise ValueError(value)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _integer(value: Any) -> int:
    if not isinstance(number := _number(value), int):
        raise ValueError(value)
    return number


def _flag(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError(value)
    return word in ("true", "1")


def _only(expected: Any) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, expected):
            raise ValueError(value)
        return value

    return convert


def _each(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(map(convert, _only(list | tuple)(value)))


def _token_ids(value: Any) -> int | tuple[int, ...]:
    return _each(_integer)(value) if isinstance(value, list | tuple) else _integer(value)


_ID = {"type": "integer", "minimum": 0}

COUNT = Kind("a whole number", _integer, {"type": "integer", "minimum": 1})
ID = Kind("a whole number", _integer, _ID)
IDS = Kind(
    "a list of whole numbers",
    _each(_integer),
    {"type": "array", "items": _ID, "minItems": 1, "uniqueItems": True},
)
TOKEN_IDS = Kind(
    "a token id or a list of them", _token_ids, {"type": ["integer", "array"], "items": _ID}
)
NUMBER = Kind("a number", _number, {"type": "number", "exclusiveMinimum": 0})
FLAG = Kind("true or false", _flag, {"type": "boolean"})
TEXT = Kind("text", _only(str), {"type": "string"})
TEXTS = Kind(
    "a list of names",
    _each(_only(str)),
    {"type": "array", "items": {"type": "string"}, "minItems": 1},
)
OBJECT = Kind("a JSON object", _only(dict), {"type": "object"})
