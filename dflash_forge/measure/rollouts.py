"""A prompt with its reply, as tokens, and whether such replies are the target's own."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dflash_forge.core.findings import Finding, info, warning
from dflash_forge.core.sampling import Sampling

OWN_SHARE = 0.93  # docs/trace.md argues it


@dataclass(frozen=True)
class Rollout:
    """A trace holds hidden states for every token but the last."""

    tokens: list[int]
    prompt_length: int
    limit: int  # the length at which decoding would have stopped
    row: int = 0  # its first, in a trace
    own: int | None = None  # tokens of the reply that are the target's greedy choice

    @classmethod
    def asking(cls, prompt: Sequence[int], new_tokens: int) -> Rollout:
        return cls(list(prompt), len(prompt), len(prompt) + new_tokens)

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def capacity(self) -> int:
        """The most tokens that it can come to: a written reply may yet get its stop token."""
        return min(len(self.tokens) + 1, self.limit) if self.reply else self.limit

    def ends_in(self, stop_ids: Collection[int]) -> bool:
        return len(self.tokens) > self.prompt_length and self.tokens[-1] in stop_ids


@dataclass(frozen=True)
class Authorship:
    source: str  # "target", "server" or "text"
    own_share: float | None  # of the replies' tokens; None where that was not checked
    temperature: float = 0.0

    @classmethod
    def of(cls, source: str, sampling: Sampling, texts: Sequence[Rollout]) -> Authorship:
        counts = [text.own for text in texts if text.own is not None]
        tokens = sum(len(text.reply) for text in texts)
        share = sum(counts) / tokens if len(counts) == len(texts) else None
        return cls(source, share, sampling.temperature)

    @property
    def is_own(self) -> bool:
        """Whether acceptance on this text tells what a server would see."""
        if self.own_share is None or self.temperature:
            return self.source != "text"
        return self.source == "target" or self.own_share >= OWN_SHARE

    @property
    def findings(self) -> list[Finding]:
        if self.temperature:
            message = (
                f"The replies were sampled at temperature {self.temperature:g}, and are replayed "
                "with greedy drafts. A verdict's thresholds come from greedy replies."
            )
            if self.source == "server":
                message += " Sampled text cannot show that the server runs this target."
            return [info("sampled", message, "Judge a config on greedy replies.")]
        if self.source == "target":
            return []
        if self.own_share is None:
            message = "The trace cannot tell how much of its text is the target's own choice."
        else:
            message = f"{self.own_share:.1%} of the reply tokens are the target's greedy choice."
        if self.is_own:
            return [info("text-own-share", message)]
        message += " Acceptance on other text than its own says little about a drafter."
        return [warning("text-foreign", message, _FOR_OWN_TEXT[self.source])]


_FOR_OWN_TEXT = {
    "server": "Pass the very model that the server runs, quantized or not, as --target. "
    "If only its base can be loaded, take the figures as a guide.",
    "text": "Use replies that this target wrote at temperature 0, with --thinking if it was on, "
    "or pass the same file as --prompts.",
}
