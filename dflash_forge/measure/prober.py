"""A running server's acceptance, on prompts that we send."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

from dflash_forge.core.findings import Finding, ForgeError, error, info, warning
from dflash_forge.core.progress import Progress
from dflash_forge.core.typed_json import HIDDEN, INLINE, inline_property, json_property
from dflash_forge.engines.client import Client, Identity, RequestRefused
from dflash_forge.engines.completion import Completion, Step
from dflash_forge.engines.server import Counters, Counts
from dflash_forge.engines.steps import Asked
from dflash_forge.measure.degenerate import is_degenerate
from dflash_forge.measure.labels import PARTLY, Labels, request_labels
from dflash_forge.measure.prompts import Prompt, WrittenReply
from dflash_forge.measure.reports import ProbeSettings
from dflash_forge.measure.score import PromptScore, Score
from dflash_forge.measure.thinking import SWITCHES, question_of, states_thinking

# vLLM updates its counters just after it has sent the reply.
SETTLE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_ATTEMPTS = 3
# After so many in a row, the other prompts are not sent.
_MOST_REFUSALS, _MOST_SILENCES = 10, 2
MOST_NAMED = 10
# Shares of the prompts. A refusal is the prompt's fault; any other failure is the server's.
MOST_LOST, MOST_FAULTS = 0.5, 0.1
SHORTEST_WITH_A_DRAFT = 3  # tokens
_TOO_LONG = "If it is too long, shorten it or give `dflash-forge probe` fewer --max-new-tokens."


class Figures(TypedDict):
    acceptance_length: float | None  # tokens committed per verify step; None without speculation
    acceptance_interval: tuple[float, float] | None
    per_position: tuple[float, ...]  # empty if the engine does not count by position
    steps: int
    acceptance_rate: float | None  # accepted drafts over all drafts, as the engine logs it


def figures_of(score: Score) -> Figures:
    is_detailed = score.steps and score.has_positions
    return Figures(
        acceptance_length=score.length if score.steps else None,
        acceptance_interval=score.interval if score.steps else None,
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
    degenerate: bool = False  # the reply is empty or a loop, and so is left out of the total
    prompt_length: int = field(default=0, metadata=HIDDEN)  # in tokens; 0 if unknown
    reply: Completion = field(default=Completion(), repr=False, metadata=HIDDEN)
    labels: Labels = field(default=Labels(), metadata=HIDDEN)

    @property
    def whole_steps(self) -> list[Step]:
        """Those that can be replayed. The last is cut short by the limit or the stop token."""
        if self.degenerate or self.are_steps_true is False:
            return []
        last = len(self.reply.reply_ids or ()) - 1
        return [step for step in self.reply.steps if 0 < step.anchor + step.accepted + 1 < last]

    @property
    def are_steps_true(self) -> bool | None:
        """Whether the reply's steps are the server's own. None if no count can tell."""
        if not (self.reply.steps_are_chunks and (steps := self.reply.steps)):
            return True
        if self.counts is None or self.counts.estimated or self.polluted:
            return None
        # With one token left, there is nothing to draft.
        return len(steps) - (not steps[-1].accepted) <= self.counts.steps <= len(steps)

    @property
    def score(self) -> PromptScore:
        counts, prompt = self.counts or Counts(0, 0, 0), self.prompt
        return PromptScore(
            counts,
            prompt.kind,
            self.prompt_length,
            key=prompt.key,
            is_degenerate=self.degenerate,
            conversation=prompt.conversation,
            labels=(self.labels,),
        )

    @property
    def has_thought(self) -> bool:
        return self.labels.phase in ("thinking", f"{PARTLY}thinking")

    @json_property
    def _new_tokens(self) -> int:
        return self.tokens

    @json_property
    def _other_traffic(self) -> bool:
        return self.shared

    @inline_property
    def figures(self) -> Figures:
        return figures_of(Score((self.score,)))


@dataclass(frozen=True)
class FailedPrompt:
    number: int  # counting from 1
    label: str
    cause: Finding
    is_refusal: bool = field(default=False, metadata=HIDDEN)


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
    processes: tuple[Score, ...] = ()  # the score of each that was watched
    is_failing: bool = False  # so many prompts failed that the others cannot speak for them

    @property
    def is_mixed(self) -> bool:
        """Whether no request ran undisturbed, so that the score includes other requests."""
        return bool(self.exchanges) and all(each.polluted for each in self.exchanges)

    @property
    def is_void(self) -> bool:
        """Whether its figure can neither pass a gate nor be called healthy."""
        return self.score.is_void or self.is_mixed or self.is_failing

    @property
    def as_asked(self) -> Score:
        """Its score, if that is of these prompts alone, under the chat template. Else empty."""
        is_whole = not (self.is_mixed or self.is_failing)
        return self.score if is_whole and all(x.templated for x in self.exchanges) else Score()


class Prober:
    """Sends one request at a time, and finds the counts that belong to that request alone."""

    def __init__(
        self,
        client: Client,
        identity: Identity,
        settings: ProbeSettings,
        encode: Callable[[Prompt], list[int]] | None = None,
    ) -> None:
        """With `encode`, which applies the target's chat template, replies come with steps."""
        self.client, self.identity, self.settings = client, identity, settings
        self._encode = encode
        self._unreadable: ForgeError | None = None  # if the last /metrics page was
        self._latest: Counters | None = None
        self._always_busy = self._native_only = self._was_reset = False
        self._uncounted = 0  # tokens of our replies that the counters have yet to show
        self._counters()

    def send(self, prompts: Sequence[Prompt], progress: Progress) -> Probed:
        """A failed prompt costs no other. Raises the first failure if none succeeded."""
        done, failed, in_a_row = [], [], 0
        prompts = list(prompts)  # which later turns join
        for number, prompt in enumerate(prompts, 1):
            try:
                done.append(self._counted(prompt))
                if prompt.later_turns:
                    prompts.append(prompt.next_turn(done[-1].reply.text))
                in_a_row = 0
            except ForgeError as failure:
                is_refusal = isinstance(failure, RequestRefused)
                cause = replace(failure.finding, fix=_TOO_LONG) if is_refusal else failure.finding
                failed.append(FailedPrompt(number, prompt.label, cause, is_refusal))
                in_a_row += 1
                has_answered = failure.finding.code == "server-error"
                if in_a_row >= (_MOST_REFUSALS if has_answered else _MOST_SILENCES):
                    break
            progress("Sending prompts", number, len(prompts))
        if not done:
            raise ForgeError.of(failed[0].cause)
        if self._was_reset:  # then a rise that is not one reply's may be between two processes
            done = [replace(each, counts=None) if each.polluted else each for each in done]
        is_mixed = all(each.polluted for each in done)
        usable = (replace(x, counts=None) if x.polluted and not is_mixed else x for x in done)
        score = Score(tuple(each.score for each in usable))
        failing = _too_many(failed, len(done), len(prompts))
        unsent = len(prompts) - len(done) - len(failed)
        findings = (*failing, *_failures(failed, unsent), *_caveats(done, score, self.identity))
        unasked = sum(x.has_thought and not states_thinking(x.prompt) for x in done)
        if unasked and not self.settings.thinking:
            message = f"Thinking was turned off, yet {unasked} of {len(done)} replies hold some."
            findings += (info("thinking-unsupported", f"{message} The figures include it."),)
        score = replace(score, findings=findings)
        return Probed(score, tuple(done), tuple(failed), self.settings, is_failing=bool(failing))

    def request(self, prompt: Prompt) -> Exchange:
        """One request, without reading the counters, so several threads may call it."""
        asked = self.settings
        question = question_of(prompt, asked.thinking, asked.reasoning_effort)
        if self._encode:
            stepwise = Asked(question, self._encode(prompt), asked.max_new_tokens)
            return self._exchange(prompt, self.client.stream(self.identity.engine, stepwise))
        if self._native_only and (native := self._native(prompt)):
            return native
        sampling, has_tools = prompt.sampling or asked, bool(prompt.tools)
        reply = self.client.chat(question, sampling, asked.max_new_tokens, ids=has_tools)
        if reply.new_tokens is None:
            raise self.client.not_understood("its chat reply has no usage.completion_tokens")
        lacks_counts = reply.counts is None and reply.new_tokens >= SHORTEST_WITH_A_DRAFT
        if lacks_counts and (native := self._native(prompt)) and native.counts:
            self._native_only = True
            return native
        return self._exchange(prompt, reply)

    def _native(self, prompt: Prompt) -> Exchange | None:
        text, asked = "\n".join(prompt.texts), self.settings
        reply = self.client.generate(text, prompt.sampling or asked, asked.max_new_tokens)
        if reply is None or reply.new_tokens is None:
            return None
        return replace(self._exchange(prompt, reply), templated=False)

    def _exchange(self, prompt: Prompt, reply: Completion) -> Exchange:
        text, tokens = self.client.redact(reply.text), reply.new_tokens or 0
        written, asked = reply.reasoning + reply.text + reply.calls_text, self.settings
        is_cut = tokens >= asked.max_new_tokens
        if prompt.tools and is_cut and not written.strip():
            written = " ".join(map(str, reply.reply_ids or ()))  # a parser drops half a call
        options = question_of(prompt, asked.thinking, asked.reasoning_effort).template_kwargs
        may_think = is_cut and any(map(options.get, SWITCHES))
        labels = request_labels(WrittenReply(text, reply.reasoning, reply.tool_calls), may_think)
        return Exchange(
            prompt,
            text,
            tokens,
            reply.seconds,
            reply.counts,
            degenerate=is_degenerate(written, tokens),
            prompt_length=reply.prompt_length or 0,
            reply=reply,
            labels=labels.of_request((prompt.sampling or asked).temperature, prompt.group),
        )

    def _counted(self, prompt: Prompt) -> Exchange:
        """Repeats a request whose own counts were not seen, unless that has proved hopeless."""
        for _ in range(1 if self._always_busy else _ATTEMPTS):
            exchange = self._attempt(prompt)
            is_uncounted = exchange.counts is None and self._needs_counters(exchange)
            is_disturbed = exchange.polluted or exchange.are_steps_true is False
            if not (is_disturbed or (is_uncounted and self._latest)):
                break
        if is_uncounted and any(step.accepted for step in exchange.reply.steps):
            steps = [step.accepted for step in exchange.reply.steps]  # the stream's chunks
            return replace(exchange, counts=Counts(len(steps), sum(steps), 0, estimated=True))
        if is_uncounted and self._unreadable:
            raise self._unreadable
        self._always_busy = is_disturbed
        if exchange.counts is None or exchange.polluted:
            return exchange
        return replace(exchange, counts=exchange.counts.within(exchange.tokens))

    def _attempt(self, prompt: Prompt) -> Exchange:
        latest, before = self._latest, self._counters()
        exchange = self.request(prompt)
        own = exchange.counts
        if before is None:
            return exchange
        increase = self._increase(before, exchange)
        if not self._needs_counters(exchange):
            return replace(exchange, shared=self._had_company(latest or before, exchange))
        if increase and own and any(increase.rounding):  # only the positions are exact
            if sum(increase.counts.reached) == own.accepted:
                return replace(exchange, counts=replace(own, reached=increase.counts.reached))
            return replace(exchange, shared=bool(increase.counts.reached))
        is_exact = increase is not None and not any(increase.rounding)
        if increase and is_exact and _is_ours(increase, exchange, before != latest):
            return replace(exchange, counts=increase.counts)
        if own:
            return replace(exchange, shared=True)
        mixed = increase.counts if increase and is_exact else None
        return replace(exchange, counts=mixed, shared=True, polluted=True)

    def _needs_counters(self, exchange: Exchange) -> bool:
        if own := exchange.counts:
            return own.estimated
        has_room = exchange.tokens >= SHORTEST_WITH_A_DRAFT
        return has_room and not self.identity.server.request_counters  # SGLang's replies tell all

    def _had_company(self, earlier: Counters, exchange: Exchange) -> bool:
        """Whether the server has generated more since then than our replies hold."""
        rise = self._latest and self._latest.since(earlier)
        if not (rise and rise.tokens is not None and exchange.templated):
            return False
        surplus = rise.tokens - rise.rounding.tokens - exchange.tokens - self._uncounted
        self._uncounted = max(round(-surplus), 0)
        return surplus > 0

    def _counters(self) -> Counters | None:
        """A page that cannot be read is no loss where the replies hold counts too."""
        if self._unreadable and self._unreadable.finding.code == "server-timeout":
            return None  # every prompt would wait for it again
        try:
            read, self._unreadable = self.client.counters(), None
        except ForgeError as failure:
            read, self._unreadable = None, failure
        if read:
            self._was_reset |= self._latest is not None and read.since(self._latest) is None
            self._latest = read
        return read

    def _increase(self, before: Counters, exchange: Exchange) -> Counters | None:
        """The counters are waited for only where the reply has no counts to fall back on."""
        can_wait = exchange.counts is None and self._needs_counters(exchange)
        deadline = time.monotonic() + (SETTLE_SECONDS if can_wait else 0)
        while True:
            read = self._counters()
            increase = read.since(before) if read else None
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


def _too_many(failed: Sequence[FailedPrompt], answered: int, total: int) -> list[Finding]:
    faults = sum(not each.is_refusal for each in failed) + total - answered - len(failed)
    if faults <= MOST_FAULTS * total and total - answered <= MOST_LOST * total:
        return []
    message = (
        f"Only {answered} of {total} prompts were answered, so the figures do not show that the "
        "server works."
    )
    is_prompts_fault = all(each.is_refusal for each in failed)
    fix = "Give prompts that it takes." if is_prompts_fault else "Look at the server's log."
    return [error("too-many-failures", message, fix)]


def _failures(failed: Sequence[FailedPrompt], unsent: int) -> Iterator[Finding]:
    for each in failed[:MOST_NAMED]:
        message = f"Prompt {each.number} failed and is left out of the figures."
        yield warning("prompt-failed", f"{message} {each.cause.message}", each.cause.fix)
    if (more := len(failed) - MOST_NAMED) > 0:
        yield warning("prompt-failed", f"{more} more prompts failed.", "--json lists them.")
    if unsent:
        message = f"The last {unsent} prompt(s) were not sent, after several failures in a row."
        yield warning("prompt-failed", message, "Look at the server's log.")


def _caveats(done: Sequence[Exchange], score: Score, identity: Identity) -> Iterator[Finding]:
    # Beside a reply that holds exact counts, other traffic changes only the speed.
    shared = sum(x.polluted or bool(x.shared and x.counts and x.counts.estimated) for x in done)
    polluted = sum(each.polluted for each in done)
    if shared:
        outcome = "those are left out of the total" if polluted else "the replies' counts were used"
        if polluted == len(done) and score.steps:
            outcome = "the figures include their drafts"
        yield warning(
            "other-traffic",
            f"The server's counters did not rise by the reply alone for {shared} of {len(done)} "
            f"prompts, as with other traffic, a restart or replicas; {outcome}.",
            "Probe one idle server, not a load balancer.",
        )
    if not score.steps and not shared:
        had_room = any(each.tokens >= SHORTEST_WITH_A_DRAFT for each in done)
        fix = identity.server.how_to_enable if had_room else "Use prompts with longer replies."
        message = f"{identity.engine} reported no draft for any of these prompts."
        yield error("no-speculation", f"{message} It is not speculating, or hides its counts.", fix)
    elif not score.steps:
        yield error("no-speculation", "No usable counts were left.", "Probe one replica.")
    elif score.counts.estimated and not shared:
        message = "The server shows no exact counters, so steps were worked out from token counts."
        fix = "" if score.has_positions else "Start it with --metrics to see each position."
        yield info("steps-estimated", message, fix)
    if not all(each.templated for each in done):
        yield warning(
            "no-chat-template",
            f"This {identity.engine} gives counts only for plain text, so the prompts went in "
            "without the chat template, its options and any tools, which usually lowers "
            "acceptance.",
            "Upgrade the engine.",
        )
