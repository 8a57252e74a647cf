"""The prompts that measurements run on: a built-in set, or a user's file."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_forge.findings import ForgeError
from dflash_forge.io import files, jsontext, limits
from dflash_forge.typed_json import json_property

_FORMATS = (
    "Use a JSON list of strings, JSON Lines (strings, or objects with `prompt` or `messages`), "
    "or plain text with one prompt a line."
)
_STARTS_LIKE_JSON = re.compile(r'(?:(?://|#)[^\n]*\n\s*)*(?:\[\s*(?:["{\]#]|/[/*])|\{\s*["}])')


@dataclass(frozen=True)
class Prompt:
    """A conversation up to the assistant's turn."""

    messages: tuple[dict[str, str], ...]
    kind: str = "custom"  # the built-in prompts are "code", "maths" or "chat"

    @classmethod
    def from_text(cls, text: str, kind: str = "custom") -> Prompt:
        return cls(({"role": "user", "content": text},), kind)

    @json_property
    def label(self) -> str:
        """The last message on one line, for tables."""
        text = " ".join(self.messages[-1]["content"][:400].split())
        return text if len(text) <= 60 else text[:57] + "..."


BUILT_IN_PROMPTS = tuple(
    Prompt.from_text(text, kind)
    for kind, text in (
        ("code", "Write a Python function that reverses a string."),
        ("maths", "A train covers 120 miles in 3 hours. What is its average speed?"),
        ("chat", "Explain in a few sentences why the sky is blue."),
        ("code", "Write a Python function that returns the largest number in a list."),
        ("maths", "Solve 3x + 5 = 20 step by step."),
        ("chat", "Give me three tips for learning a new language."),
        ("code", "Write a Python function that checks whether a number is prime."),
        ("maths", "What is the area of a rectangle 7 cm long and 4 cm wide?"),
    )
)


def prompts_from(prompts: files.PathLike | Sequence[str] | None) -> Sequence[Prompt]:
    """From a file or a list of texts; the built-in ones if there is neither."""
    if prompts is None:
        return BUILT_IN_PROMPTS
    if isinstance(prompts, str | os.PathLike):
        return read_prompts(prompts)
    if not prompts or not all(text.strip() for text in prompts):
        raise ForgeError("prompts-invalid", "A prompt, or the list, is empty.", "Give some text.")
    return [Prompt.from_text(text) for text in prompts]


def read_prompts(path: files.PathLike) -> list[Prompt]:
    path = files.as_path(path)
    text = files.read_text(path, limit=limits.PROMPT_FILE_BYTES).strip()
    if problem := files.impostor(text[:512].encode(), str(path)):
        raise problem
    if "\0" in text:
        raise ForgeError("prompts-invalid", f"{path} is a binary file.", _FORMATS)
    entries = _entries(text, path)
    if not entries:
        raise ForgeError("prompts-invalid", f"{path} holds no prompt.", _FORMATS)
    return [_prompt(entry, f"{path}, {place},") for place, entry in entries]


def _entries(text: str, path: Path) -> list[tuple[str, Any]]:
    """Each prompt as the file gives it, with its place in the file."""
    lines = [(f"line {n}", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line]
    lines = [(place, line) for place, line in lines if line]
    json_lines = [(place, line) for place, line in lines if not line.startswith(("//", "#"))]
    quoted = bool(json_lines) and all(line[0] == line[-1] == '"' for _, line in json_lines)
    named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not (named_json or quoted or _STARTS_LIKE_JSON.match(text)):
        return _within_limit(lines, path)
    if json_lines and re.fullmatch(r'(\{.*\}|".*"),?', json_lines[0][1]):
        return [
            (place, jsontext.parse_json(line.removesuffix(","), f"{path}, {place},").value)
            for place, line in _within_limit(json_lines, path)
        ]
    value = jsontext.parse_json(text, str(path)).value
    items = _within_limit(value if isinstance(value, list) else [value], path)
    return [(f"item {n}", item) for n, item in enumerate(items, 1)]


def _within_limit(entries: list[Any], path: Path) -> list[Any]:
    if len(entries) > limits.PROMPTS:
        raise ForgeError(
            "limit-exceeded",
            f"{path} holds more than {limits.PROMPTS:,} prompts.",
            "Use a sample of them; a few dozen are enough.",
        )
    return entries


def _prompt(entry: Any, place: str) -> Prompt:
    match entry:
        case str(text) | {"prompt": str(text)}:
            prompt = Prompt.from_text(text)
        case {"messages": list(messages)} | {"prompt": list(messages)}:
            turns = [_message(message, place) for message in messages]
            # Chat data sets end with the reference answer, which the target is to write itself.
            while turns and turns[-1]["role"] == "assistant":
                turns.pop()
            prompt = Prompt(tuple(turns))
        case _:
            raise ForgeError("prompts-invalid", f"{place} is not a prompt.", _FORMATS)
    text = "".join(message["content"] for message in prompt.messages)
    if not text.strip():
        raise ForgeError("prompts-invalid", f"{place} is an empty prompt.", "Remove it.")
    if len(text) > limits.PROMPT_CHARACTERS:
        raise ForgeError(
            "limit-exceeded",
            f"{place} is longer than {limits.PROMPT_CHARACTERS:,} characters.",
            "Shorten it.",
        )
    if re.search("[\ud800-\udfff]", text):
        raise ForgeError(
            "prompts-invalid", f"{place} holds half of a \\u surrogate pair.", "Remove it."
        )
    return prompt


def _message(message: Any, place: str) -> dict[str, str]:
    match message:
        case {"role": str(role), "content": str(content)}:
            return {"role": role, "content": content}
        case {"role": str(role), "content": [{"type": "text", "text": str(content)}]}:
            return {"role": role, "content": content}
    raise ForgeError(
        "prompts-invalid",
        f"{place} has a message without a `role` and a text `content`.",
        'Write each message as {"role": "user", "content": "..."}.',
    )
