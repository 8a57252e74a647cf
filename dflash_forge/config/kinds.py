"""Turning what a file or a flag says into a typed value: "16", 16.0 and 16 are all 16."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from dflash_forge.core import limits
from dflash_forge.core.findings import ForgeError

# The names in transformers' ACT2FN, and one that only SGLang has.
ACTIVATIONS = (
    *("silu", "swish", "gelu", "gelu_10", "gelu_accurate", "gelu_fast", "gelu_new", "gelu_python"),
    *("gelu_python_tanh", "gelu_pytorch_tanh", "quick_gelu", "hardswish", "laplace", "leaky_relu"),
    *("linear", "mish", "prelu", "relu", "relu2", "relu6", "sigmoid", "sqrtsoftplus", "tanh"),
    "xielu",
)
SERVER_ACTIVATIONS = ("swigluoai",)
_DTYPES = ("bfloat16", "float16", "float32", "float64", "half", "float", "float8_e4m3fn")
_DTYPE_SLIPS = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class Kind:
    description: str
    convert: Callable[[Any], Any]  # raises ValueError
    schema: dict[str, Any]
    # What a converted value must also be, in words and as a test.
    bound: tuple[str, Callable[[Any], bool]] | None = None

    def within(self, description: str, holds: Callable[[Any], bool]) -> Kind:
        return replace(self, bound=(description, holds))

    def broken_bound(self, value: Any) -> str | None:
        return None if self.bound is None or self.bound[1](value) else self.bound[0]

    def accepts(self, value: Any) -> bool:
        """Whether the value is sound as it stands."""
        try:
            return self.convert(value) == value and not self.broken_bound(value)
        except (ValueError, OverflowError):
            return False

    def read(self, value: Any, key: str, origin: str) -> Any:
        try:
            return self.convert(value)
        except (ValueError, OverflowError):
            raise ForgeError(
                "config-value-invalid",
                f"In {origin}, {key} is {json.dumps(value)[:80]}, which is not {self.description}.",
                f"Set {key} to {self.description}.",
            ) from None


def choices(names: Iterable[str]) -> str:
    return f"one of {', '.join(names)}"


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


def _dtype(value: Any) -> str:
    name: str = _only(str)(value).lower().removeprefix("torch.")
    return _DTYPE_SLIPS.get(name, name)


_ID = {"type": "integer", "minimum": 0}

COUNT = Kind("a whole number", _integer, {"type": "integer", "minimum": 1}).within(
    "above zero", lambda count: count > 0
)
DEPTH = COUNT.within(
    f"from 1 to {limits.DRAFTER_LAYERS}", lambda count: 0 < count <= limits.DRAFTER_LAYERS
)
ID = Kind("a whole number", _integer, _ID)
IDS = Kind(
    "a list of whole numbers",
    _each(_integer),
    {"type": "array", "items": _ID, "minItems": 1, "uniqueItems": True},
)
TOKEN_IDS = Kind(
    "a token id or a list of them", _token_ids, {"type": ["integer", "array"], "items": _ID}
)
NUMBER = Kind("a number", _number, {"type": "number", "exclusiveMinimum": 0}).within(
    "above zero, and fit a 32-bit float", lambda number: 1e-38 < number < 1e38
)
FRACTION = NUMBER.within("above zero and at most 1", lambda number: 0 < number <= 1)
EPSILON = NUMBER.within("above zero and below 1", lambda number: 1e-38 < number < 1)
THETA = NUMBER.within("above 1, and fit a 32-bit float", lambda number: 1 < number < 1e38)
FLAG = Kind("true or false", _flag, {"type": "boolean"})
TEXT = Kind("text", _only(str), {"type": "string"})
ACTIVATION = TEXT.within(
    'an activation that transformers has, such as "silu"',
    lambda name: name in (*ACTIVATIONS, *SERVER_ACTIVATIONS),
)
DTYPE = replace(TEXT, convert=_dtype).within(choices(_DTYPES[:3]), lambda name: name in _DTYPES)
TEXTS = Kind(
    "a list of names",
    _each(_only(str)),
    {"type": "array", "items": {"type": "string"}, "minItems": 1},
)
OBJECT = Kind("a JSON object", _only(dict), {"type": "object"})
