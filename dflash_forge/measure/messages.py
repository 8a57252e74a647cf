"""The messages of any chat API or data set, in OpenAI's form."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from dflash_forge.core import limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.measure.prompts import WrittenReply

Message = dict[str, Any]

FORMATS = (
    "Use plain text with one prompt a line, or JSON, JSON Lines, CSV or Parquet whose rows have "
    "`prompt`, `question`, `messages`, `conversations` or an OpenAI `request`."
)
MEDIA = re.compile(r"(image|audio|video)s?(_url|_path)?|previous_response_id")
_REASONINGS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "function_call_output": "tool",
}


def invalid(message: str, fix: str = FORMATS) -> ForgeError:
    return ForgeError("prompts-invalid", message, fix)


@lru_cache(1000)
def key_name(name: str) -> str:
    """The same for `System Prompt`, `systemPrompt` and `system_prompt`."""
    return "_".join(re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower().split())


def unpacked(value: Any) -> Any:
    """Tables and gateways keep objects as JSON text, and pandas as Python's or NumPy's."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if value.startswith(("{'", "[{'")) and len(value) < limits.PROMPT_CHARACTERS:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # of odd escapes
                    return ast.literal_eval(value.replace("}\n ", "}, "))
            return json.loads(value)
    return value


def fields(value: Any) -> dict[str, Any]:
    """Those of an object that say something."""
    items = value.items() if isinstance(value := unpacked(value), Mapping) else ()
    plain = ((key, x) for key, x in items if not hasattr(x, "requires_grad"))  # no torch tensor
    # pandas writes NaN, which alone differs from itself, for an empty cell.
    return {key_name(str(key)): x for key, x in plain if x not in (None, "", [], {}) and x == x}


def take(found: dict[str, Any], *keys: str) -> Any:
    return next((found.pop(key) for key in keys if key in found), None)


class Conversation:
    def __init__(self, place: str) -> None:
        self.place = place
        self.messages: list[Message] = []
        self.lost: dict[str, int] = {}  # what cannot be sent, and the first message that had it

    def add(self, given: Any, *, joins: bool = True) -> None:
        """A message of OpenAI, Anthropic or ShareGPT, or an item of the Responses API."""
        item = fields(given)
        role = key_name(str(take(item, "role", "from") or item.get("type", "")))
        content, reasoning = take(item, "content", "value", "output"), take(item, *_REASONINGS)
        calls = unpacked(take(item, "tool_calls", "function_call"))
        if role in ("function_call", "tool_call"):
            role, content, calls, item = "assistant", None, unpacked(content) or item, {}
        elif role == "reasoning":
            role, content, reasoning = "assistant", None, content
        role = _ROLES.get(role, "")
        if not role or (role == "user" and not {"content", "value"} & {*map(key_name, given)}):
            raise invalid(
                f"{self.place} has a message without a known `role` and a `content`.",
                'Write each message as {"role": "user", "content": "..."}.',
            )
        for result in (results := _blocks(content, "tool_result")):
            self.add({**result, "role": "tool"})
        if results and results == content:
            return
        if role == "tool" and not isinstance(content, str | list | None):
            content = json.dumps(content, ensure_ascii=False)
        for key in filter(MEDIA.fullmatch, item):
            self.lost.setdefault(f"`{key}`", len(self.messages))

        message: Message = {"role": role, "content": self._content(content)}
        if reasoning := reasoning or [x["thinking"] for x in _blocks(content, "thinking")]:
            message["reasoning_content"] = self.text(reasoning)
        if isinstance(item.get("name"), str):
            message["name"] = item["name"]
        if role == "tool" and (call_id := self._answered_call(item)):
            message["tool_call_id"] = str(call_id)
        last = self.messages[-1] if self.messages else {}
        # One turn may come as several items: its reasoning, its text, and each call.
        adds = (calls and not content) or not (last.get("content") or "tool_calls" in last)
        if joins and adds and role == last.get("role") == "assistant":
            message = self.messages.pop() | {key: x for key, x in message.items() if x}
        calls = calls or _blocks(content, "tool_use")
        for call in calls if isinstance(calls, list) else [calls]:
            made = message.setdefault("tool_calls", [])
            made.append(self._call(fields(call), f"c{len(self.messages):04}n{len(made):03}"))
            message["content"] = message["content"] or None
        self.messages.append(message)

    def add_response(self, given: Any) -> None:
        """The reply in a server's response, whole or streamed, if it holds one."""
        if isinstance(given, str) and given.lstrip().startswith(("data:", "event:")):
            given = [unpacked(x) for x in re.findall(r"(?m)^data: ?(\{.*)", given)] or given
        match unpacked(given):
            case (
                {"choices": [{"message": Mapping() as message}, *_]}
                | {"message": Mapping() as message}
                | ({"role": "assistant"} | {"content": _} as message)
                | [{"role": "assistant"} as message]
            ):
                self.add({**message, "role": "assistant"}, joins=False)
            case [{"choices": _}, *_] as chunks:
                self.add(_from_chunks(chunks), joins=False)
            case {"output": [*items]} | [*_, {"response": {"output": [*items]}}]:
                for at, item in enumerate(items):
                    self.add(item, joins=at > 0)
            case {"choices": [{"text": text}, *_]}:
                self.add_response({"content": text})
            case said if said and isinstance(given, str):
                self.add_response({"content": given})

    def reply(self, at: int) -> WrittenReply:
        """Empty unless that message is the assistant's."""
        said = self.messages[at] if self.messages[at]["role"] == "assistant" else {}
        text, calls = self.text(said.get("content")), tuple(said.get("tool_calls", ()))
        return WrittenReply(text, said.get("reasoning_content", ""), calls)

    def text(self, given: Any) -> str:
        content = self._content(given)
        return content if isinstance(content, str) else "".join(x["text"] for x in content)

    def _content(self, given: Any) -> str | list[dict[str, str]]:
        texts = []
        for part in given if isinstance(given, list | tuple) else [given]:
            match part:
                case str(text) | {"text": str(text)}:
                    texts.append(text)
                case None | {"type": "thinking" | "tool_use" | "tool_result"}:
                    pass  # these go elsewhere in the message
                case {"type": str(kind)}:
                    self.lost.setdefault(f"`{kind[:40]}` content", len(self.messages))
                case _:
                    raise invalid(f"{self.place} has a `content` that is not text.", "Remove it.")
        return [{"type": "text", "text": x} for x in texts] if len(texts) > 1 else "".join(texts)

    def _call(self, call: dict[str, Any], spare_id: str) -> Message:
        function = fields(call.get("function")) or call
        if not isinstance(function.get("name"), str):
            raise invalid(f"{self.place} has a tool call without a name.", "Remove the row.")
        arguments = take(function, "arguments", "parameters", "input") or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {
            "id": str(take(call, "call_id", "id") or spare_id),
            "type": "function",
            "function": {"name": function["name"], "arguments": arguments},
        }

    def _answered_call(self, result: dict[str, Any]) -> Any:
        """Servers demand its id. Results that give none answer the calls in order."""
        if given := take(result, "tool_call_id", "call_id", "tool_use_id"):
            return given
        for earlier, message in enumerate(reversed(self.messages)):
            if message["role"] != "tool":
                calls = message.get("tool_calls")
                return calls and calls[min(earlier, len(calls) - 1)]["id"]
        return None


def _blocks(content: Any, kind: str) -> list[Any]:
    parts = content if isinstance(content, list) else ()
    return [part for part in parts if isinstance(part, Mapping) and part.get("type") == kind]


def _from_chunks(chunks: list[Any]) -> Message:
    message: Message = {"role": "assistant"}
    calls: dict[int, Message] = {}
    for choice in (x for chunk in chunks for x in chunk.get("choices") or () if not x.get("index")):
        delta = fields(choice.get("delta"))
        for key in delta.keys() & {"content", *_REASONINGS}:
            message[key] = message.get(key, "") + delta[key]
        for piece in delta.get("tool_calls", ()):
            call = calls.setdefault(piece.get("index"), {"id": piece.get("id")})
            for key, text in (piece.get("function") or {}).items():
                call[key] = call.get(key, "") + (text or "")
    return message | {"tool_calls": list(calls.values())}
