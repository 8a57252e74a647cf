"""The prompts that measurements run on: a built-in set, or a user's file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dflash_forge.core import files, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.redaction import without_secrets
from dflash_forge.core.typed_json import json_property
from dflash_forge.measure.prompt_files import invalid, read_entries


@dataclass(frozen=True)
class Prompt:
    """A conversation up to the assistant's turn."""

    messages: tuple[dict[str, str], ...]
    kind: str = "custom"  # the built-in prompts are "code", "maths" or "chat"

    @classmethod
    def from_text(cls, text: str, kind: str = "custom") -> Prompt:
        return cls(({"role": "user", "content": text},), kind)

    @property
    def texts(self) -> tuple[str, ...]:
        """A key under which to find the same prompt again."""
        return tuple(message["content"] for message in self.messages)

    @json_property
    def label(self) -> str:
        """The last message on one line, for tables."""
        text = " ".join(without_secrets(self.messages[-1]["content"][:400]).split())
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


def prompts_from(prompts: files.PathLike | Sequence[Any] | None) -> Sequence[Prompt]:
    """From a file, or a list of what such a file holds; the built-in ones if there is neither."""
    if prompts is None:
        return BUILT_IN_PROMPTS
    if isinstance(prompts, str | os.PathLike):
        return read_prompts(prompts)
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise invalid("prompts= is neither a path nor a list.", "Give a list of prompts.")
    if not (found := [prompt_of(entry, f"prompts[{n}]") for n, entry in enumerate(prompts)]):
        raise invalid("The list of prompts is empty.", "Give some text.")
    return found


def read_prompts(path: files.PathLike) -> list[Prompt]:
    return [prompt_of(entry, place) for place, entry in read_entries(path)]


def prompt_of(entry: Any, place: str) -> Prompt:
    match entry:
        # MT-Bench's later turns follow replies that the file does not hold.
        case str(text) | {"prompt": str(text)} | {"turns": [str(text), *_]}:
            turns = [{"role": "user", "content": text}]
        case {"messages": [*messages]} | {"prompt": [*messages]} | [*messages]:
            turns = [message_of(message, place) for message in messages]
        case _:
            raise invalid(f"{place} is not a prompt.")
    # Chat data sets end with the reference answer, which the target is to write itself.
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not any(turn["content"].strip() for turn in turns):
        raise invalid(f"{place} is an empty prompt.", "Remove it.")
    if isinstance(entry, Mapping) and entry.get("system"):
        system = message_of({"role": "system", "content": entry["system"]}, place)
        if turns[0]["role"] != "system":
            turns.insert(0, system)
        elif turns[0] != system:
            raise invalid(f"{place} has a `system` key and another system message.", "Keep one.")
    text = "".join(turn["content"] for turn in turns)
    if len(text) > limits.PROMPT_CHARACTERS:
        raise ForgeError(
            "limit-exceeded",
            f"{place} is longer than {limits.PROMPT_CHARACTERS:,} characters.",
            "Shorten it.",
        )
    if re.search("[\ud800-\udfff]", text):
        raise invalid(f"{place} holds half of a \\u surrogate pair.", "Remove it.")
    return Prompt(tuple(turns))


def message_of(message: Any, place: str) -> dict[str, str]:
    match message:
        case {"role": str(role), "content": str(content)}:
            return {"role": role, "content": content}
        case {"role": str(role), "content": [{"type": "text", "text": str(content)}]}:
            return {"role": role, "content": content}
    raise invalid(
        f"{place} has a message without a `role` and a text `content`.",
        'Write each message as {"role": "user", "content": "..."}.',
    )
