"""JSON as people save it. What an engine would refuse is read all the same, and reported."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dflash_forge.core import files, limits
from dflash_forge.core.findings import Finding, ForgeError, warning

# Unclosed strings and comments match to their end, which keeps a scan linear on any input.
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
# By finding code. Strings are matched too, so that nothing inside one is taken for these.
_TOLERATED = {
    "json-comment": ("comment", rf"(?s){_STRING}|((?://|#)[^\n]*|/\*.*?(?:\*/|\Z))"),
    "json-trailing-comma": ("trailing comma", rf"{_STRING}|(,)(?=\s*[}}\]])"),
}
_CONTAINERS = frozenset((dict, list))


class Document(NamedTuple):
    value: Any
    findings: tuple[Finding, ...] = ()


def read_json(path: Path, *, limit: int = limits.CONFIG_BYTES) -> Document:
    return decode_json(files.read_bytes(path, limit), str(path))


def read_json_object(path: Path, *, limit: int = limits.CONFIG_BYTES) -> Document:
    return decode_json_object(files.read_bytes(path, limit), str(path))


def decode_json_object(data: bytes, origin: str) -> Document:
    document = decode_json(data, origin)
    if not isinstance(document.value, dict):
        message = f"{origin} is JSON, but not an object of keys and values."
        raise ForgeError("json-not-object", message, "Check that it is the file you meant.")
    return document


def decode_json(data: bytes, origin: str) -> Document:
    value, findings = parse_json(files.decode_saved_text(data, origin), origin)
    if (encoding := json.detect_encoding(data)) != "utf-8":
        saved = "with a byte-order mark" if encoding == "utf-8-sig" else f"as {encoding.upper()}"
        message = f"{origin} is saved {saved}, which engines refuse."
        findings = (warning("json-encoding", message, "Save it as plain UTF-8."), *findings)
    return Document(value, findings)


def parse_json(text: str, origin: str) -> Document:
    check_value_count(text, origin)
    with suppress(json.JSONDecodeError):
        return _parse_strictly(text, origin)
    findings = []
    for code, (what, pattern) in _TOLERATED.items():
        if first := next((found for found in re.finditer(pattern, text) if found[1]), None):
            message = f"{origin} has a {what} on line {_line(first)}, which engines refuse."
            findings.append(warning(code, message, f"Remove every {what}."))
            text = re.sub(pattern, _blanked, text)
    try:
        value, repeats = _parse_strictly(text, origin)
    except json.JSONDecodeError as failure:
        raise _syntax_error(failure, origin) from None
    return Document(value, (*findings, *repeats))


def check_value_count(text: str, origin: str) -> None:
    """Refuse, before parsing, text whose parsed form would take gigabytes."""
    if len(text) > limits.JSON_VALUES and sum(map(text.count, ",[{")) > limits.JSON_VALUES:
        raise files.past_limit(f"{origin} holds more than {limits.JSON_VALUES:,} JSON values.")


def dump_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def as_saved(config: Any, origin: str) -> dict[str, Any]:
    """A dict or a config of transformers', as it would be read back from its file."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if getattr(value, "shape", None) == ():  # a number of numpy's
            return value.item()
        if str(value).startswith("torch."):  # a dtype, which transformers saves by its name
            return str(value).removeprefix("torch.")
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        text = getattr(config, "to_json_string", partial(json.dumps, config, default=plain))()
    except (TypeError, ValueError) as failure:
        message = f"{origin} cannot be saved as JSON: {failure}."
        raise ForgeError("json-invalid", message, "Use numbers, text, lists and dicts.") from None
    return dict(decode_json_object(text.encode(), origin).value)


def finite_number(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(literal)
    return number


def _parse_strictly(text: str, origin: str) -> Document:
    repeated: list[str] = []

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built = dict(pairs)
        if len(built) < len(pairs):
            repeated.extend(Counter(key for key, _ in pairs) - Counter(built.keys()))
        return built

    try:
        value = json.loads(
            text,
            object_pairs_hook=build_object,
            parse_float=finite_number,
            parse_constant=finite_number,
        )
        _check_depth(value)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        message = f"{origin} nests JSON more than {limits.JSON_DEPTH} levels deep."
        raise files.past_limit(message) from None
    except ValueError:
        message = f"{origin} holds NaN, Infinity or a number too large to represent."
        raise ForgeError("json-invalid", message, "Replace it with an ordinary number.") from None
    named = list(dict.fromkeys(repeated))[:10]
    return Document(value, tuple(_duplicate(key, text, origin) for key in named))


def _check_depth(value: Any) -> None:
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(limits.JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) in _CONTAINERS
        ]
        if not level:
            return
    raise RecursionError


def _duplicate(key: str, text: str, origin: str) -> Finding:
    quoted = json.dumps(key, ensure_ascii=False)
    places = zip(range(4), re.finditer(re.escape(quoted) + r"\s*:", text), strict=False)
    lines = ", ".join(str(_line(place)) for _, place in places)
    return warning(
        "json-duplicate-key",
        f"{origin} gives {quoted} more than once (lines {lines}); the last one is used.",
        "Keep only the one you mean.",
    )


def _line(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1


def _blanked(found: re.Match[str]) -> str:
    """Spaces, so that an error further on keeps its line and column."""
    return re.sub(".", " ", found[0]) if found[1] else found[0]


def _syntax_error(failure: json.JSONDecodeError, origin: str) -> ForgeError:
    message = (
        f"{origin} is not valid JSON: {failure.msg.removesuffix(' at').lower()} "
        f"at line {failure.lineno}, column {failure.colno}."
    )
    fix = (
        "Correct that line. JSON has no curly quotes, no Markdown fence and no Python syntax: "
        "use straight double quotes, true, false and null."
    )
    rest = failure.doc[failure.pos :]
    if not rest.strip():
        fix = "The file stops early: download or save it again."
    elif not rest[0].isascii():  # pasted from a page, and often invisible
        fix = f"Delete or retype each {unicodedata.name(rest[0], 'such character').lower()}."
    return ForgeError("json-invalid", message, fix)
