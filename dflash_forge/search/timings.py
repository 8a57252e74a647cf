"""What a step costs at each draft count, from reports or from a server. Only like joins like."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.core.progress import Progress
from dflash_forge.engines.client import Client, Identity
from dflash_forge.engines.server import Counters
from dflash_forge.measure.prober import Exchange, Prober
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.reports import (
    Length,
    MeasuredServer,
    ProbeSettings,
    StoredReport,
    Subject,
    read_report,
)
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.rules.subject import SAME_PAIR, Use, check_report, recorded_subject, served_id

TIMED_PROMPTS, TIMED_TOKENS = 8, 128  # long replies, so that the prefill counts for little
TRANSFORMERS = MeasuredServer("transformers")  # what --time-here times
_INVALID = "timings-invalid"
_AS_TIMING = Use(
    SAME_PAIR,
    (),
    "Time a server that runs this drafter and target.",
    _INVALID,
)


@dataclass(frozen=True)
class Timing:
    drafts: Annotated[int, Meta(ge=0)]  # 0 is a step of plain decoding
    step_seconds: Annotated[float, Meta(gt=0)]  # for one request
    concurrency: int
    source: str
    server: MeasuredServer | None = None  # these three are None where they are not known
    settings: ProbeSettings | None = None
    prompts_digest: str | None = None

    @property
    def conditions(self) -> dict[str, Any]:
        """All that is known to decide the cost, but for the draft count."""
        known = {
            "concurrency": self.concurrency,
            "engine": self.server and self.server.engine,
            "release": self.server and self.server.version,
            "model": served_id(self.server),
            **(self.settings.deciding if self.settings else {}),
            "prompts": self.prompts_digest,
        }
        return {name: value for name, value in known.items() if value is not None}


class _StoredSpeeds(StoredReport, frozen=True):
    timings: tuple[Timing, ...] = ()  # tune's; the rest is probe's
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
        self._prompts: Sequence[Prompt] = ()  # of a probe that was taken
        self.taken: list[Timing] = []
        self.findings: list[Finding] = []

    def read(self, path: Path) -> None:
        """From the JSON of probe, or of an earlier tune."""
        report = read_report(path, _INVALID, probe=_StoredSpeeds, tune=_StoredSpeeds)
        found = [replace(each, source=str(path)) for each in report.timings]
        found = found or [_probed(report, path, recorded_subject(report, self._case))]
        self.findings += check_report(report, path, self._case, self._subject, _AS_TIMING)
        if any(each.other_traffic for each in report.results):
            self._leave_out(str(path))
        else:
            self._take(found)
            self._prompts = self._prompts or report.prompts

    def time(
        self,
        client: Client,
        server: Identity,
        options: TextOptions,
        concurrency: int,
        progress: Progress,
    ) -> None:
        """At its own count, which no request can change, and asked as the earlier ones were."""
        measured = MeasuredServer.of(server)
        said = StoredReport(subject=Subject(server=measured))
        doubts = check_report(said, client.url, self._case, self._subject, _AS_TIMING)
        self.findings += [each for each in doubts if each.severity != "info"]
        usual = ProbeSettings(max_new_tokens=TIMED_TOKENS, thinking=options.thinking)
        settings = next((each.settings for each in self.taken if each.settings), usual)
        asked = self._prompts or options.prompts[:TIMED_PROMPTS]
        prober, before = Prober(client, server, settings), _counters(client)
        probed = prober.send(asked, progress)
        self.findings += [each for each in probed.score.findings if each.code == "prompt-failed"]
        alone = probed.exchanges
        answered = [each.prompt for each in alone]
        drafts = probed.score.drafts_per_step if probed.score.steps else 0
        if drafts is None:
            message = f"{client.url} does not say how many tokens it drafts in a step."
            raise ForgeError(_INVALID, message, "Start llama-server with --metrics.")
        loaded: Sequence[Exchange] = ()
        if concurrency > 1:
            with ThreadPoolExecutor(concurrency) as pool:
                total = -(-max(len(answered), 2 * concurrency) // concurrency) * concurrency
                loaded = tuple(pool.map(prober.request, islice(cycle(answered), total)))
        if _was_busy(before, _counters(client), [*alone, *loaded]):
            self._leave_out(client.url)
            return
        counts = [each.counts for each in alone if each.counts and each.counts.steps]
        length = _pooled((each.steps, 1 + each.accepted / each.steps) for each in counts) or 1
        replies = loaded or alone
        seconds = length * sum(x.seconds for x in replies) / max(sum(x.tokens for x in replies), 1)
        how = measured, settings, _digest(answered)
        self._take([Timing(drafts, seconds, concurrency, client.url, *how)])

    def _take(self, timings: Iterable[Timing]) -> None:
        for timing in timings:
            for other in self.taken:
                _require_like(other, timing)
            self.taken.append(timing)

    def _leave_out(self, source: str) -> None:
        message = f"The timing of {source} is left out: other requests slowed the server."
        self.findings.append(warning("other-traffic", message, "Time it again when it is idle."))


def _require_like(first: Timing, second: Timing) -> None:
    old, new = first.conditions, second.conditions
    for name in old:
        if new.get(name, old[name]) != old[name]:
            values = "" if name == "prompts" else f" ({old[name]} and {new[name]})"
            raise ForgeError(
                _INVALID,
                f"The timings of {first.source} and {second.source} differ in {name}{values}.",
                "Time every count in the same way, and change nothing but the count.",
            )


def _counters(client: Client) -> Counters | None:
    with suppress(ForgeError):  # the replies may hold all that a timing needs
        return client.counters()
    return None


def _was_busy(before: Counters | None, after: Counters | None, ours: Sequence[Exchange]) -> bool:
    """Whether the server wrote for others too. One reply may have been asked for twice."""
    increase = after.since(before) if before and after else None
    tokens = [each.tokens for each in ours]
    wrote_more = increase and (increase.tokens or 0) > sum(tokens) + max(tokens)
    return bool(wrote_more) or any(each.shared for each in ours)


def _probed(report: _StoredSpeeds, path: Path, subject: Subject) -> Timing:
    drafts, length = report.drafts_per_step, report.acceptance_length
    if report.watched_seconds is not None:
        message = f"{path} is from --watch: its speed is of all requests together, not of one."
        raise ForgeError(_INVALID, message, "Probe an idle server, without --watch.")
    if not report.tokens_per_second or (drafts is None) != (length is None):
        raise ForgeError(
            _INVALID,
            f"{path} holds no speed together with a draft count.",
            "Write it with `dflash-forge probe URL --json`; llama-server needs --metrics for that.",
        )
    length = _pooled((each.steps, each.acceptance_length or 1) for each in report.results) or length
    seconds = (length or 1) / report.tokens_per_second
    how = subject.server, subject.settings, _digest(report.prompts)
    return Timing(drafts or 0, seconds, 1, str(path), *how)


def _pooled(replies: Iterable[tuple[int, float]]) -> float | None:
    """Of steps and lengths. A Score leaves some replies out, and their time is counted here."""
    pairs = list(replies)
    total = sum(steps for steps, _ in pairs)
    return sum(steps * length for steps, length in pairs) / total if total else None


def _digest(prompts: Sequence[Prompt]) -> str | None:
    texts = ascii(sorted(prompt.texts for prompt in prompts))
    return hashlib.sha256(texts.encode()).hexdigest() if prompts else None
