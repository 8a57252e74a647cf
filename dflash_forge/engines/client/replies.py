"""Replies from the user's running server, as token ids where it gives them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.client.client import Client
from dflash_forge.engines.client.measure import ProbeSettings
from dflash_forge.engines.server import SERVERS, count_of
from dflash_forge.measure.conversations import Reply
from dflash_forge.measure.prompts import Prompt

TIMEOUT = 600  # seconds for one reply
# The first is for vLLM and SGLang, the others for llama.cpp. Each ignores what it does not know.
_ASK_FOR_IDS = {"return_token_ids": True, "return_tokens": True, "verbose": True}


@dataclass(frozen=True)
class Served:
    """A reply, and what the server tells of its tokens. None is what it does not tell."""

    reply: Reply
    reply_ids: list[int] | None
    prompt_ids: list[int] | None
    prompt_text: str | None  # after the server's own chat template
    prompt_length: int | None


class Replier:
    def __init__(self, url: str) -> None:
        self.client = Client.with_key_from_environment(url, TIMEOUT)
        self.request: dict[str, Any] = {}

    def connect(self, target: str) -> None:
        """Of several served models, such as adapters, take the one that is named like `target`."""
        if "model" in self.request:
            return
        listed = self.client.get_json("/v1/models").get("data")
        cards = listed if isinstance(listed, list) else []
        cards = [card for card in cards if isinstance(card, dict) and "id" in card]
        named = [card for card in cards if target in (card["id"], card.get("root"))]
        for card in (named or cards)[:1]:
            self.request["model"] = card["id"]
            for server in SERVERS.values():
                if server.owner == card.get("owned_by"):
                    self.request |= server.request

    def reply(self, prompt: Prompt, settings: ProbeSettings, **extra: Any) -> Served:
        answer = self._post(
            "/v1/chat/completions",
            messages=list(prompt.messages),
            max_tokens=settings.max_new_tokens,
            chat_template_kwargs={"enable_thinking": settings.thinking},
            **settings.sampling,
            **({"seed": settings.seed} if settings.temperature else {}),
            **_ASK_FOR_IDS,
            **extra,
        )
        match answer:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                return _served(answer, choice, message)
        raise self.client.not_understood("its chat reply holds no message")

    def read(self, tokens: list[int]) -> None:
        """Have the server run these tokens, for what it does on the way."""
        self._post("/v1/completions", prompt=tokens, max_tokens=1)

    def _post(self, path: str, **body: Any) -> dict[str, Any]:
        try:
            return self.client.post_json(path, self.request | body)
        except ForgeError as failure:
            if failure.finding.code != "server-timeout":
                raise
            fix = "Wait until the server is idle, or lower --max-new-tokens."
            raise ForgeError("server-timeout", failure.finding.message, fix) from None


def _served(answer: dict[str, Any], choice: dict[str, Any], message: dict[str, Any]) -> Served:
    verbose = answer.get("__verbose")
    verbose = verbose if isinstance(verbose, dict) else {}
    content, prompt = message.get("content"), verbose.get("prompt")
    return Served(
        Reply.of(message, content if isinstance(content, str) else ""),
        _ids(choice.get("token_ids"), choice.get("response_token_ids"), verbose.get("tokens")),
        _ids(answer.get("prompt_token_ids"), choice.get("prompt_token_ids")),
        prompt if isinstance(prompt, str) else None,
        count_of(answer.get("usage"), "prompt_tokens"),
    )


def _ids(*candidates: Any) -> list[int] | None:
    lists = (each for each in candidates if isinstance(each, list) and each)
    return next((each for each in lists if all(type(token) is int for token in each)), None)
