"""One request at a time, with the counts that belong to that request alone."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.core.progress import Progress
from dflash_forge.core.typed_json import HIDDEN, INLINE, inline_property, json_property
from dflash_forge.engines.client.client import Client
from dflash_forge.engines.client.counters import Counters, fetch_counters
from dflash_forge.engines.client.figures import Figures, figures_json
from dflash_forge.engines.client.identify import Identity
from dflash_forge.engines.server import Counts, count_of
from dflash_forge.measure.prompts import Prompt

# vLLM updates its counters just after it has sent the reply.
SETTLE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_ATTEMPTS = 3
# After so many in a row, the other prompts are not sent.
_MOST_REFUSALS, _MOST_SILENCES = 10, 2
_SHORTEST_WITH_A_DRAFT = 3


@dataclass(frozen=True)
class ProbeSettings:
    max_new_tokens: int
    thinking: bool = False
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    seed: int | None = None

    @property
    def sampling(self) -> dict[str, float]:
        """Every filter is stated, because each engine has defaults of its own."""
        filters = {
            "top_p": self.top_p,
            "top_k": self.top_k if self.top_k > 0 else -1,
            "min_p": self.min_p,
        }
        is_plain = not (self.temperature or self.top_k > 0 or self.min_p or self.top_p < 1)
        return {"temperature": self.temperature, **({} if is_plain else filters)}


@dataclass(frozen=True)
class Sample:
    prompt: Prompt = field(metadata=INLINE)
    text: str
    tokens: int = field(metadata=HIDDEN)
    seconds: float
    counts: Counts | None = field(metadata=HIDDEN)  # None if the engine reported none
    shared: bool = field(default=False, metadata=HIDDEN)  # other requests moved the counters
    polluted: bool = field(default=False, metadata=HIDDEN)  # and `counts` includes theirs
    templated: bool = True  # the server applied its chat template

    @json_property
    def _new_tokens(self) -> int:
        return self.tokens

    @json_property
    def _other_traffic(self) -> bool:
        return self.shared

    @inline_property
    def figures(self) -> Figures:
        return figures_json(self.counts)


@dataclass(frozen=True)
class FailedPrompt:
    number: int  # counting from 1
    label: str
    cause: Finding


class Prober:
    def __init__(self, client: Client, identity: Identity, settings: ProbeSettings) -> None:
        self.client, self.identity, self.settings = client, identity, settings
        self.server = identity.server
        self.cut_off: ForgeError | None = None  # if the last /metrics page was
        self.has_counters = False
        self.latest = self._counters()
        self.always_busy = self.native_only = False

    def send(
        self, prompts: Sequence[Prompt], progress: Progress
    ) -> tuple[list[Sample], list[FailedPrompt]]:
        """A failed prompt costs no other. Raises the first failure if none succeeded."""
        samples, failed, in_a_row = [], [], 0
        for number, prompt in enumerate(prompts, 1):
            try:
                sample = self.sample(prompt)
            except ForgeError as failure:
                failed.append(FailedPrompt(number, prompt.label, failure.finding))
                in_a_row += 1
                refused = failure.finding.code == "server-error"
                if in_a_row >= (_MOST_REFUSALS if refused else _MOST_SILENCES):
                    break
            else:
                samples.append(replace(sample, text=self.client.redact(sample.text)))
                in_a_row = 0
            progress("Sending prompts", number, len(prompts))
        if not samples:
            cause = failed[0].cause
            raise ForgeError(cause.code, cause.message, cause.fix)
        return samples, failed

    def sample(self, prompt: Prompt) -> Sample:
        """Repeats a request that others overlapped, unless that has already proved hopeless."""
        for _ in range(1 if self.always_busy else _ATTEMPTS):
            sample = self._attempt(prompt)
            if not sample.polluted:
                break
        if sample.counts is None and self.cut_off:
            raise self.cut_off
        self.always_busy = sample.polluted
        if sample.counts is None or sample.polluted:
            return sample
        return replace(sample, counts=sample.counts.within(sample.tokens))

    def _attempt(self, prompt: Prompt) -> Sample:
        before = self._counters()
        moved_while_idle = before != self.latest
        sample = self.request(prompt)
        own = sample.counts
        if before is None or (own and not own.estimated):
            return sample
        increase = self._increase(before, sample)
        if increase and _is_ours(increase, sample, moved_while_idle):
            return replace(sample, counts=increase.counts)
        if own:
            return replace(sample, shared=True)
        return replace(
            sample, counts=increase.counts if increase else None, shared=True, polluted=True
        )

    def _counters(self) -> Counters | None:
        """A page that is cut off is no loss where the replies hold counts too."""
        self.cut_off = None
        if not self.server.token_counter:
            return None
        try:
            counters = fetch_counters(self.client, self.server, expected=self.has_counters)
        except ForgeError as failure:
            if failure.finding.code != "server-reply-incomplete":
                raise
            self.cut_off = failure
            return None
        self.has_counters |= counters is not None
        return counters

    def _increase(self, before: Counters, sample: Sample) -> Counters | None:
        """With counts in the reply to fall back on, the counters are not waited for."""
        deadline = time.monotonic() + (0 if sample.counts else SETTLE_SECONDS)
        while True:
            self.latest = self._counters()
            increase = self.latest.since(before) if self.latest else None
            behind = increase and increase.tokens is not None and increase.tokens < sample.tokens
            if not behind or time.monotonic() >= deadline:
                return increase
            time.sleep(_POLL_SECONDS)

    def request(self, prompt: Prompt) -> Sample:
        """One request, without reading the counters, so several threads may call it."""
        if self.native_only:
            return self._native(prompt) or self._chat(prompt)
        sample = self._chat(prompt)
        if sample.counts is None and sample.tokens >= _SHORTEST_WITH_A_DRAFT:
            native = self._native(prompt)
            if native and native.counts:
                self.native_only = True
                return native
        return sample

    def _chat(self, prompt: Prompt) -> Sample:
        body = {
            **({"model": self.identity.model} if self.identity.model else {}),
            "messages": list(prompt.messages),
            "max_tokens": self.settings.max_new_tokens,
            **self.settings.sampling,
            **({} if self.settings.seed is None else {"seed": self.settings.seed}),
            "chat_template_kwargs": {"enable_thinking": self.settings.thinking},
            **self.server.request,
        }
        began = time.perf_counter()
        reply = self.client.post_json("/v1/chat/completions", body)
        seconds = time.perf_counter() - began
        if (tokens := count_of(reply.get("usage"), "completion_tokens")) is None:
            raise self.client.not_understood("its chat reply has no usage.completion_tokens")
        return Sample(prompt, _text(reply), tokens, seconds, self.server.read_reply(reply))

    def _native(self, prompt: Prompt) -> Sample | None:
        if self.server.native_path is None:
            return None
        sampling = {**self.settings.sampling, "max_new_tokens": self.settings.max_new_tokens}
        text = "\n".join(message["content"] for message in prompt.messages)
        began = time.perf_counter()
        reply = self.client.post_optional_json(
            self.server.native_path, {"text": text, "sampling_params": sampling}
        )
        seconds = time.perf_counter() - began
        if (tokens := count_of(reply.get("meta_info"), "completion_tokens")) is None:
            return None
        return Sample(prompt, "", tokens, seconds, self.server.read_reply(reply), templated=False)


def _is_ours(increase: Counters, sample: Sample, moved_while_idle: bool) -> bool:
    """Whether the counters rose by this one request and nothing else."""
    counts, own = increase.counts, sample.counts
    if own and (own.accepted, own.drafted) != (counts.accepted, counts.drafted):
        return False
    # The last step may accept drafts past the end of the reply.
    width = max(len(counts.reached), -(-counts.drafted // max(counts.steps, 1)))
    if counts.steps + counts.accepted > sample.tokens + width:
        return False
    if increase.tokens is None:
        return own is not None or not moved_while_idle
    return increase.tokens == sample.tokens


def _text(reply: dict[str, Any]) -> str:
    match reply:
        case {"choices": [{"message": {"content": str(content)}}, *_]}:
            return content
    return ""
