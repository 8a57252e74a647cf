"""The gates of smoke, probe and compare. One that has no figure to judge fails."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dflash_forge.core.findings import Finding, ForgeError, error, warning
from dflash_forge.core.options import cannot_use
from dflash_forge.measure.intervals import PairedDifference
from dflash_forge.measure.score import Score

LARGE_LOSS = 10  # percent; --fail-on-loss does not pass this as a tie
MOST_PROMPTS = 10_000
# Each look at a growing text is another chance to err, so stopping early takes a wider margin.
EARLY_STOP_MARGIN = 1.3

_NO_FIGURE = "there was no verify step, or most replies are empty or a loop"
_SEE_CAUSE = "Settle the other findings first."


@dataclass(frozen=True)
class Gates:
    min_acceptance: float | None = None
    fail_on_loss: bool = False
    max_loss: float | None = None  # percent of the other side's length

    def __post_init__(self) -> None:
        if self.min_acceptance is not None and not 1 <= self.min_acceptance < math.inf:
            fix = "Give an acceptance length, which is 1 or more, not a rate."
            raise cannot_use(f"--min-acceptance {self.min_acceptance:g}", fix)
        if self.max_loss is not None and not 0 <= self.max_loss < 100:
            fix = "Give a percentage below 100, such as 10."
            raise cannot_use(f"--max-loss {self.max_loss:g}", fix)

    def require_other_side(self, is_given: bool, fix: str = "Add --against.") -> None:
        if not is_given and (flag := self.loss_flag):
            raise ForgeError("option-invalid", f"{flag} has nothing to compare with.", fix)

    def on_length(self, name: str, score: Score) -> Iterator[Finding]:
        if (least := self.min_acceptance) is None:
            return
        if score.is_void:
            message = f"--min-acceptance cannot judge {name}: {_NO_FIGURE}."
            yield error("gate-undecided", message, _SEE_CAUSE)
        elif score.length < least:
            message = (
                f"{name} reaches an acceptance length of {score.length:.2f}, "
                f"below the minimum of {least:g}."
            )
            fix = "Use another checkpoint, or a lower minimum."
            yield error("acceptance-too-low", message, fix)

    def on_loss(self, name: str, other: str, gap: PairedDifference | None) -> Iterator[Finding]:
        """`gap` is the length of `name` less that of `other`, or None if one of them has none."""
        if not (flag := self.loss_flag):
            return
        if gap is None or gap.is_void:
            message = f"{flag} cannot compare {name} with {other}: for one of them, {_NO_FIGURE}."
            yield error("gate-undecided", message, _SEE_CAUSE)
            return
        loss, least, most = _losses(gap)
        if self.fail_on_loss and gap.outcome == "worse":
            low, high = gap.interval
            message = (
                f"{name} is behind {other} by {-gap.value:.2f} (95%: {-high:.2f} to {-low:.2f}), "
                f"a loss of {loss:.0f}%."
            )
            yield error("loses-to-first", message, f"Keep {other}.")
        elif least > self._limit:
            message = f"{_figure(name, other, gap)}, so it loses more than {self._limit:g}%."
            yield error("loses-to-first", message, f"Keep {other}.")
        elif most > self._limit:
            message = (
                f"{_figure(name, other, gap)}, so a loss of {self._limit:g}% is neither shown "
                "nor ruled out."
            )
            fails = self.max_loss is not None or loss > self._limit
            yield (error if fails else warning)("gate-undecided", message, self._more_prompts(gap))

    def length_is_open(self, score: Score) -> bool:
        """Whether more prompts could well change what `on_length` says."""
        low, high = score.interval
        return not score.is_void and low < (self.min_acceptance or 0) <= high

    def loss_is_open(self, gap: PairedDifference) -> bool:
        """The same of `on_loss`."""
        gap = gap.widened(EARLY_STOP_MARGIN)
        if not self.loss_flag or gap.is_void or (self.fail_on_loss and gap.outcome == "worse"):
            return False
        _, least, most = _losses(gap)
        return least <= self._limit < most

    @property
    def loss_flag(self) -> str | None:
        if self.max_loss is not None:
            return "--max-loss"
        return "--fail-on-loss" if self.fail_on_loss else None

    @property
    def _limit(self) -> float:
        return LARGE_LOSS if self.max_loss is None else self.max_loss

    def _more_prompts(self, gap: PairedDifference) -> str:
        if gap.prompts < 2:
            return "One prompt says nothing of other traffic. Use 8 or more prompts."
        if needed := gap.prompts_to_tell_from(1 - self._limit / 100, MOST_PROMPTS):
            more = needed - gap.prompts
            return f"It needs about {more} more prompt(s) than these {gap.prompts} to tell."
        return f"The loss is so near the limit that it needs over {MOST_PROMPTS:,} more prompts."


def _losses(gap: PairedDifference) -> tuple[float, float, float]:
    """In percent: as measured, at least and at most."""
    low, high = gap.ratio_interval
    return 100 * (1 - gap.ratio), 100 * (1 - high), 100 * (1 - low)


def _figure(name: str, other: str, gap: PairedDifference) -> str:
    change, high, low = (0 - each for each in _losses(gap))
    return f"{name} differs from {other} by {change:+.1f}% (95%: {low:+.1f}% to {high:+.1f}%)"
