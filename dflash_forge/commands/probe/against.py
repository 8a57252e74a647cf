"""This run of probe beside an earlier one, in acceptance and in speed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import exp, hypot
from typing import Literal

from dflash_forge.commands.probe.stored import StoredPrompt, StoredRun
from dflash_forge.core.findings import Finding, warning
from dflash_forge.engines.client.figures import cautious_acceptance, length_of
from dflash_forge.engines.client.measure import Sample
from dflash_forge.engines.server import Counts
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt
from dflash_forge.measure.statistics import half_width, ratio_errors

Outcome = Literal["better", "worse", "cannot tell apart"]
Interval = tuple[float, float]
Estimate = tuple[float | None, Interval | None]
Pairs = Sequence[tuple[Sample, StoredPrompt]]


@dataclass(frozen=True)
class Against:
    name: str
    acceptance_length: float | None  # the earlier run's, as is tokens_per_second
    tokens_per_second: float | None
    paired_prompts: int  # answered in both runs
    difference: float | None  # in acceptance length: this run minus the earlier one
    difference_interval: Interval | None
    outcome: Outcome
    speed_ratio: float | None  # this run over the earlier one, on the paired prompts
    speed_interval: Interval | None
    speed_outcome: Outcome


def replayable_prompts(earlier: StoredRun) -> tuple[Prompt, ...]:
    """Empty unless every prompt is known. A built-in one is known by its label."""
    built_in = {prompt.label: prompt for prompt in BUILT_IN_PROMPTS}
    found = [each.prompt if each.messages else built_in.get(each.label) for each in earlier.prompts]
    return tuple(filter(None, found)) if all(found) else ()


def compare(
    name: str, earlier: StoredRun, samples: Sequence[Sample], counts: Counts | None
) -> Against:
    pairs = list(_pairs(samples, earlier))
    difference, interval = _paired_lengths(pairs)
    if interval is None:
        difference, interval = _unpaired_lengths(counts, earlier)
    ratio, ratio_interval = _speeds(pairs, earlier)
    return Against(
        name=name,
        acceptance_length=earlier.acceptance_length,
        tokens_per_second=earlier.tokens_per_second,
        paired_prompts=len(pairs),
        difference=difference,
        difference_interval=interval,
        outcome=_outcome(interval, 0),
        speed_ratio=ratio,
        speed_interval=ratio_interval,
        speed_outcome=_outcome(ratio_interval, 1),
    )


def comparison_caveats(
    against: Against, earlier: StoredRun, samples: Sequence[Sample], model: str | None
) -> Iterator[Finding]:
    if not against.paired_prompts:
        yield warning(
            "runs-not-paired",
            f"This run and {against.name} have no prompt in common, so their text differs as "
            "well as their servers, and their speeds are not compared.",
            "For a fair comparison, run both with the same prompts and without --watch.",
        )
    elif any(s.shared for s in samples) or any(each.other_traffic for each in earlier.prompts):
        message = "A server had other traffic, which slows it, so the speeds may not compare."
        yield warning("other-traffic", message, "Probe idle servers.")
    if model and earlier.model and model != earlier.model:
        message = f"{against.name} measured {earlier.model}, and this server has {model}."
        yield warning("models-differ", message, "Check that they are the same target.")


def _pairs(samples: Sequence[Sample], earlier: StoredRun) -> Iterator[tuple[Sample, StoredPrompt]]:
    waiting: dict[object, list[StoredPrompt]] = {}
    for each in earlier.prompts:
        waiting.setdefault(each.prompt.texts or each.label, []).append(each)
    for sample in samples:
        if same := waiting.get(sample.prompt.texts) or waiting.get(sample.prompt.label):
            yield sample, same.pop(0)


def _paired_lengths(pairs: Pairs) -> Estimate:
    """Prompts are the observations, so what makes one hard for both drafters cancels."""
    ours, theirs = [], []
    for sample, stored in pairs:
        counts = None if sample.polluted else sample.counts
        if counts and counts.steps and stored.acceptance_length and stored.steps:
            ours.append((counts.steps + counts.accepted, counts.steps))
            theirs.append((stored.acceptance_length * stored.steps, stored.steps))
    if len(ours) < 2:
        return None, None
    (new, new_errors), (old, old_errors) = ratio_errors(ours), ratio_errors(theirs)
    half = half_width([a - b for a, b in zip(new_errors, old_errors, strict=True)])
    # A few prompts may differ alike by chance, so one step either way is never taken as clear.
    half = max(half, new / sum(steps for _, steps in ours))
    return new - old, (new - old - half, new - old + half)


def _unpaired_lengths(counts: Counts | None, earlier: StoredRun) -> Estimate:
    if counts is None or earlier.acceptance_length is None:
        return None, None
    new, old = length_of(counts), earlier.acceptance_length
    if earlier.acceptance_interval is None:
        return new - old, None
    (low, high), (old_low, old_high) = (
        cautious_acceptance(counts).interval,
        earlier.acceptance_interval,
    )
    below, above = hypot(new - low, old_high - old), hypot(high - new, old - old_low)
    return new - old, (new - old - below, new - old + above)


def _speeds(pairs: Pairs, earlier: StoredRun) -> Estimate:
    ours = [(sample.tokens, sample.seconds) for sample, _ in pairs]
    theirs = [(stored.new_tokens, stored.seconds) for _, stored in pairs if stored.seconds]
    if not any(tokens for tokens, _ in ours):
        return None, None
    new, new_errors = ratio_errors(ours)
    if len(theirs) < len(ours):  # 0.1.0 kept no time for each prompt
        whole = len(pairs) == len(earlier.prompts)
        return (
            new / earlier.tokens_per_second if whole and earlier.tokens_per_second else None,
            None,
        )
    old, old_errors = ratio_errors(theirs)
    if not old or len(ours) < 2:
        return new / old if old else None, None
    half = half_width([a / new - b / old for a, b in zip(new_errors, old_errors, strict=True)])
    return new / old, (new / old * exp(-half), new / old * exp(half))


def _outcome(interval: Interval | None, even: float) -> Outcome:
    if interval is None or interval[0] <= even <= interval[1]:
        return "cannot tell apart"
    return "better" if interval[0] > even else "worse"
