"""A server's reply to one request, whole or streamed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from dflash_forge.engines.server import Counts, text_of


class Step(NamedTuple):
    anchor: int  # the place in the reply of the token that it drafted from
    accepted: int
    drafted: int | None = None  # None where the server does not say


@dataclass(frozen=True)
class Completion:
    """None is what the server does not tell."""

    text: str = ""
    seconds: float = 0
    new_tokens: int | None = None
    counts: Counts | None = None
    reasoning: str = ""  # what the server's parser took out of the text
    reply_ids: list[int] | None = None
    prompt_ids: list[int] | None = None
    prompt_text: str | None = None  # after the server's own chat template
    prompt_length: int | None = None
    steps: tuple[Step, ...] = ()
    steps_are_chunks: bool = False  # of a stream, in which the server may have merged some
    tool_calls: tuple[dict[str, Any], ...] = ()  # a stream gives each in several pieces

    @classmethod
    def of(cls, *pieces: Any, **told: Any) -> Completion:
        """From a chat reply's message, or a stream's deltas. `told` are further fields."""
        text, reasoning, calls = "", "", []
        for each in pieces:
            text += text_of(each, "content") or ""
            reasoning += text_of(each, "reasoning_content") or text_of(each, "reasoning") or ""
            match each:
                case {"tool_calls": list(listed)}:
                    calls += [_function_call(call) for call in listed if isinstance(call, dict)]
        return cls(text, reasoning=reasoning, tool_calls=tuple(calls), **told)

    @property
    def calls_text(self) -> str:
        return "".join("".join(call["function"].values()) for call in self.tool_calls)


def _function_call(call: dict[str, Any]) -> dict[str, Any]:
    function = {key: text_of(call.get("function"), key) or "" for key in ("name", "arguments")}
    return {"id": text_of(call, "id"), "type": "function", "function": function}
