"""A source's prompts and replies as the target's tokens."""

from __future__ import annotations

from typing import Any

from dflash_forge.commands.text_source import TextSource
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress
from dflash_forge.engines.client.measure import ProbeSettings
from dflash_forge.engines.client.replies import Served
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.rollouts import Rollout
from dflash_forge.targets.chat import Chat


def known_texts(source: TextSource, chat: Chat) -> list[Rollout]:
    """Each prompt, with its reply if the source holds it."""
    if not source.replies:
        encoded = chat.encode(source.prompts, source.new_tokens)
        return [Rollout.asking(ids, source.new_tokens) for ids in encoded]
    replies = [
        chat.encode_reply(prompt, reply)[: source.new_tokens if source.is_limited else None]
        for prompt, reply in zip(source.prompts, source.replies, strict=True)
    ]
    room = source.new_tokens
    if not source.is_limited:
        room = max(room, 1 + max(map(len, replies)))  # for a stop token, which text leaves out
    texts = []
    for prompt, reply in zip(source.prompts, replies, strict=True):
        (ids,) = chat.encode([prompt], len(reply))
        texts.append(Rollout(ids + reply, len(ids), len(ids) + room))
    return texts


class ServerTexts:
    def __init__(self, source: TextSource, chat: Chat, progress: Progress, **extra: Any) -> None:
        """`extra` is added to each request."""
        assert source.server
        self.server, self.source, self.chat = source.server, source, chat
        self.progress, self.extra = progress, extra
        self.settings = ProbeSettings(source.new_tokens, source.thinking, **vars(source.sampling))
        self.retokenized = self.other_templates = 0

    def answer(self, index: int, asked: Rollout) -> Rollout:
        """That prompt of the source, with the server's reply."""
        source, prompt = self.source, self.source.prompts[index]
        self.progress("Asking the server for replies", index, len(source.prompts))
        served = self.server.reply(prompt, self.settings, **self.extra)
        return self._text(prompt, asked.tokens, served)

    @property
    def findings(self) -> list[Finding]:
        url, findings = self.server.client.url, []
        if self.retokenized:
            message = (
                f"{url} gave {self.retokenized} replies as text alone. They were tokenized again, "
                "which now and then splits a word otherwise than the server did."
            )
            findings.append(info("server-text-retokenized", message))
        if self.other_templates:
            message = (
                f"{url} counts other numbers of tokens than the target's chat template gives for "
                f"{self.other_templates} prompt(s), and does not tell which tokens it used."
            )
            fix = "Serve the model with the template that lies beside --target."
            findings.append(warning("server-template-differs", message, fix))
        return findings

    def _text(self, prompt: Prompt, ours: list[int], served: Served) -> Rollout:
        ids = served.prompt_ids or ours
        if served.prompt_text and served.prompt_length != len(ids):
            ids = self.chat.tokens_of(served.prompt_text)
        self.other_templates += served.prompt_length not in (None, len(ids))
        self.retokenized += served.reply_ids is None
        reply = served.reply_ids or self.chat.encode_reply(prompt, served.reply)
        tokens, facts = ids + reply[: self.source.new_tokens], self.chat.facts
        if outside := [token for token in tokens if not 0 <= token < facts.vocab_size]:
            raise ForgeError(
                "server-other-model",
                f"{self.server.client.url} used token {outside[0]}, which {facts.name} lacks.",
                "Pass the model that it serves, or that model's unquantized base, as --target.",
            )
        return Rollout(tokens, len(ids), len(ids) + self.source.new_tokens)
