"""95% intervals of pooled ratios, such as tokens a step. Each part is one observation."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from math import exp, hypot, inf, log, sqrt
from operator import sub
from statistics import NormalDist
from typing import Literal, NamedTuple

from dflash_forge.core.typed_json import HIDDEN

Z = 1.96  # every interval is 95%
_SMALL_SAMPLE_T = (12.71, 4.3, 3.18, 2.78)
# A few prompts can agree by chance, so one of them is always taken to be off by this share.
LEAST_SPREAD = 0.1
# Of the logarithm of a prompt's accepted drafts a step, as measured on mixed code, maths and prose.
USUAL_SPREAD = 0.7
FEW_PROMPTS = 8  # so many can all miss a kind of text that is common in the traffic
_FIELLER_ROUNDS = 3

Interval = tuple[float, float]
Outcome = Literal["better", "worse", "cannot tell apart"]
Parts = Collection[tuple[float, float]]  # of a pooled ratio: each prompt's top and bottom
Totals = dict[Hashable, tuple[float, float]]  # the same, by prompt or by conversation
Counted = Sequence[int]  # steps, and then how many accepted each draft position


@dataclass(frozen=True)
class PairedDifference:
    """One acceptance length minus another."""

    value: float
    interval: tuple[float, float]
    ratio: float = field(metadata=HIDDEN)  # the one over the other
    ratio_interval: Interval = field(metadata=HIDDEN)
    prompts: int = field(metadata=HIDDEN)  # the observations behind it
    is_void: bool = field(default=False, metadata=HIDDEN)  # a side has no steps on sound text

    @classmethod
    def unpaired(
        cls, new: float, new_interval: Interval, old: float, old_interval: Interval, prompts: int
    ) -> PairedDifference:
        """Of two lengths that were each measured on prompts of their own."""
        ours, theirs = (new, *new_interval), (old, *old_interval)
        low, high = _combined(list(map(log, ours)), list(map(log, theirs)))
        return cls(new - old, _combined(ours, theirs), new / old, (exp(low), exp(high)), prompts)

    @property
    def is_clear(self) -> bool:
        low, high = self.interval
        return low > 0 or high < 0

    @property
    def outcome(self) -> Outcome:
        if self.is_void or not self.is_clear:
            return "cannot tell apart"
        return "better" if self.value > 0 else "worse"

    def widened(self, factor: float) -> PairedDifference:
        """With intervals that allow for several tries, or several looks."""
        low, high = (self.value + factor * (end - self.value) for end in self.interval)
        least, most = (self.ratio * (end / self.ratio) ** factor for end in self.ratio_interval)
        return replace(self, interval=(low, high), ratio_interval=(least, most))

    def prompts_to_tell_from(self, ratio: float, most: int) -> int | None:
        """About how many in all would put `ratio` outside the interval, if the figure holds."""
        if self.prompts < 2:
            return None
        end = self.ratio_interval[ratio > self.ratio]
        spread = abs(log(end / self.ratio)) / student_t(self.prompts - 1) * sqrt(self.prompts)
        distance, counts = abs(log(ratio / self.ratio)), range(self.prompts + 1, most)
        return next((n for n in counts if student_t(n - 1) * spread < distance * sqrt(n)), None)


@dataclass(frozen=True)
class Figure:
    """Any function of counts, with each conversation's share of its error (a jackknife).

    So figures from the same conversations are paired in a difference or a ratio.
    """

    value: float
    errors: dict[Hashable, float]

    @classmethod
    def of(cls, function: Callable[..., float], *tallies: dict[Hashable, Counted]) -> Figure:
        sums = [[sum(column) for column in zip(*x.values(), strict=True)] or [0] for x in tallies]
        value, units = function(*sums), dict.fromkeys(chain(*tallies))

        def without(unit: Hashable) -> float:
            pairs = zip(sums, (each.get(unit, repeat(0)) for each in tallies), strict=True)
            return function(*([*map(sub, whole, own)] for whole, own in pairs))

        return cls(value, {x: (value - without(x)) * (1 - 1 / len(units)) for x in units})

    def __sub__(self, other: Figure) -> Figure:
        return Figure(self.value - other.value, self._errors(1, other, -1))

    def __truediv__(self, other: Figure) -> Figure:
        ratio = self.value / other.value
        return Figure(ratio, self._errors(1 / other.value, other, -ratio / other.value))

    @property
    def half_width(self) -> float:
        return half_width([*self.errors.values()]) if len(self.errors) > 1 else inf

    @property
    def interval(self) -> Interval:
        return self.value - self.half_width, self.value + self.half_width

    def _errors(self, own: float, other: Figure, theirs: float) -> dict[Hashable, float]:
        a, b = self.errors, other.errors
        return {unit: own * a.get(unit, 0) + theirs * b.get(unit, 0) for unit in a | b}


def allowance(tries: int) -> float:
    """The factor that widens each of so many intervals, so that all hold at 95% (Bonferroni)."""
    return NormalDist().inv_cdf(1 - 0.025 / max(tries, 1)) / Z


def pooled(parts: Iterable[tuple[Hashable, tuple[float, float]]]) -> Totals:
    """Tops and bottoms, summed by their key."""
    sums: Totals = {}
    for key, (top, bottom) in parts:
        so_far = sums.get(key, (0, 0))
        sums[key] = so_far[0] + top, so_far[1] + bottom
    return sums


def shortfall(part: Totals, rest: Totals) -> tuple[float, float]:
    """A part's accepted drafts a step over the rest's, and by how many errors that is below 1.

    What makes a conversation hard on both sides cancels. A few can all miss the easy ones, so each
    side is taken to hold FEW_PROMPTS more, which vary as the other side does, or near the usual.
    """
    sides = _Side.of(part), _Side.of(rest)
    errors = (sides[0].errors.get(key, 0) - sides[1].errors.get(key, 0) for key in part | rest)
    variance = sum(each**2 for each in errors)
    for side, other in (sides, sides[::-1]):
        seen = other.observations * sum(each**2 for each in other.errors.values())
        spread = max(seen + other.doubt * USUAL_SPREAD**2, USUAL_SPREAD**2 / 2)
        variance += side.doubt * (spread / side.observations + 1 / side.accepted)
    ratio = sides[0].rate / sides[1].rate
    return ratio, -log(ratio) / sqrt(variance)


class _Side(NamedTuple):
    accepted: float  # and one more, so that none has a logarithm
    rate: float
    observations: float
    doubt: float  # the share of its variance that is assumed
    errors: dict[Hashable, float]  # relative; they make up the other share

    @classmethod
    def of(cls, totals: Totals) -> _Side:
        tokens, steps = zip(*totals.values(), strict=True)
        accepted, count = sum(tokens) - sum(steps) + 1, _effective(steps)
        rate, freedom = accepted / sum(steps), count - 1 + FEW_PROMPTS
        errors = (x * sqrt(count / freedom) / rate for x in ratio_errors(totals.values())[1])
        by_key = dict(zip(totals, errors, strict=True))
        return cls(accepted, rate, count, FEW_PROMPTS / freedom, by_key)


def pooled_interval(parts: Parts, longest: float) -> Interval:
    if len(parts) < 2:
        return 1.0, longest
    length, errors = ratio_errors(parts)
    relative = _quantile(parts) * max(_error(errors) / length, _least_error(parts))
    # The usual spread, if the block has room for it, is assumed until more prompts show their own.
    spread = min(USUAL_SPREAD * (length - 1), (longest - 1) / 2) / length
    usual = Z * spread * sqrt(min(len(parts), FEW_PROMPTS)) / len(parts)
    half = min(max(relative, usual), log(longest))
    # A weak drafter has a few prompts that go far better than the rest, so the top reaches further.
    skewed = 1 + (length - 1) * _raised(half * length / (length - 1)) if 1 < length < 2 else 1
    return max(1.0, length / exp(half)), min(longest, max(length * exp(half), skewed))


def _raised(share: float) -> float:
    """The upper end, as a factor, of a skewed figure with this relative error."""
    return max(1 + share, exp(min(share, 1)))


def paired_difference(first: Parts, second: Parts, longest: float) -> PairedDifference:
    """The ratio of the lengths is what prompts agree on best, so the difference follows from it."""
    (new, new_errors), (old, old_errors) = ratio_errors(first), ratio_errors(second)
    errors = [(a / new, b / old) for a, b in zip(new_errors, old_errors, strict=True)]
    quantile = max(_quantile(first), _quantile(second))
    least, ratio = min(_least_error(first), _least_error(second)), new / old

    def end(side: int) -> float:
        """Fieller's: the spread is that which the prompts would have if the end were the truth."""
        half = 0.0
        for _ in range(_FIELLER_ROUNDS):
            tilt = exp(side * half / 2)
            spread = _error([a * tilt - b / tilt for a, b in errors])
            half = min(quantile * max(spread, least), 2 * log(longest))
        return min(max(ratio * exp(side * half), 1 / longest), longest)

    ends, gap = (end(-1), end(1)), new - old
    spanned = [min(new, old) * (at - 1 if at > 1 else 1 - 1 / at) for at in ends]
    if gap:  # The lengths are in doubt too, which cannot change the sign.
        share = quantile * _error([a * new - b * old for a, b in errors]) / abs(gap)
        spanned += gap * exp(-share), gap * _raised(share)
    interval = max(min(spanned), 1 - longest), min(max(spanned), longest - 1)
    return PairedDifference(gap, interval, ratio, ends, len(first))


def _least_error(parts: Parts) -> float:
    """Relative: one step more or fewer, or one prompt that is a little off."""
    return max(1 / sum(steps for _, steps in parts), LEAST_SPREAD / len(parts))


def _quantile(parts: Parts) -> float:
    return student_t(max(round(_effective([tokens for tokens, _ in parts])) - 1, 1))


def _effective(sizes: Sequence[float]) -> float:
    """Replies of unequal size are worth fewer observations (Kish's effective number)."""
    return sum(sizes) ** 2 / sum(size**2 for size in sizes)


def _combined(first: Sequence[float], second: Sequence[float]) -> Interval:
    """The interval of a difference, from each side's value, low end and high end."""
    (a, a_low, a_high), (b, b_low, b_high) = first, second
    return a - b - hypot(a - a_low, b_high - b), a - b + hypot(a_high - a, b - b_low)


def ratio_errors(parts: Parts) -> tuple[float, list[float]]:
    """A pooled ratio such as tokens a second, and each part's share of its error.

    That is how far the ratio moves without the part (a jackknife), so a large part cannot hide.
    """
    top, bottom = (sum(column) for column in zip(*parts, strict=True))
    ratio, scale = top / bottom, 1 - 1 / len(parts)
    return ratio, [scale * (each - ratio * under) / (bottom - under or 1) for each, under in parts]


def _error(errors: Sequence[float]) -> float:
    return sqrt(sum(each**2 for each in errors) * len(errors) / (len(errors) - 1))


def half_width(errors: Sequence[float]) -> float:
    """Of the 95% interval of a figure whose independent parts, two or more, have these errors."""
    return student_t(len(errors) - 1) * _error(errors)


def student_t(freedom: int) -> float:
    """Student's 97.5% quantile, to within 0.03."""
    if freedom <= len(_SMALL_SAMPLE_T):
        return _SMALL_SAMPLE_T[freedom - 1]
    return Z + 2.372 / freedom + 2.823 / freedom**2
