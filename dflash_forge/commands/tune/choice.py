"""From acceptance at each count and the cost of a step to the count to serve with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from dflash_forge.commands.tune.cost import StepCosts
from dflash_forge.commands.tune.report import Count
from dflash_forge.core.findings import Finding, info, warning
from dflash_forge.measure.breakdown import Replayed, by_kind, pooled


def counts_of(replays: Mapping[int, Sequence[Replayed]], costs: StepCosts) -> tuple[Count, ...]:
    counts = []
    for drafts, texts in replays.items():
        acceptance, seconds = pooled(texts, drafts), costs.seconds(drafts)
        speed = seconds and acceptance.length / seconds
        counts.append(
            Count(
                drafts=drafts,
                acceptance=acceptance,
                by_kind=by_kind(texts, drafts),
                break_even_cost=acceptance.length,
                step_seconds=seconds,
                timed=drafts in costs.timed,
                tokens_per_second=speed,
                speedup=speed and costs.plain and speed * costs.plain,
            )
        )
    return tuple(counts)


def recommended(counts: Sequence[Count], costs: StepCosts, kind: str | None = None) -> int | None:
    """The fastest count, on all prompts or on one kind. 0 if plain decoding is faster still."""
    speeds = {0: 1 / costs.plain} if costs.plain else {}
    for count in counts:
        if count.step_seconds is None:
            return None
        length = count.acceptance.length if kind is None else count.by_kind[kind]
        speeds[count.drafts] = length / count.step_seconds
    return max(speeds, key=speeds.__getitem__) if counts else None


def remarks(counts: Sequence[Count], costs: StepCosts, best: int | None) -> Iterator[Finding]:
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
