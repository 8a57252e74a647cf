"""JSON as people save it. What an engine would refuse is read all the same, and reported."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_forge.core import files, limits
from dflash_forge.core.findings import Finding, ForgeError, warning

# Unclosed strings and comments match to their end, which keeps a scan linear on any input.
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|((?://|#)[^\n]*|/\*.*?(?:\*/|\Z))", re.DOTALL)
_STRING_OR_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[}}\]])")
_CONTAINERS = frozenset((dict, list))
_PYTHON_SYNTAX = re.compile(r"'|True|False|None")


@dataclass(frozen=True)
class Document:
    value: Any
    findings: tuple[Finding, ...] = ()


def read_json(path: Path, *, limit: int = limits.CONFIG_BYTES) -> Document:
    return decode_json(files.read_bytes(path, limit), str(path))


def read_json_object(path: Path, *, limit: int = limits.CONFIG_BYTES) -> Document:
    return decode_json_object(files.read_bytes(path, limit), str(path))


def decode_json_object(data: bytes, origin: str) -> Document:
    document = decode_json(data, origin)
    if not isinstance(document.value, dict):
        raise ForgeError(
            "json-not-object",
            f"{origin} is JSON, but not an object of keys and values.",
            "Check that it is the file you meant.",
        )
    return document


def decode_json(data: bytes, origin: str) -> Document:
    text = files.decode_text(data, origin)
    if problem := files.impostor(text[:512].strip().encode(), origin):
        raise problem
    document = parse_json(text, origin)
    encoding = json.detect_encoding(data)
    if encoding == "utf-8":
        return document
    saved_as = "with a byte-order mark" if encoding == "utf-8-sig" else f"as {encoding.upper()}"
    note = warning(
        "json-encoding",
        f"{origin} is saved {saved_as}, which engines refuse.",
        "Save it as plain UTF-8.",
    )
    return Document(document.value, (note, *document.findings))


def parse_json(text: str, origin: str) -> Document:
    check_value_count(text, origin)
    try:
        return _parse_strictly(text, origin)
    except json.JSONDecodeError:
        pass
    text, comment_line = _blank_out(_STRING_OR_COMMENT, text)
    text, comma_line = _blank_out(_STRING_OR_TRAILING_COMMA, text)
    try:
        document = _parse_strictly(text, origin)
    except json.JSONDecodeError as failure:
        raise _syntax_error(failure, origin) from None
    findings = []
    if comment_line:
        message = f"{origin} has a comment on line {comment_line}, which engines refuse."
        findings.append(warning("json-comment", message, "Remove every comment."))
    if comma_line:
        message = f"{origin} has a trailing comma on line {comma_line}, which engines refuse."
        findings.append(warning("json-trailing-comma", message, "Remove the comma."))
    return Document(document.value, (*findings, *document.findings))


def check_value_count(text: str, origin: str) -> None:
    """Refuse, before parsing, text whose parsed form would take gigabytes."""
    if len(text) > limits.JSON_VALUES and sum(map(text.count, ",[{")) > limits.JSON_VALUES:
        raise files.past_limit(f"{origin} holds more than {limits.JSON_VALUES:,} JSON values.")


def dump_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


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
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise _too_deep(origin) from None
    except ValueError:
        raise ForgeError(
            "json-invalid",
            f"{origin} holds NaN, Infinity or a number too large to represent.",
            "Replace it with an ordinary number.",
        ) from None
    if _exceeds_depth(value):
        raise _too_deep(origin)
    named = list(dict.fromkeys(repeated))[:10]
    return Document(value, tuple(_duplicate(key, text, origin) for key in named))


def finite_number(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(literal)
    return number


def _exceeds_depth(value: Any) -> bool:
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(limits.JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) in _CONTAINERS
        ]
        if not level:
            return False
    return True


def _too_deep(origin: str) -> ForgeError:
    return files.past_limit(f"{origin} nests JSON more than {limits.JSON_DEPTH} levels deep.")


def _duplicate(key: str, text: str, origin: str) -> Finding:
    quoted = json.dumps(key, ensure_ascii=False)
    places = zip(range(4), re.finditer(re.escape(quoted) + r"\s*:", text), strict=False)
    lines = ", ".join(str(text.count("\n", 0, place.start()) + 1) for _, place in places)
    return warning(
        "json-duplicate-key",
        f"{origin} gives {quoted} more than once (lines {lines}); the last one is used.",
        "Keep only the one you mean.",
    )


def _blank_out(pattern: re.Pattern[str], text: str) -> tuple[str, int | None]:
    """Replace the pattern's group with spaces, keeping positions. Also gives its first line."""
    starts: list[int] = []

    def blank(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        starts.append(match.start())
        return "\n".join(" " * len(line) for line in match[0].split("\n"))

    blanked = pattern.sub(blank, text)
    return blanked, text.count("\n", 0, starts[0]) + 1 if starts else None


def _syntax_error(failure: json.JSONDecodeError, origin: str) -> ForgeError:
    rest = failure.doc[failure.pos : failure.pos + 8]
    if not failure.doc[failure.pos :].strip():
        fix = "The file stops early: download or save it again."
    elif _PYTHON_SYNTAX.match(rest):
        fix = "This is Python syntax: use double quotes, true, false and null."
    elif rest.startswith("```"):
        fix = "Remove the Markdown fence lines (```) around it."
    elif rest[:1] in "\u201c\u201d":
        fix = "Replace the curly quotes with straight ones."
    else:
        fix = "Correct that line."
    return ForgeError(
        "json-invalid",
        f"{origin} is not valid JSON: {failure.msg.removesuffix(' at').lower()} "
        f"at line {failure.lineno}, column {failure.colno}.",
        fix,
    )
