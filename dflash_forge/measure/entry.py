"""One row of a log or a data set: a request, and perhaps its response."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from dflash_forge.core import jsontext, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.sampling import Sampling
from dflash_forge.measure.messages import MEDIA, Conversation, fields, invalid, take, unpacked
from dflash_forge.measure.prompts import Prompt

# Of each group, the first that a row has counts.
_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("prompt", "prompts", "question", "problem", "instruction", "turns", "query", "input")
_REQUESTS = ("request", "request_body", "body", "proxy_server_request", "params", "obj")
_SYSTEMS = ("system", "system_prompt", "system_message", "instructions")
_RESPONSES = ("response", "response_body", "output", "completion", "reply", "answer")
PROMPT_KEYS = (*_CHATS, *_TEXTS, *_REQUESTS)

# These hold more of the request, and an earlier one may hold a later.
_SETTINGS = ("model_parameters", "sampling_params", "generation_config", "params", "extra_body")
_FILTERS = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
_NEUTRAL = _FILTERS | _PENALTIES | {"tool_choice": "auto", "response_format": {"type": "text"}}
# Of the keys that are not read, those that would have changed the reply, and those that cannot.
_DECODING = re.compile(
    r"(guided|structured|thinking|min|top|stop)_(?!logprobs|reason).*|.*_penalty|logit_bias|stop"
    r"|response_format|bad_words|ignore_eos|grammar|(enable_)?think(ing)?|continue_.*|tool_choice"
)
_PROMPT_PART = re.compile(
    r"(?!stream)(.*_)?(context|passage|doc(ument)?|article|background|history|example|option|choice"
    r"|hint|prompt|input|instruction|question|system|message|tool|template|prefix|suffix|text)s?"
)
_ASIDE = re.compile(r"(^|_)(answer|solution|respon|output|complet|expect|test|time|err|agent$|at$)")
_SERVED = re.compile("(choices|role)['\"]:")


def _request_in(row: dict[str, Any]) -> dict[str, Any]:
    inner = (fields(row.get(key)) for key in _REQUESTS)
    return next((_request_in(x) for x in inner if x.keys() & PROMPT_KEYS), row)


class Entry:
    """`left_out` names what is not kept."""

    def __init__(self, given: Any, place: str, seed: int = 0) -> None:
        self.place, self._chat = place, Conversation(place)
        key = "messages" if isinstance(given, list | tuple) else "prompt"
        row = fields(given if isinstance(given, Mapping) else {key: given})
        if "embedding" in str(row.get("url", row.get("call_type"))):
            raise invalid(f"{place} asks for an embedding.", "Keep the requests for text.")
        self._response = take(row, *_RESPONSES)
        match unpacked(row.get("choices")):
            case [{"message": _} | {"text": _, "finish_reason": _}, *_]:
                self._response = {"choices": unpacked(row.pop("choices"))}
        request = _request_in(row)
        self.request, self._is_request = dict(request), request is not row
        self._is_batch, self._error = "custom_id" in row, row.get("error")
        for key in _SETTINGS:
            request = fields(request.pop(key, None)) | request

        self.left_out: set[str] = set()
        if self._is_request and "prompt" in request and "messages" not in request:
            self.left_out.add("a completion's raw form: it goes in as a user's message")
        self._read_messages(request)
        tools, sampling = self._tools(request), self._sampling(request, seed)
        effort = request.pop("reasoning_effort", fields(request.get("reasoning")).get("effort"))
        stated = unpacked(request.pop("chat_template_kwargs", {}))
        options = {**stated, **({"reasoning_effort": effort} if effort else {})} or None
        self._bare = Prompt((), tools=tools, chat_template_kwargs=options, sampling=sampling)
        unread = {key: x for key, x in request.items() if x != _NEUTRAL.get(key)}
        self._is_penalized = bool(unread.keys() & {"logit_bias", *_PENALTIES})
        self._note(unread)
        self._check(self._chat.messages, tools, options)
        jsontext.parse_json(json.dumps([tools, options]), place)  # refuses NaN and deep nesting
        # Below level 3, SGLang's log keeps only the ends of a long text.
        texts = (self._chat.text(x["content"]) for x in self._chat.messages if "obj" in row)
        if any(text[1024:-1024] == "..." for text in texts):
            raise invalid(f"{place} was shortened by SGLang.", "Have it log requests at level 3.")

    def prompts(self) -> Iterator[Prompt]:
        """Up to the last question: a closing answer is for the target to write itself."""
        messages = self._chat.messages
        asked = [at for at, x in enumerate(messages, 1) if x["role"] != "assistant"]
        prompt = replace(self._bare, messages=tuple(messages[: max(asked, default=0)]))
        self.left_out.update(self._chat.lost)
        if any(text.strip() for text in prompt.texts):
            yield prompt
        elif not self._chat.lost:
            raise invalid(f"{self.place} is an empty prompt.", "Remove it.")

    def turns(self) -> Iterator[Prompt]:
        """Each reply that the model wrote, with what came before it."""
        messages, start, response = self._chat.messages, 1, self._response
        # A data set of pairs has the reply's text where a log has the server's response.
        is_plain = isinstance(response, str) and not (self._is_request or _SERVED.search(response))
        if messages and messages[-1]["role"] == "assistant" and not (self._is_request and response):
            response = None  # the conversation holds its replies
        elif messages and (response or self._is_request or self._error):
            start = len(messages)  # the history is the client's word
            response = {"content": response} if is_plain else fields(response).get("body", response)
            self._error = self._error or fields(response).get("error")
            self._chat.add_response(None if self._error else response)
            self._check(messages[start:])
        replies = {at: x for at in range(start, len(messages)) if any(x := self._chat.reply(at))}
        if not replies and not self._error:
            fix = "Put a batch's input and its output in one file. " * self._is_batch
            fix += "For prompts alone, use --prompts."
            raise invalid(f"{self.place} holds no prompt with the assistant's reply.", fix)
        self.left_out.update(self._chat.lost if replies else ["a request that failed"])
        # A server that is told no temperature samples under its own defaults.
        is_logged = response and (self._is_request or not (is_plain or type(response) is list))
        is_sampled = self._is_penalized or bool(is_logged and self._bare.sampling is None)
        for at, reply in replies.items():
            if any(at >= lost_at for lost_at in self._chat.lost.values()):
                self.left_out.add("the replies that depend on a missing part")
            elif messages[at - 1]["role"] == "assistant":
                self.left_out.add("a reply that continues another")
            else:
                reply = reply._replace(is_sampled=is_sampled)
                yield replace(self._bare, messages=tuple(messages[:at]), reply=reply)

    def _read_messages(self, request: dict[str, Any]) -> None:
        if request.keys() & PROMPT_KEYS == {"input"} and "messages" in fields(request["input"]):
            request |= fields(request.pop("input"))
        chats = [key for key in _CHATS if (x := unpacked(request.get(key))) and type(x) is not str]
        key = next((key for key in (*chats, *_TEXTS) if key in request), None)
        if key is None and self._is_batch and (self._response or self._error):
            self._chat.lost["a batch's output, which does not hold the prompts"] = 0
            return
        given = request.pop(key, None) if key else None
        if key == "instruction" and isinstance(given, str) and "input" in request:
            given += f"\n\n{request.pop('input')}"
        match unpacked(given):
            case [{"role": _} | {"from": _, "value": _} | {"type": "message"}, *_] as turns:
                pass
            case [str(text), *later] if not chats and (key == "turns" or type(given) is not str):
                turns = [{"role": "user", "content": text}]  # MT-Bench lacks the replies between
                self.left_out |= {f"all but the first of `{key}`"} if later else set()
            case _ if isinstance(given, str) and not chats:
                turns = [{"role": "user", "content": given}]
            case _:
                raise invalid(f"{self.place} is not a prompt, or an empty one.")
        messages = self._chat.messages
        if system := self._chat.text(take(request, *_SYSTEMS)):
            messages.append({"role": "system", "content": system})
        for turn in turns:
            self._chat.add(turn)
        is_repeated = system and [x["role"] for x in messages[1:2]] == ["system"]
        if is_repeated and messages.pop(1)["content"] != system:
            message = f"{self.place} has a `system` key and another system message."
            raise invalid(message, "Keep one.")

    def _tools(self, request: dict[str, Any]) -> tuple[dict[str, Any], ...] | None:
        tools, given = [], unpacked(take(request, "tools", "functions")) or []
        for tool in map(unpacked, given if isinstance(given, list | tuple) else [given]):
            match tool:
                case {"function": {"name": str()} as function} | ({"name": str()} as function):
                    kept = {k: x for k, x in function.items() if k not in ("type", "cache_control")}
                    if (schema := kept.pop("input_schema", kept.get("parameters"))) is not None:
                        kept["parameters"] = unpacked(schema)
                    tools.append({"type": "function", "function": kept})
                case _:
                    self.left_out.add("a tool that is not a function")
        return tuple(tools) or None

    def _sampling(self, request: dict[str, Any], seed: int) -> Sampling | None:
        for key in request.keys() & {"temperature", *_FILTERS, *_PENALTIES}:
            try:  # a table holds text, perhaps with a decimal comma
                request[key] = float(str(request[key]).replace(",", "."))
            except ValueError:
                raise invalid(f"{self.place} has no number as `{key}`.", "Mend it.") from None
        if (temperature := request.pop("temperature", None)) is None:
            return None
        top_p, top_k, min_p = (request.pop(key, neutral) for key, neutral in _FILTERS.items())
        if not (0 <= temperature < math.inf and top_k < 2**31 and 0 < top_p <= 1 >= min_p >= 0):
            message = f"{self.place} has a temperature, top_p, top_k or min_p that no server takes."
            raise invalid(message, "Mend it.")
        seed = int(own) % 2**63 if (own := str(request.get("seed"))).isdecimal() else seed
        return Sampling(temperature, top_p, int(max(top_k, 0)), seed, min_p)

    def _note(self, unread: dict[str, Any]) -> None:
        said = [message["content"] for message in self._chat.messages]
        for key, value in ((k, x) for k, x in unread.items() if unpacked(x) and x not in said):
            is_prose = isinstance(value, str) and value.count(" ") > 4
            is_part = is_prose or (_PROMPT_PART.fullmatch(key) and type(value) not in (int, float))
            if MEDIA.fullmatch(key):
                self._chat.lost[f"`{key}`"] = 0
            elif _DECODING.fullmatch(key) or (is_part and not _ASIDE.search(key)):
                self.left_out.add(f"`{key[:40]}`")

    def _check(self, *kept: Any) -> None:
        """That it can be sent and stored."""
        text = json.dumps(kept, ensure_ascii=False)
        if len(text) > limits.PROMPT_CHARACTERS:
            message = f"{self.place} is longer than {limits.PROMPT_CHARACTERS:,} characters."
            raise ForgeError("limit-exceeded", message, "Shorten it.")
        if re.search("[\ud800-\udfff]", text):
            raise invalid(f"{self.place} holds half of a \\u surrogate pair.", "Remove it.")
