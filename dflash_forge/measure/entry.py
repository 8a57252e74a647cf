"""One row of a log or a data set, in whatever form it has, as a request in OpenAI's form."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dflash_forge.core import jsontext, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.sampling import Sampling
from dflash_forge.measure.prompts import Prompt, WrittenReply

FORMATS = (
    "Use plain text with one prompt a line, or JSON, JSON Lines, CSV or Parquet whose rows have "
    "`prompt`, `question`, `messages`, `conversations` or an OpenAI `request`."
)
_JOIN = "To score a batch's replies, merge its input and output rows by `custom_id`."
Message = dict[str, Any]

# Of each group, the first that a row has counts.
_REQUESTS = ("request", "request_body", "body", "proxy_server_request")
_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("prompt", "prompts", "question", "problem", "instruction", "turns", "query", "input")
_SYSTEMS = ("system", "system_prompt", "system_message", "instructions")
_RESPONSES = ("response", "response_body", "output", "completion", "reply", "answer")
_REASONINGS = ("reasoning_content", "reasoning", "thinking")
PROMPT_KEYS = (*_CHATS, *_TEXTS, *_REQUESTS)

_SETTINGS = ("extra_body", "model_parameters", "sampling_params")  # they hold more of the request
_NOTHING: tuple[Any, ...] = (None, "", [], {}, "[]", "{}")
_FILTERS = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
_NUMBERS = ("temperature", *_FILTERS, *_PENALTIES)
_NEUTRAL = _FILTERS | _PENALTIES | {"tool_choice": "auto", "response_format": {"type": "text"}}
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
# Of the keys that are not read, those that would have changed the reply, and those that cannot.
_MEDIA = re.compile(r"(image|audio|video)s?(_url|_path)?|previous_response_id")
_DECODING = re.compile(
    r"(guided|structured|thinking|min|top)_(?!logprobs).*|.*_penalty|logit_bias|response_format"
    r"|stop|bad_words|ignore_eos|grammar|(enable_)?thinking|continue_final_message|tool_choice"
)
_PROMPT_PART = re.compile(
    r"(?!stream)(.*_)?(context|passage|doc(ument)?|article|background|history|example|option|choice"
    r"|hint|prompt|input|instruction|question|system|message|tool|template|prefix|suffix|text)s?"
)
_ASIDE = re.compile(r"answer|solution|respon|output|complet|expect|test|time|date|_at$|err|agent")


def invalid(message: str, fix: str = FORMATS) -> ForgeError:
    return ForgeError("prompts-invalid", message, fix)


def column_name(name: str) -> str:
    return "_".join(name.lower().split())


def unpacked(value: Any) -> Any:
    """Tables and gateways keep objects as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _fields(value: Any) -> dict[str, Any]:
    """Those of an object that say something."""
    items = value.items() if isinstance(value := unpacked(value), Mapping) else ()
    # pandas writes NaN, which alone differs from itself, for an empty cell.
    return {column_name(str(key)): x for key, x in items if x not in _NOTHING and x == x}


def _take(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _request_in(row: dict[str, Any]) -> dict[str, Any] | None:
    for inner in (_fields(row.get(key)) for key in _REQUESTS):
        if inner.keys() & PROMPT_KEYS:
            return _request_in(inner) or inner
    return None


class Entry:
    """A request, and its response if the row has one. `left_out` names what is not kept."""

    def __init__(self, row: Any, place: str, seed: int = 0) -> None:
        self.place = place
        self.left_out: set[str] = set()
        self.messages: list[Message] = []
        self._seen: int | None = None  # messages before the first that lost a part
        row = _fields(row if isinstance(row, Mapping) else {"prompt": row})
        self._response = _take(row, *_RESPONSES)
        match unpacked(row.get("choices")):
            case [{"message": _} | {"text": _, "finish_reason": _}, *_]:
                self._response = {"choices": unpacked(row.pop("choices"))}
        request = _request_in(row) or row
        self.request, self._is_request = dict(request), request is not row
        self._has_failed = bool(row.get("error"))
        for key in _SETTINGS:
            request |= _fields(request.pop(key, None))

        self._is_batch = "custom_id" in row
        if self._is_batch and self._response and not request.keys() & PROMPT_KEYS:
            raise invalid(
                f"{place} is a batch's output, which does not hold the prompts.",
                f"Give the batch's input file as --prompts. {_JOIN}",
            )
        if "embedding" in str(row.get("url", row.get("call_type"))):
            raise invalid(f"{place} asks for an embedding.", "Keep the requests for text.")
        self._read_messages(request)
        if "prompt" in self.request and self._is_request and "messages" not in self.request:
            self.left_out.add("a completion's raw form: it goes in as a user's message")
        tools, options = self._tools(request), self._template_options(request)
        for key in request.keys() & _NUMBERS:  # a table holds text, perhaps with a decimal comma
            try:
                request[key] = float(str(request[key]).replace(",", "."))
            except ValueError:
                raise invalid(f"{place} has a `{key}` that is no number.", "Correct it.") from None
        request = {key: x for key, x in request.items() if x != _NEUTRAL.get(key)}
        self._is_penalized = bool(request.keys() & {"logit_bias", *_PENALTIES})
        sampling = self._sampling(request, seed)
        self._bare = Prompt((), tools=tools, chat_template_kwargs=options, sampling=sampling)
        self._note_unread(request)
        self._check(self.messages, tools, options)
        jsontext.parse_json(json.dumps([tools, options]), place)  # refuses NaN and deep nesting

    def prompts(self) -> Iterator[Prompt]:
        """Up to the last question: a closing answer is for the target to write itself."""
        asked = [at for at, x in enumerate(self.messages, 1) if x["role"] != "assistant"]
        prompt = replace(self._bare, messages=tuple(self.messages[: max(asked, default=0)]))
        if any(text.strip() for text in prompt.texts):
            yield prompt
        elif self._seen is None:
            raise invalid(f"{self.place} is an empty prompt.", "Remove it.")

    def turns(self) -> Iterator[Prompt]:
        """Each reply that the model wrote, with what came before it."""
        messages, start, response = self.messages, 0, self._response
        is_text = isinstance(response, str) and not (self._is_request or '"choices"' in response)
        if messages and messages[-1]["role"] == "assistant" and not (self._is_request and response):
            response = None  # the conversation holds its replies
        elif response or self._is_request or self._has_failed:
            start = len(messages)  # the history is the client's word
            self._add_response({"content": response} if is_text else response)
            self._check(messages[start:])
        replies = {
            at: reply
            for at, message in enumerate(messages)
            if at >= max(start, 1) and any(reply := _written(message))
        }
        if not replies and self._has_failed:
            self.left_out.add("a request that failed")
        elif not replies:
            fix = "For prompts alone, use --prompts." + (f" {_JOIN}" if self._is_batch else "")
            raise invalid(f"{self.place} holds no prompt with the assistant's reply.", fix)
        # A server that is told no temperature samples under its own defaults.
        is_logged = bool(response) and (self._is_request or not (is_text or type(response) is list))
        is_sampled = self._is_penalized or (is_logged and self._bare.sampling is None)
        for at, reply in replies.items():
            if self._seen is not None and at >= self._seen:
                self.left_out.add("the replies that depend on a missing part")
            elif messages[at - 1]["role"] == "assistant":
                self.left_out.add("a reply that continues another")
            else:
                reply = reply._replace(is_sampled=is_sampled)
                yield replace(self._bare, messages=tuple(messages[:at]), reply=reply)

    def _read_messages(self, request: dict[str, Any]) -> None:
        chats = [key for key in _CHATS if isinstance(unpacked(request.get(key)), list | tuple)]
        key = next((key for key in (*chats, *_TEXTS) if key in request), "")
        given = request.pop(key, None)
        match unpacked(given):
            case [{"role": _} | {"from": _} | {"type": "message"}, *_] as turns:
                given = turns
            case {"messages": [*turns]} if key == "input":
                request |= _fields(given)
                given = request.pop("messages", turns)
        if key == "instruction" and isinstance(given, str) and "input" in request:
            given += f"\n\n{request.pop('input')}"
        match unpacked(given) if key == "turns" else given:
            case [str(text), *later] if not chats:  # MT-Bench lacks the replies in between
                self.left_out |= {f"all but the first of `{key}`"} if later else set()
                given = text
        if isinstance(given, str) and not chats:
            given = [{"role": "user", "content": given}]
        if not isinstance(given, list | tuple):
            raise invalid(f"{self.place} is not a prompt, or an empty one.")
        if system := self._content(_take(request, *_SYSTEMS)):
            self.messages.append({"role": "system", "content": system})
        for message in given:
            self._add(message)
        is_repeated = system and [x["role"] for x in self.messages[1:2]] == ["system"]
        if is_repeated and self.messages.pop(1)["content"] != system:
            message = f"{self.place} has a `system` key and another system message."
            raise invalid(message, "Keep one.")

    def _add(self, given: Any, *, joins: bool = True) -> None:
        """A message of the chat API or of ShareGPT, or an item of the Responses API."""
        item = _fields(given)
        role = column_name(str(_take(item, "role", "from") or item.get("type", "")))
        content = _take(item, "content", "value", "output")
        calls = unpacked(item.get("tool_calls") or item.get("function_call"))
        reasoning = self._content(_take(item, *_REASONINGS))
        if role in ("function_call", "tool_call"):
            role, content, calls = "assistant", None, unpacked(content) or item
        elif role == "reasoning":
            role, content, reasoning = "assistant", None, self._content(content)
        role = "tool" if role == "function_call_output" else _ROLES.get(role, role)
        if role == "tool" and not isinstance(content, str | list | None):
            content = json.dumps(content, ensure_ascii=False)
        if role not in ("system", "developer", "user", "assistant", "tool") or (
            role == "user" and not {"content", "value"} & set(map(column_name, given))
        ):
            raise invalid(
                f"{self.place} has a message without a known `role` and a `content`.",
                'Write each message as {"role": "user", "content": "..."}.',
            )
        for key in filter(_MEDIA.fullmatch, item):
            self._lose(f"`{key}`")
        message: Message = {"role": role, "content": self._content(content)}
        if reasoning:
            message["reasoning_content"] = _joined(reasoning)
        if isinstance(item.get("name"), str) and calls is not item:
            message["name"] = item["name"]
        last = self.messages[-1] if self.messages else {}
        # One turn may come as several items: its reasoning, its text, and each call.
        adds = (calls and not content) or not (last.get("content") or "tool_calls" in last)
        if joins and adds and role == last.get("role") == "assistant":
            message = self.messages.pop() | {key: x for key, x in message.items() if x}
        for call in calls if isinstance(calls, list) else [calls] if calls else []:
            made = message.setdefault("tool_calls", [])
            made.append(self._call(_fields(call), f"c{len(self.messages):04}n{len(made):03}"))
            message["content"] = message["content"] or None
        if role == "tool":
            answered = _take(item, "tool_call_id", "call_id") or self._unanswered()
            message |= {"tool_call_id": str(answered)} if answered else {}
        self.messages.append(message)

    def _call(self, call: dict[str, Any], spare_id: str) -> Message:
        function = _fields(call.get("function")) or call
        if not isinstance(function.get("name"), str):
            raise invalid(f"{self.place} has a tool call without a name.", "Remove the row.")
        if not isinstance(arguments := _take(function, "arguments", "parameters") or {}, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {
            "id": str(_take(call, "call_id", "id") or spare_id),
            "type": "function",
            "function": {"name": function["name"], "arguments": arguments},
        }

    def _unanswered(self) -> str | None:
        """The id of the call that a result without one answers. Servers demand it."""
        for results, message in enumerate(reversed(self.messages)):
            if message["role"] != "tool":
                calls = message.get("tool_calls")
                return str(calls[min(results, len(calls) - 1)]["id"]) if calls else None
        return None

    def _content(self, content: Any) -> str | list[dict[str, str]]:
        texts = []
        for part in content if isinstance(content, list | tuple) else [content]:
            match part:
                case str(text) | {"text": str(text)}:
                    texts.append(text)
                case {"type": str(kind)}:
                    self._lose(f"`{kind[:40]}` content")
                case _ if part is not None:
                    raise invalid(f"{self.place} has a `content` that is not text.", "Remove it.")
        return [{"type": "text", "text": x} for x in texts] if len(texts) > 1 else "".join(texts)

    def _lose(self, part: str, at: int | None = None) -> None:
        self.left_out.add(part)
        at = len(self.messages) if at is None else at
        self._seen = at if self._seen is None else min(self._seen, at)

    def _add_response(self, given: Any) -> None:
        if isinstance(given, str) and given.lstrip().startswith(("data:", "event:")):
            given = [unpacked(x) for x in re.findall(r"(?m)^data: ?(\{.*)", given)] or given
        match unpacked(given):
            case {"body": body}:
                self._add_response(body)
            case (
                {"choices": [{"message": Mapping() as message}, *_]}
                | ({"role": "assistant"} | {"content": _} as message)
                | [{"role": "assistant"} as message]
            ):
                self._add({**message, "role": "assistant"}, joins=False)
            case {"choices": [{"text": text}, *_]}:
                self._add({"role": "assistant", "content": text}, joins=False)
            case [{"choices": _}, *_] as chunks:
                self._add(_from_chunks(chunks), joins=False)
            case {"output": [*items]} | [*_, {"response": {"output": [*items]}}]:
                for at, item in enumerate(items):
                    self._add(item, joins=at > 0)
            case {"error": cause} if cause:
                self._has_failed = True
            case _ if isinstance(given, str):
                self._add({"role": "assistant", "content": given}, joins=False)

    def _tools(self, request: dict[str, Any]) -> tuple[Message, ...] | None:
        tools, given = [], unpacked(_take(request, "tools", "functions")) or []
        for tool in map(unpacked, given if isinstance(given, list | tuple) else [given]):
            match tool:
                case {"function": {"name": str()} as function} | ({"name": str()} as function):
                    kept = {key: x for key, x in function.items() if key != "type"}
                    if "parameters" in kept:
                        kept["parameters"] = unpacked(kept["parameters"])
                    tools.append({"type": "function", "function": kept})
                case _:
                    self.left_out.add("a tool that is not a function")
        return tuple(tools) or None

    def _template_options(self, request: dict[str, Any]) -> dict[str, Any] | None:
        options = unpacked(request.pop("chat_template_kwargs", {}))
        if not isinstance(options, Mapping):
            raise invalid(
                f"{self.place} has `chat_template_kwargs` that are no object.", "Mend it."
            )
        effort = request.pop("reasoning_effort", _fields(request.get("reasoning")).get("effort"))
        return {**options, **({"reasoning_effort": effort} if effort else {})} or None

    def _sampling(self, request: dict[str, Any], seed: int) -> Sampling | None:
        if "temperature" not in request:
            return None
        top_p, top_k, min_p = (request.pop(key, neutral) for key, neutral in _FILTERS.items())
        temperature, own_seed = request.pop("temperature"), str(request.get("seed"))
        if not (
            0 <= temperature < math.inf and 0 < top_p <= 1 and 0 <= min_p <= 1 and top_k < 2**31
        ):
            message = f"{self.place} has a temperature, top_p, top_k or min_p that no server takes."
            raise invalid(message, "Correct it.")
        seed = int(own_seed) % 2**63 if own_seed.isdecimal() else seed
        return Sampling(temperature, top_p, int(max(top_k, 0)), seed, min_p)

    def _note_unread(self, request: dict[str, Any]) -> None:
        said = [message["content"] for message in self.messages]
        for key, value in request.items():
            is_prose = isinstance(value, str) and value.count(" ") > 4
            is_part = is_prose or (
                _PROMPT_PART.fullmatch(key) and not isinstance(value, int | float)
            )
            if _MEDIA.fullmatch(key):
                self._lose(f"`{key}`", 0)
            elif _DECODING.fullmatch(key) or (is_part and not _ASIDE.search(key)):
                self.left_out |= {f"`{key[:40]}`"} if value and value not in said else set()

    def _check(self, *kept: Any) -> None:
        """That it can be sent and stored."""
        text = json.dumps(kept, ensure_ascii=False)
        if len(text) > limits.PROMPT_CHARACTERS:
            message = f"{self.place} is longer than {limits.PROMPT_CHARACTERS:,} characters."
            raise ForgeError("limit-exceeded", message, "Shorten it.")
        if re.search("[\ud800-\udfff]", text):
            raise invalid(f"{self.place} holds half of a \\u surrogate pair.", "Remove it.")


def _joined(content: str | list[dict[str, str]] | None) -> str:
    return "".join(x["text"] for x in content) if isinstance(content, list) else content or ""


def _written(message: Message) -> WrittenReply:
    if message["role"] != "assistant":
        return WrittenReply("")
    calls = tuple(message.get("tool_calls", ()))
    return WrittenReply(_joined(message["content"]), message.get("reasoning_content", ""), calls)


def _from_chunks(chunks: list[Any]) -> Message:
    """The message of a streamed reply."""
    message: Message = {"role": "assistant"}
    calls: dict[int, Message] = {}
    for choice in (x for chunk in chunks for x in chunk.get("choices") or () if not x.get("index")):
        delta = _fields(choice.get("delta"))
        for key in delta.keys() & {"content", *_REASONINGS}:
            message[key] = message.get(key, "") + delta[key]
        for piece in delta.get("tool_calls", ()):
            call = calls.setdefault(piece.get("index"), {"id": piece.get("id")})
            for key, text in (piece.get("function") or {}).items():
                call[key] = call.get(key, "") + (text or "")
    return message | {"tool_calls": list(calls.values())}
