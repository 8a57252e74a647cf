"""A server's run beside a stored one, in acceptance and in speed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import exp, hypot
from typing import Literal

from dflash_forge.core.findings import Finding, warning
from dflash_forge.measure.prober import Exchange, Probed
from dflash_forge.measure.reports import StoredPrompt, StoredRun
from dflash_forge.measure.score import Score, half_width, ratio_errors

Outcome = Literal["better", "worse", "cannot tell apart"]
Interval = tuple[float, float]
Figure = tuple[float | None, Interval | None]
Pairs = Sequence[tuple[Exchange, StoredPrompt]]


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

    @classmethod
    def of(cls, probed: Probed, earlier: StoredRun, name: str) -> Against:
        pairs = list(_pairs(probed.exchanges, earlier))
        difference, interval = _paired_lengths(pairs) or _unpaired_lengths(probed.score, earlier)
        ratio, ratio_interval = _speeds(pairs, earlier)
        return cls(
            name=name,
            acceptance_length=earlier.acceptance_length,
            tokens_per_second=earlier.tokens_per_second or None,
            paired_prompts=len(pairs),
            difference=difference,
            difference_interval=interval,
            outcome=_outcome(interval, 0),
            speed_ratio=ratio,
            speed_interval=ratio_interval,
            speed_outcome=_outcome(ratio_interval, 1),
        )

    def caveats(self, probed: Probed, earlier: StoredRun, model: str | None) -> Iterator[Finding]:
        was_busy = any(each.other_traffic for each in earlier.results)
        if not self.paired_prompts:
            yield warning(
                "runs-not-paired",
                f"This run and {self.name} have no prompt in common, so their text differs as "
                "well as their servers, and their speeds are not compared.",
                "For a fair comparison, run both with the same prompts and without --watch.",
            )
        elif was_busy or any(each.shared for each in probed.exchanges):
            message = "A server had other traffic, which slows it, so the speeds may not compare."
            yield warning("other-traffic", message, "Probe idle servers.")
        if model and earlier.model and model != earlier.model:
            message = f"{self.name} measured {earlier.model}, and this server has {model}."
            yield warning("settings-differ", message, "Check that they are the same target.")
        if self.paired_prompts and probed.settings != earlier.settings:
            message = f"{self.name} was measured with other settings, which also count."
            yield warning("settings-differ", message, "Give no option that changes them.")


def _pairs(done: Sequence[Exchange], earlier: StoredRun) -> Iterator[tuple[Exchange, StoredPrompt]]:
    waiting: dict[object, list[StoredPrompt]] = {}
    for each in earlier.results:
        waiting.setdefault(each.prompt.texts or each.label, []).append(each)
    for sent in done:
        if same := waiting.get(sent.prompt.texts) or waiting.get(sent.prompt.label):
            yield sent, same.pop(0)


def _paired_lengths(pairs: Pairs) -> Figure | None:
    """Prompts are the observations, so what makes one hard for both drafters cancels."""
    ours, theirs = [], []
    for sent, stored in pairs:
        counts = None if sent.polluted else sent.counts
        if counts and counts.steps and stored.acceptance_length and stored.steps:
            ours.append((counts.steps + counts.accepted, counts.steps))
            theirs.append((stored.acceptance_length * stored.steps, stored.steps))
    if len(ours) < 2:
        return None
    (new, new_errors), (old, old_errors) = ratio_errors(ours), ratio_errors(theirs)
    half = half_width([a - b for a, b in zip(new_errors, old_errors, strict=True)])
    # A few prompts may differ alike by chance, so one step either way is never taken as clear.
    half = max(half, new / sum(steps for _, steps in ours))
    return new - old, (new - old - half, new - old + half)


def _unpaired_lengths(score: Score, earlier: StoredRun) -> Figure:
    if not score.steps or earlier.acceptance_length is None:
        return None, None
    new, old = score.length, earlier.acceptance_length
    if earlier.acceptance_interval is None:
        return new - old, None
    (low, high), (old_low, old_high) = score.acceptance.interval, earlier.acceptance_interval
    below, above = hypot(new - low, old_high - old), hypot(high - new, old - old_low)
    return new - old, (new - old - below, new - old + above)


def _speeds(pairs: Pairs, earlier: StoredRun) -> Figure:
    ours = [(sent.tokens, sent.seconds) for sent, _ in pairs]
    theirs = [(stored.new_tokens, stored.seconds) for _, stored in pairs if stored.seconds]
    if not any(tokens for tokens, _ in ours):
        return None, None
    new, new_errors = ratio_errors(ours)
    if len(theirs) < len(ours):  # 0.1.0 kept no time for each prompt
        overall = earlier.tokens_per_second if len(pairs) == len(earlier.results) else None
        return (new / overall if overall else None), None
    old, old_errors = ratio_errors(theirs)
    if not old or len(ours) < 2:
        return (new / old if old else None), None
    half = half_width([a / new - b / old for a, b in zip(new_errors, old_errors, strict=True)])
    return new / old, (new / old * exp(-half), new / old * exp(half))


def _outcome(interval: Interval | None, even: float) -> Outcome:
    if interval is None or interval[0] <= even <= interval[1]:
        return "cannot tell apart"
    return "better" if interval[0] > even else "worse"
