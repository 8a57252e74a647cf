"""What a step costs at each draft count, from reports or from a server. Only like joins like."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress
from dflash_forge.engines.client import Client, Identity
from dflash_forge.engines.server import Counters, Counts
from dflash_forge.measure.prober import Exchange, Prober
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt, built_in_questions
from dflash_forge.measure.reports import (
    Length,
    MeasuredServer,
    ProbeSettings,
    StoredPrompt,
    StoredReport,
    Subject,
    read_report,
)
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.rules.subject import SAME_PAIR, Use, check_report, recorded_subject, served_id
from dflash_forge.search.under_load import Waves

TIMED_PROMPTS, TIMED_TOKENS = 8, 128  # long replies, so that the prefill counts for little
TRANSFORMERS = MeasuredServer("transformers")  # what --time-here times
_MOST_OFF = 0.1  # the share by which a batch or a draft count may fall short
_INVALID = "timings-invalid"
_BUSY = "other-traffic", "other requests slowed the server", "Time it again when it is idle."
_AS_TIMING = Use(SAME_PAIR, (), "Time a server that runs this drafter and target.", _INVALID)


@dataclass(frozen=True)
class Timing:
    drafts: Annotated[int, Meta(ge=0)]  # 0 is a step of plain decoding
    step_seconds: Annotated[float, Meta(gt=0)]  # for one request
    concurrency: Annotated[int, Meta(ge=1)]
    source: str
    server: MeasuredServer | None = None  # these three are None where they are not known
    settings: ProbeSettings | None = None
    prompts_digest: str | None = None

    @property
    def conditions(self) -> dict[str, Any]:
        """All that is known to decide the cost, but for the draft count and the load."""
        known = {
            "engine": self.server and self.server.engine,
            "release": self.server and self.server.version,
            "model": served_id(self.server),
            **(self.settings.deciding if self.settings else {}),
            "prompts": self.prompts_digest,
        }
        return {name: value for name, value in known.items() if value is not None}


class _StoredSpeeds(StoredReport, frozen=True):
    timings: tuple[Timing, ...] = ()  # these three are tune's; the rest is probe's
    timed_prompts: tuple[StoredPrompt, ...] = ()
    load_prompts: tuple[StoredPrompt, ...] = ()
    tokens_per_second: Annotated[float, Meta(gt=0)] | None = None
    drafts_per_step: Annotated[int, Meta(ge=0)] | None = None  # neither is there without a drafter
    acceptance_length: Length | None = None
    watched_seconds: float | None = None


class Timings:
    """Gathers those of one drafter and target, and refuses any that does not go with the rest."""

    def __init__(self, case: Case, subject: Subject) -> None:
        # Some engines take the draft count from the block size.
        values = {name: value for name, value in subject.config.items() if name != "block_size"}
        self._case, self._subject = case, replace(subject, config=values, server=None)
        self.prompts: Sequence[Prompt] = ()  # of the first timing that states its own
        self.load_prompts: Sequence[Prompt] = ()  # with which it filled a larger batch
        self.taken: list[Timing] = []
        self.findings: list[Finding] = []

    def read(self, path: Path) -> None:
        """From the JSON of probe, or of an earlier tune."""
        report = read_report(path, _INVALID, probe=_StoredSpeeds, tune=_StoredSpeeds)
        found = [replace(each, source=str(path)) for each in report.timings]
        found = found or [_probed(report, path, recorded_subject(report, self._case))]
        self.findings += check_report(report, path, self._case, self._subject, _AS_TIMING)
        if any(each.other_traffic for each in report.results):
            self._leave_out(str(path), *_BUSY)
        else:
            self._take(found)
            asked = report.prompts or [x.prompt for x in report.timed_prompts]
            self.prompts = self.prompts or asked
            self.load_prompts = self.load_prompts or [x.prompt for x in report.load_prompts]

    def time(
        self,
        client: Client,
        server: Identity,
        options: TextOptions,
        concurrencies: Sequence[int],
        progress: Progress,
    ) -> None:
        """At its own count, which no request can change, and asked as the earlier ones were."""
        measured = MeasuredServer.of(server)
        said = StoredReport(subject=Subject(server=measured))
        doubts = check_report(said, client.url, self._case, self._subject, _AS_TIMING)
        self.findings += [each for each in doubts if each.severity != "info"]
        usual = ProbeSettings(
            max_new_tokens=TIMED_TOKENS,
            thinking=options.thinking,
            reasoning_effort=options.reasoning_effort,
        )
        settings = next((each.settings for each in self.taken if each.settings), usual)
        asked = self.prompts or options.prompts[:TIMED_PROMPTS]
        prober, before = Prober(client, server, settings), _counters(client)
        probed = prober.send(asked, progress)
        self.findings += [each for each in probed.score.findings if each.code == "prompt-failed"]
        alone = probed.exchanges
        answered = [each.prompt for each in alone]
        drafts = probed.score.drafts_per_step if probed.score.steps else 0
        if drafts is None:
            message = f"{client.url} does not say how many tokens it drafts in a step."
            raise ForgeError(_INVALID, message, "Start llama-server with --metrics.")
        if _was_busy(increase := _since(before, client), alone):
            self._leave_out(client.url, *_BUSY)
            return
        if increase and server.engine == "vllm":  # a schedule may leave one request no drafts
            drafts = drafts or len(increase.counts.reached)
        counts = Counts.pooled([x.counts for x in alone if x.counts and x.counts.steps])
        length = 1 + counts.accepted / max(counts.steps, 1)  # a Score would leave some replies out
        seconds = length * sum(x.seconds for x in alone) / max(sum(x.tokens for x in alone), 1)
        single = Timing(drafts, seconds, 1, client.url, measured, settings, _digest(answered))
        # Equal prompts would share experts and cache blocks, as real traffic does not.
        is_built_in = {x.key for x in asked} <= {x.key for x in BUILT_IN_PROMPTS}
        own = (*self.load_prompts, *options.prompts[TIMED_PROMPTS:])
        others = built_in_questions() if is_built_in else own
        distinct = list({each.key: each for each in (*answered, *others)}.values())
        if not is_built_in:
            self.prompts, self.load_prompts = answered, distinct[len(answered) : concurrencies[-1]]
        for done, load in enumerate(concurrencies):
            progress("Timing each load", done, len(concurrencies))
            if load == 1:
                self._judge(single, Waves(alone, alone, queued=0), increase)
                continue
            before = _counters(client)
            waves = Waves.send(prober, distinct[: max(load, len(answered))], load)
            rise = _since(before, client)
            timing = replace(single, concurrency=load, step_seconds=waves.pace(rise)[0])
            self._judge(timing, waves, rise)

    def _judge(self, timing: Timing, waves: Waves, increase: Counters | None) -> None:
        """Takes it, if the server ran the batch and the count that it says."""
        source = f"{timing.source} at a load of {timing.concurrency}"
        drafts, is_vllm = waves.pace(increase)[1], timing.conditions["engine"] == "vllm"
        if _was_busy(increase, waves.replies):
            self._leave_out(source, *_BUSY)
        elif (waves.queued or 0) > _MOST_OFF * timing.concurrency:
            cause = f"it kept about {waves.queued:.0f} of the requests waiting"
            fix = "Time a lower load, or give the server room for a larger batch."
            self._leave_out(source, "load-not-reached", cause, fix)
        elif is_vllm and drafts < (1 - _MOST_OFF) * timing.drafts:
            cause = (
                f"it drafted {drafts:.1f} tokens a step there and not {timing.drafts}, as under a "
                f"schedule. Such a step took {timing.step_seconds * 1000:.1f} ms"
            )
            self._leave_out(source, "load-not-reached", cause, "Time a server with one count.")
        else:
            self._take([timing])
            if waves.queued is None:
                message = f"{timing.source} does not tell whether it queued requests."
                fix = "Make sure that its batch can hold every load that was timed."
                self.findings.append(info("load-not-reached", message, fix))

    def _take(self, timings: Iterable[Timing]) -> None:
        for timing in timings:
            for other in self.taken:
                _require_like(other, timing)
            # A report of tune repeats those that it was given.
            if timing not in (replace(each, source=timing.source) for each in self.taken):
                self.taken.append(timing)

    def _leave_out(self, source: str, code: str, cause: str, fix: str) -> None:
        self.findings.append(warning(code, f"The timing of {source} is left out: {cause}.", fix))


def _require_like(first: Timing, second: Timing) -> None:
    old, new = first.conditions, second.conditions
    for name in old:
        if new.get(name, old[name]) != old[name]:
            values = "" if name == "prompts" else f" ({old[name]} and {new[name]})"
            message = f"The timings of {first.source} and {second.source} differ in {name}{values}."
            fix = "Time every count in the same way, and change nothing but the count."
            raise ForgeError(_INVALID, message, fix)


def _counters(client: Client) -> Counters | None:
    with suppress(ForgeError):  # the replies may hold all that a timing needs
        return client.counters()
    return None


def _since(before: Counters | None, client: Client) -> Counters | None:
    return after.since(before) if before and (after := _counters(client)) else None


def _was_busy(increase: Counters | None, ours: Sequence[Exchange]) -> bool:
    """Whether the server wrote for others too. One reply may have been asked for twice."""
    tokens = [each.tokens for each in ours]
    wrote_more = increase and (increase.tokens or 0) > sum(tokens) + max(tokens)
    return bool(wrote_more) or any(each.shared for each in ours)


def _probed(report: _StoredSpeeds, path: Path, subject: Subject) -> Timing:
    drafts, length = report.drafts_per_step, report.acceptance_length
    if report.watched_seconds is not None:
        message = f"{path} is from --watch: its speed is of all requests together, not of one."
        raise ForgeError(_INVALID, message, "Probe an idle server, without --watch.")
    if not report.tokens_per_second or (drafts is None) != (length is None):
        fix = "Write it with `dflash-forge probe URL --json`; llama-server needs --metrics too."
        raise ForgeError(_INVALID, f"{path} holds no speed together with a draft count.", fix)
    if steps := sum(x.steps for x in report.results):  # its own length leaves some replies out
        length = sum(x.steps * (x.acceptance_length or 1) for x in report.results) / steps
    seconds = (length or 1) / report.tokens_per_second
    how = subject.server, subject.settings, _digest(report.prompts)
    return Timing(drafts or 0, seconds, 1, str(path), *how)


def _digest(prompts: Sequence[Prompt]) -> str | None:
    """What a prompt states beyond its texts counts only where it states something."""
    stated = [(x.texts, x.tools, x.chat_template_kwargs, x.sampling) for x in prompts]
    spelled = partial(json.dumps, sort_keys=True, default=vars)
    texts = ascii(sorted((*said, *map(spelled, filter(None, rest))) for said, *rest in stated))
    return hashlib.sha256(texts.encode()).hexdigest() if prompts else None
