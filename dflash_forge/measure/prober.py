"""A running server's acceptance, from prompts that we send or from the traffic that it has."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypedDict

from dflash_forge.core.findings import Finding, ForgeError, error, info, warning
from dflash_forge.core.progress import Progress
from dflash_forge.core.typed_json import HIDDEN, INLINE, inline_property, json_property
from dflash_forge.engines.client import Client, Identity
from dflash_forge.engines.server import Counters, Counts
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.reports import ProbeSettings
from dflash_forge.measure.score import PromptScore, Score

# vLLM updates its counters just after it has sent the reply.
SETTLE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_ATTEMPTS = 3
# After so many in a row, the other prompts are not sent.
_MOST_REFUSALS, _MOST_SILENCES = 10, 2
_MOST_NAMED = 10
SHORTEST_WITH_A_DRAFT = 3  # tokens


class Figures(TypedDict):
    acceptance_length: float | None  # tokens committed per verify step; None without speculation
    acceptance_interval: tuple[float, float] | None
    per_position: tuple[float, ...]  # empty if the engine does not count by position
    steps: int
    acceptance_rate: float | None  # accepted drafts over all drafts, as the engine logs it


def figures_of(counts: Counts | None) -> Figures:
    score = Score.of_counts(counts) if counts else Score()
    is_detailed = score.steps and score.has_positions
    return Figures(
        acceptance_length=score.length if score.steps else None,
        acceptance_interval=score.acceptance.interval if is_detailed else None,
        per_position=score.acceptance.per_position if is_detailed else (),
        steps=score.steps,
        acceptance_rate=score.rate,
    )


@dataclass(frozen=True)
class Exchange:
    """A prompt, its reply, and the counts that belong to it."""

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
        return figures_of(self.counts)


@dataclass(frozen=True)
class FailedPrompt:
    number: int  # counting from 1
    label: str
    cause: Finding


@dataclass(frozen=True)
class Watched:
    tokens: int  # of all traffic
    seconds: float


@dataclass(frozen=True)
class Probed:
    score: Score  # without a step if nothing speculated; its findings say how it came about
    exchanges: tuple[Exchange, ...] = ()
    failed: tuple[FailedPrompt, ...] = ()
    settings: ProbeSettings | None = None  # None if the server was only watched
    watched: Watched | None = None

    @property
    def is_mixed(self) -> bool:
        """Whether no request ran undisturbed, so that the score includes other requests."""
        return bool(self.exchanges) and all(each.polluted for each in self.exchanges)


def watch_traffic(client: Client, identity: Identity, seconds: float, progress: Progress) -> Probed:
    """No prompt is sent. Ctrl-C ends the wait early, and what was counted until then is kept."""
    if (before := client.counters()) is None:
        message = f"{client.url} has no speculation counters at /metrics, so it cannot be watched."
        fix = f"{identity.server.how_to_count} Or leave out --watch."
        raise ForgeError("no-counters", message, fix)
    began = time.monotonic()
    with suppress(KeyboardInterrupt):
        while (left := began + seconds - time.monotonic()) > 0:
            progress("Watching", round(seconds - left), round(seconds))
            time.sleep(min(left, 1))
    after = client.counters()
    increase = after.since(before) if after else None
    watched = Watched((increase.tokens or 0) if increase else 0, time.monotonic() - began)
    if increase is None:
        message = "The counters fell while they were watched, as after a restart."
        cause = warning("counters-reset", message, "Watch one server, not a load balancer.")
    elif increase.counts.steps:
        return Probed(Score.of_counts(increase.counts), watched=watched)
    elif watched.tokens >= 50:
        message = f"{identity.engine} generated {watched.tokens} tokens without one draft."
        cause = error("no-speculation", message, identity.server.how_to_enable)
    else:
        message = f"The server verified no draft in {watched.seconds:.0f} s."
        cause = warning("no-traffic", message, "Watch for longer, or leave out --watch.")
    return Probed(Score(findings=(cause,)), watched=watched)


class Prober:
    """Sends one request at a time, and finds the counts that belong to that request alone."""

    def __init__(self, client: Client, identity: Identity, settings: ProbeSettings) -> None:
        self.client, self.identity, self.settings = client, identity, settings
        self._cut_off: ForgeError | None = None  # if the last /metrics page was
        self._latest = self._counters()
        self._always_busy = self._native_only = False

    def send(self, prompts: Sequence[Prompt], progress: Progress) -> Probed:
        """A failed prompt costs no other. Raises the first failure if none succeeded."""
        done, failed, in_a_row = [], [], 0
        for number, prompt in enumerate(prompts, 1):
            try:
                done.append(self._counted(prompt))
                in_a_row = 0
            except ForgeError as failure:
                failed.append(FailedPrompt(number, prompt.label, failure.finding))
                in_a_row += 1
                is_refused = failure.finding.code == "server-error"
                if in_a_row >= (_MOST_REFUSALS if is_refused else _MOST_SILENCES):
                    break
            progress("Sending prompts", number, len(prompts))
        if not done:
            raise ForgeError.of(failed[0].cause)
        usable = [each for each in done if not each.polluted] or done
        score = Score(tuple(PromptScore(x.counts, x.prompt.kind) for x in usable if x.counts))
        unsent = len(prompts) - len(done) - len(failed)
        findings = (*_failures(failed, unsent), *_caveats(done, score, self.identity))
        return Probed(replace(score, findings=findings), tuple(done), tuple(failed), self.settings)

    def request(self, prompt: Prompt) -> Exchange:
        """One request, without reading the counters, so several threads may call it."""
        if self._native_only and (native := self._native(prompt)):
            return native
        asked = self.settings
        reply = self.client.chat(prompt.messages, asked, asked.max_new_tokens, asked.thinking)
        if reply.new_tokens is None:
            raise self.client.not_understood("its chat reply has no usage.completion_tokens")
        lacks_counts = reply.counts is None and reply.new_tokens >= SHORTEST_WITH_A_DRAFT
        if lacks_counts and (native := self._native(prompt)) and native.counts:
            self._native_only = True
            return native
        text = self.client.redact(reply.text)
        return Exchange(prompt, text, reply.new_tokens, reply.seconds, reply.counts)

    def _native(self, prompt: Prompt) -> Exchange | None:
        text, asked = "\n".join(prompt.texts), self.settings
        reply = self.client.generate(text, asked, asked.max_new_tokens)
        if reply is None or reply.new_tokens is None:
            return None
        return Exchange(prompt, "", reply.new_tokens, reply.seconds, reply.counts, templated=False)

    def _counted(self, prompt: Prompt) -> Exchange:
        """Repeats a request that others overlapped, unless that has already proved hopeless."""
        for _ in range(1 if self._always_busy else _ATTEMPTS):
            exchange = self._attempt(prompt)
            if not exchange.polluted:
                break
        if exchange.counts is None and self._cut_off:
            raise self._cut_off
        self._always_busy = exchange.polluted
        if exchange.counts is None or exchange.polluted:
            return exchange
        return replace(exchange, counts=exchange.counts.within(exchange.tokens))

    def _attempt(self, prompt: Prompt) -> Exchange:
        before = self._counters()
        moved_while_idle = before != self._latest
        exchange = self.request(prompt)
        own = exchange.counts
        if before is None or (own and not own.estimated):
            return exchange
        increase = self._increase(before, exchange)
        if increase and _is_ours(increase, exchange, moved_while_idle):
            return replace(exchange, counts=increase.counts)
        if own:
            return replace(exchange, shared=True)
        mixed = increase.counts if increase else None
        return replace(exchange, counts=mixed, shared=True, polluted=True)

    def _counters(self) -> Counters | None:
        """A page that is cut off is no loss where the replies hold counts too."""
        self._cut_off = None
        try:
            return self.client.counters() if self.identity.server.token_counter else None
        except ForgeError as failure:
            if failure.finding.code != "server-reply-incomplete":
                raise
            self._cut_off = failure
            return None

    def _increase(self, before: Counters, exchange: Exchange) -> Counters | None:
        """With counts in the reply to fall back on, the counters are not waited for."""
        deadline = time.monotonic() + (0 if exchange.counts else SETTLE_SECONDS)
        while True:
            self._latest = self._counters()
            increase = self._latest.since(before) if self._latest else None
            behind = increase and increase.tokens is not None and increase.tokens < exchange.tokens
            if not behind or time.monotonic() >= deadline:
                return increase
            time.sleep(_POLL_SECONDS)


def _is_ours(increase: Counters, exchange: Exchange, moved_while_idle: bool) -> bool:
    """Whether the counters rose by this one request and nothing else."""
    counts, own = increase.counts, exchange.counts
    if own and (own.accepted, own.drafted) != (counts.accepted, counts.drafted):
        return False
    # The last step may accept drafts past the end of the reply.
    width = max(len(counts.reached), -(-counts.drafted // max(counts.steps, 1)))
    if counts.steps + counts.accepted > exchange.tokens + width:
        return False
    if increase.tokens is None:
        return own is not None or not moved_while_idle
    return increase.tokens == exchange.tokens


def _failures(failed: Sequence[FailedPrompt], unsent: int) -> Iterator[Finding]:
    for each in failed[:_MOST_NAMED]:
        message = f"Prompt {each.number} failed and is left out of the figures."
        yield warning("prompt-failed", f"{message} {each.cause.message}", each.cause.fix)
    if len(failed) > _MOST_NAMED:
        message = f"{len(failed) - _MOST_NAMED} more prompts failed."
        yield warning("prompt-failed", message, "--json lists them.")
    if unsent:
        message = f"The last {unsent} prompt(s) were not sent, after several failures in a row."
        yield warning("prompt-failed", message, "Look at the server's log.")


def _caveats(done: Sequence[Exchange], score: Score, identity: Identity) -> Iterator[Finding]:
    shared, polluted = sum(each.shared for each in done), sum(each.polluted for each in done)
    if shared:
        outcome = "those are left out of the total" if polluted else "the replies' counts were used"
        if polluted == len(done):
            outcome = "the figures include their drafts"
        yield warning(
            "other-traffic",
            f"The server's counters did not rise by the reply alone for {shared} of {len(done)} "
            f"prompts, as with other traffic, a restart or rounded counters; {outcome}.",
            "Probe one idle server, not a load balancer.",
        )
    if not score.steps and not shared:
        had_room = any(each.tokens >= SHORTEST_WITH_A_DRAFT for each in done)
        fix = identity.server.how_to_enable if had_room else "Use prompts with longer replies."
        message = f"{identity.engine} reported no draft for any of these prompts."
        yield error("no-speculation", f"{message} It is not speculating, or hides its counts.", fix)
    elif not score.steps:
        yield error("no-speculation", "No usable counts were left.", "Probe again.")
    elif score.counts.estimated and not shared:
        message = "The server has no /metrics, so steps were worked out from token counts."
        yield info("steps-estimated", message, "Start it with --metrics to see each position.")
    if not all(each.templated for each in done):
        yield warning(
            "no-chat-template",
            f"This {identity.engine} gives counts only for plain text, so the prompts went in "
            "without the chat template, which usually lowers acceptance.",
            "Upgrade the engine.",
        )
