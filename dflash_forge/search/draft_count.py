"""From acceptance at each draft count, and what a step costs there, to the count to serve with."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Annotated

from msgspec import Meta, Struct

from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress
from dflash_forge.core.typed_json import INLINE
from dflash_forge.engines.client import Client, Identity
from dflash_forge.measure.prober import Prober
from dflash_forge.measure.reports import Length, ProbeSettings, read_report
from dflash_forge.measure.score import Acceptance, Score
from dflash_forge.measure.texts import TextOptions

TIMED_PROMPTS, TIMED_TOKENS = 8, 128  # long replies, so that the prefill counts for little


@dataclass(frozen=True)
class Timing:
    drafts: Annotated[int, Meta(ge=0)]  # 0 is a step of plain decoding
    step_seconds: Annotated[float, Meta(gt=0)]  # for one request
    concurrency: int
    source: str


@dataclass(frozen=True)
class DraftCount:
    drafts: int
    acceptance: Acceptance = field(metadata=INLINE)
    by_kind: dict[str, float]  # acceptance length by kind of prompt
    break_even_cost: float  # in plain steps: a step that costs more is slower than no drafter
    step_seconds: float | None  # None where the timings do not tell
    timed: bool  # as against lying on the line between timed counts
    tokens_per_second: float | None  # for one request
    speedup: float | None  # None unless plain decoding was timed too

    @property
    def acceptance_length(self) -> float:
        return self.acceptance.length


class StepCosts:
    """Straight lines between the counts that were timed, continued past the outermost ones."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        if len({each.concurrency for each in timings}) > 1:
            seen = ", ".join(f"{each.source} at {each.concurrency}" for each in timings)
            raise ForgeError(
                "timings-invalid",
                f"The timings were taken at different concurrency: {seen}.",
                "Time every count with the same --concurrency.",
            )
        repeats = defaultdict(list)
        for each in timings:
            repeats[each.drafts].append(each.step_seconds)
        self.timed = {drafts: fmean(repeats[drafts]) for drafts in sorted(repeats)}
        self.plain = self.timed.pop(0, None)

    def seconds(self, drafts: int) -> float | None:
        counts = list(self.timed)
        if drafts in counts or len(counts) < 2:
            return self.timed.get(drafts)
        after = min(max(bisect_left(counts, drafts), 1), len(counts) - 1)
        low, high = counts[after - 1], counts[after]
        slope = (self.timed[high] - self.timed[low]) / (high - low)
        if not low < drafts < high:
            slope = max(slope, 0)  # more drafts never cost less; that would be noise
        nearest = low if drafts < high else high
        return max(
            self.timed[nearest] + slope * (drafts - nearest), self.plain or self.timed[nearest] / 2
        )

    def count(self, drafts: int, score: Score) -> DraftCount:
        seconds = self.seconds(drafts)
        speed = seconds and score.length / seconds
        return DraftCount(
            drafts=drafts,
            acceptance=score.acceptance,
            by_kind=score.by_kind,
            break_even_cost=score.length,
            step_seconds=seconds,
            timed=drafts in self.timed,
            tokens_per_second=speed,
            speedup=speed and self.plain and speed * self.plain,
        )


def fastest_count(
    counts: Sequence[DraftCount], costs: StepCosts, kind: str | None = None
) -> int | None:
    """The fastest count, on all prompts or on one kind. 0 if plain decoding is faster still."""
    speeds = {0: 1 / costs.plain} if costs.plain else {}
    for count in counts:
        if count.step_seconds is None:
            return None
        length = count.acceptance.length if kind is None else count.by_kind[kind]
        speeds[count.drafts] = length / count.step_seconds
    return max(speeds, key=speeds.__getitem__) if counts else None


def on_the_choice(
    counts: Sequence[DraftCount], costs: StepCosts, best: int | None
) -> Iterator[Finding]:
    how = (
        "Serve with another count, save `dflash-forge probe URL --json` to a file, and pass the "
        "files as --timings; or pass --time-here."
    )
    if best is None:
        timed = "Only one count was timed" if costs.timed else "No step was timed"
        message = (
            f"{timed}, so no count is recommended. A count pays while its step costs fewer plain "
            "steps than its acceptance length."
        )
        yield info("steps-not-timed", message, how)
    elif best == 0:
        most = max(count.speedup or 0 for count in counts)
        message = f"At these step costs the best count reaches {most:.2f} times the plain speed."
        yield warning("do-not-speculate", message, "Serve without a drafter.")
    elif costs.plain is None:
        message = "Plain decoding was not timed, so the counts are ranked but no speed-up is given."
        yield info(
            "steps-not-timed",
            message,
            "Add the probe report of a server with no drafter to --timings.",
        )
    if best and not min(costs.timed) <= best <= max(costs.timed):
        message = f"{best} lies outside the counts that were timed, so its cost is extrapolated."
        yield info("cost-extrapolated", message, f"Time a server with {best} drafts too.")


class _StoredSpeeds(Struct):
    timings: tuple[Timing, ...] = ()  # tune's; the rest is probe's
    tokens_per_second: Annotated[float, Meta(gt=0)] | None = None
    drafts_per_step: Annotated[int, Meta(ge=0)] | None = None  # neither is there without a drafter
    acceptance_length: Length | None = None


def read_timings(path: Path) -> list[Timing]:
    """From the JSON of probe, or of an earlier tune."""
    report = read_report(path, "timings-invalid", probe=_StoredSpeeds, tune=_StoredSpeeds)
    found = [replace(each, source=str(path)) for each in report.timings]
    drafts, length = report.drafts_per_step, report.acceptance_length
    if report.tokens_per_second and (drafts is None) == (length is None):
        found.append(Timing(drafts or 0, (length or 1) / report.tokens_per_second, 1, str(path)))
    if not found:
        raise ForgeError(
            "timings-invalid",
            f"{path} holds no speed together with a draft count.",
            "Write it with `dflash-forge probe URL --json`; llama-server needs --metrics for that.",
        )
    return found


def time_server(
    client: Client, server: Identity, options: TextOptions, concurrency: int, progress: Progress
) -> Timing:
    """No engine lets a request choose its draft count, so one server gives one timing."""
    settings = ProbeSettings(max_new_tokens=TIMED_TOKENS, thinking=options.thinking)
    prober, asked = Prober(client, server, settings), options.prompts[:TIMED_PROMPTS]
    probed = prober.send(asked, progress)
    drafts, replies = probed.score.drafts_per_step if probed.score.steps else 0, probed.exchanges
    if drafts is None:
        message = f"{client.url} does not say how many tokens it drafts in a step."
        raise ForgeError("timings-invalid", message, "Start llama-server with --metrics.")
    if concurrency > 1:
        with ThreadPoolExecutor(concurrency) as pool:
            total = -(-max(len(asked), 2 * concurrency) // concurrency) * concurrency
            replies = tuple(pool.map(prober.request, islice(cycle(asked), total)))
    seconds_per_token = sum(x.seconds for x in replies) / max(sum(x.tokens for x in replies), 1)
    return Timing(drafts, seconds_per_token * probed.score.length, concurrency, client.url)
