"""Conversations that hold their replies, such as a server's logs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError
from dflash_forge.measure.prompt_files import read_entries
from dflash_forge.measure.prompts import Prompt, message_of, prompt_of

_FORMAT = (
    "Use a JSON list or JSON Lines of objects with `messages`, each ending in the assistant's "
    "reply. For prompts alone, use --prompts."
)


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str = ""  # what the server's parser took out of it

    @classmethod
    def of(cls, message: Mapping[str, Any], text: str) -> Reply:
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        return cls(text, reasoning if isinstance(reasoning, str) else "")


def conversations_from(
    text: files.PathLike | Sequence[Mapping[str, Any]],
) -> list[tuple[Prompt, Reply]]:
    """From a file, or a list of the objects that such a file holds."""
    entries: list[tuple[str, Any]]
    if isinstance(text, str | os.PathLike):
        entries = read_entries(text)
    else:
        entries = [(f"text[{index}]", entry) for index, entry in enumerate(text)]
    if not entries:
        raise ForgeError("text-invalid", "The list of conversations is empty.", _FORMAT)
    return [_conversation(entry, place) for place, entry in entries]


def _conversation(entry: Any, place: str) -> tuple[Prompt, Reply]:
    if _uses_tools(entry):
        raise ForgeError(
            "text-invalid",
            f"{place} uses tools, whose definitions and calls are not rendered here, "
            "so its tokens would not be those that the target saw.",
            "Keep the conversations without tools.",
        )
    match entry:
        case {"messages": [*turns, {"role": "assistant"} as last]} if turns:
            content = last.get("content") or ""  # null where the reply ended while reasoning
            reply = Reply.of(last, message_of({**last, "content": content}, place)["content"])
            if not (reply.text or reply.reasoning):
                raise ForgeError("text-invalid", f"{place} has a reply without text.", "Remove it.")
            return prompt_of({**entry, "messages": turns}, place), reply
    raise ForgeError(
        "text-invalid",
        f"{place} is not a conversation that ends in the assistant's reply.",
        _FORMAT,
    )


def _uses_tools(entry: Any) -> bool:
    match entry:
        case {"messages": [*turns]}:
            calls = (turn.get("tool_calls") for turn in turns if isinstance(turn, Mapping))
            return bool(entry.get("tools")) or any(calls)
    return False
