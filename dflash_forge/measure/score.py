"""Accepted counts by prompt and step, from a replay, the live loop or a server.

A step's length is the tokens that it commits, the target's own included. Steps of one reply are
not independent, so in every interval the observations are the prompts.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, zip_longest
from math import exp, hypot, log, sqrt
from statistics import fmean
from typing import Literal

from dflash_forge.core.findings import Finding
from dflash_forge.core.typed_json import HIDDEN, JsonObject, json_property
from dflash_forge.engines.server import Counts
from dflash_forge.measure.degenerate import has_degenerate_reply
from dflash_forge.measure.texts import Text

FIRST_DEPTH = 256  # tokens; each further band is twice as long
MOST_POSITIONS = 1024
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
Parts = Sequence[tuple[float, float]]  # of a pooled ratio: each prompt's top and bottom


@dataclass(frozen=True)
class Acceptance(JsonObject):
    """`reached[j]` of `steps` verify steps accepted their draft at position j + 1."""

    steps: int
    reached: tuple[int, ...] = field(metadata=HIDDEN)
    bounds: Interval | None = field(default=None, metadata=HIDDEN)  # from a Score's prompts

    @classmethod
    def of(cls, lengths: Iterable[int], drafts_per_step: int) -> Acceptance:
        counts = Counter(lengths)
        reached = (
            sum(count for length, count in counts.items() if length > position)
            for position in range(1, drafts_per_step + 1)
        )
        return cls(counts.total(), tuple(reached))

    @property
    def accepted(self) -> int:
        return sum(self.reached)

    @property
    def length(self) -> float:
        """Pooled over steps, as vLLM and llama.cpp count it. 1.0 when there was no step."""
        return 1 + self.accepted / max(self.steps, 1)

    @json_property
    def per_position(self) -> tuple[float, ...]:
        """The share of all steps that accepted each draft position."""
        return tuple(count / max(self.steps, 1) for count in self.reached)

    @property
    def interval(self) -> Interval:
        """Where the length on many more prompts of this kind would lie. Steps alone cannot tell."""
        return self.bounds or (1.0, 1.0 + len(self.reached))

    @json_property
    def _acceptance_length(self) -> float:
        """Tokens committed per verify step, the target's own included."""
        return self.length

    @json_property
    def _acceptance_interval(self) -> tuple[float, float]:
        """95% interval."""
        return self.interval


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
class PromptScore:
    counts: Counts
    kind: str = "custom"
    prompt_length: int = 0  # in tokens; 0 if unknown
    lengths: tuple[int, ...] = ()  # of each step in turn, which a server's counters do not tell
    key: Hashable = None  # equal for the same prompt; without one, its place in the Score serves
    is_degenerate: bool = False  # the reply is empty, or a loop

    def with_steps(self, lengths: Sequence[int], drafts: int) -> PromptScore:
        reached = Acceptance.of(lengths, drafts).reached
        counts = Counts(len(lengths), sum(reached), len(lengths) * drafts, reached)
        return replace(self, counts=counts, lengths=tuple(lengths))

    def by_band(self) -> Iterator[tuple[int, PromptScore]]:
        """Its steps, by the end of the band of context that they fall in."""
        if self.lengths:
            bands = defaultdict(list)
            depths = accumulate(self.lengths, initial=self.prompt_length)
            for depth, length in zip(depths, self.lengths, strict=False):
                bands[_band_end(depth)].append(length)
            for end, lengths in bands.items():
                yield end, self.with_steps(lengths, len(self.counts.reached))
        elif self.prompt_length and self.counts.steps:  # all count as the middle of the reply
            middle = self.prompt_length + (self.counts.steps + self.counts.accepted) // 2
            yield _band_end(middle), self


@dataclass(frozen=True)
class Depth:
    """The steps that had fewer than `below` tokens of context, and no fewer than `start`."""

    start: int
    below: int
    acceptance_length: float
    acceptance_interval: tuple[float, float]
    steps: int


@dataclass(frozen=True)
class Score:
    """Its figures leave out degenerate replies, unless it has no other."""

    prompts: tuple[PromptScore, ...] = ()
    findings: tuple[Finding, ...] = ()  # about the run that gave it

    @classmethod
    def of_counts(cls, *counts: Counts) -> Score:
        return cls(tuple(map(PromptScore, counts)))

    @classmethod
    def of_steps(
        cls, texts: Iterable[Text], lengths: Iterable[Sequence[int]], drafts: int, *found: Finding
    ) -> Score:
        prompts = (
            PromptScore(
                Counts(0, 0, 0),
                text.prompt.kind,
                text.prompt_length,
                key=text.prompt.texts,
                is_degenerate=has_degenerate_reply(text),
            ).with_steps(each, drafts)
            for text, each in zip(texts, lengths, strict=True)
        )
        return cls(tuple(prompts), found)

    def __add__(self, other: Score) -> Score:
        return Score(self.prompts + other.prompts, self.findings + other.findings)

    def __iter__(self) -> Iterator[Score]:
        """The score of each prompt alone."""
        return (Score((each,)) for each in self.prompts)

    def of_kind(self, kind: str) -> Score:
        return replace(self, prompts=tuple(each for each in self.counted if each.kind == kind))

    @cached_property
    def counted(self) -> tuple[PromptScore, ...]:
        sound = tuple(each for each in self.prompts if not each.is_degenerate)
        return sound if any(each.counts.steps for each in sound) else self.prompts

    @property
    def is_void(self) -> bool:
        """Whether no verdict or gate may rest on it: it has no step, or mostly degenerate text."""
        is_sound = not any(each.is_degenerate for each in self.counted)
        return not (self.steps and is_sound and 2 * len(self.counted) >= len(self.prompts))

    @property
    def counts(self) -> Counts:
        """Over all prompts. Positions are kept only if every prompt has them."""
        parts = [each.counts for each in self.counted]
        positions = zip_longest(*(part.reached for part in parts), fillvalue=0)
        return Counts(
            steps=sum(part.steps for part in parts),
            accepted=sum(part.accepted for part in parts),
            drafted=sum(part.drafted for part in parts),
            reached=tuple(map(sum, positions)) if all(p.reached for p in parts if p.steps) else (),
            estimated=any(part.estimated for part in parts),
            past_end=sum(part.past_end for part in parts),
        )

    @property
    def lengths(self) -> list[list[int]]:
        return [list(each.lengths) for each in self.prompts]

    @property
    def steps(self) -> int:
        return sum(each.counts.steps for each in self.counted)

    @property
    def length(self) -> float:
        """Pooled over steps, as vLLM and llama.cpp count it. 1.0 when there was no step."""
        return 1 + self.counts.accepted / max(self.steps, 1)

    @property
    def mean_length(self) -> float:
        """The mean of the prompts' own lengths, as model cards give it."""
        return fmean([tokens / steps for tokens, steps in self._observed().values()] or [1.0])

    @property
    def observations(self) -> int:
        """The prompts behind its figures; one that was sent twice counts once."""
        return len(self._observed())

    @property
    def interval(self) -> Interval:
        return self.acceptance.interval

    @property
    def rate(self) -> float | None:
        """Accepted drafts over all drafts, as engines log it."""
        total = self.counts
        return (total.accepted + total.past_end) / total.drafted if total.drafted else None

    @property
    def has_positions(self) -> bool:
        """Whether there is a count for each draft position, and those add up."""
        total = self.counts
        reached = total.reached
        return bool(reached) and sum(reached) == total.accepted and max(reached) <= total.steps

    @property
    def drafts_per_step(self) -> int | None:
        """Blocks shrink at the end of a reply, so without positions only an even count tells."""
        total = self.counts
        if total.reached:
            return max(len(total.reached), total.drafted // max(total.steps, 1))
        is_even = total.steps and not total.estimated and total.drafted % total.steps == 0
        return (total.drafted // total.steps or None) if is_even else None

    @property
    def acceptance(self) -> Acceptance:
        """Without positions, the accepted drafts are spread evenly over them."""
        total = self.counts
        reached = total.reached
        if not self.has_positions:
            width = -(-max(total.drafted, total.accepted) // max(total.steps, 1))
            width = min(max(width, 1), MOST_POSITIONS)
            each, rest = divmod(total.accepted, width)
            reached = tuple(each + (at < rest) for at in range(width))
        longest = max(1.0 + len(reached), self.length)
        return Acceptance(total.steps, reached, _bounds([*self._observed().values()], longest))

    @property
    def first_draft(self) -> Score:
        """With each step's first draft alone, so that its length less 1 is the share accepted.

        Without positions, that is the most that the share can be.
        """
        prompts, is_known = [], self.has_positions
        for each in self.counted:
            steps, reached = each.counts.steps, each.counts.reached
            passed = reached[0] if is_known and reached else min(each.counts.accepted, steps)
            counts = Counts(steps, passed, steps, (passed,))
            prompts.append(replace(each, counts=counts, lengths=()))
        return Score(tuple(prompts))

    @property
    def by_kind(self) -> dict[str, float]:
        kinds = sorted({each.kind for each in self.counted if each.counts.steps})
        return {kind: self.of_kind(kind).length for kind in kinds}

    @property
    def bands(self) -> dict[int, Score]:
        """The steps in each band of context, by the band's end."""
        bands = defaultdict(list)
        for place, each in enumerate(self.counted):
            for end, part in each.by_band():
                bands[end].append(replace(part, key=each.key or (place,)))
        return {end: Score(tuple(bands[end])) for end in sorted(bands)}

    @property
    def by_depth(self) -> tuple[Depth, ...]:
        return tuple(
            Depth(0 if end == FIRST_DEPTH else end // 2, end, x.length, x.interval, x.steps)
            for end, x in self.bands.items()
        )

    def less(self, other: Score) -> PairedDifference:
        """This length less the other's, where each was measured on prompts of its own."""
        count = min(self.observations, other.observations)
        figures = self.length, self.interval, other.length, other.interval
        gap = PairedDifference.unpaired(*figures, count)
        return replace(gap, is_void=self.is_void or other.is_void)

    def against(self, other: Score) -> PairedDifference:
        """This length less the other's, on the prompts that count in both.

        What makes a prompt hard for both cancels. With fewer than two such prompts, it is `less`.
        """
        ours, theirs = self._observed(), other._observed()
        shared = [key for key in ours if key in theirs]
        if len(shared) < 2:
            return self.less(other)
        first, second = [ours[key] for key in shared], [theirs[key] for key in shared]
        longest = max(self._longest, other._longest)
        return replace(_paired(first, second, longest), is_void=self.is_void or other.is_void)

    @property
    def _longest(self) -> float:
        return 1.0 + len(self.acceptance.reached)

    def _observed(self) -> dict[Hashable, tuple[int, int]]:
        """The tokens and the steps of each distinct prompt that counts."""
        keeps_all = len(self.counted) == len(self.prompts)
        seen: dict[Hashable, tuple[int, int]] = {}
        for place, each in enumerate(self.prompts):
            if each.counts.steps and (keeps_all or not each.is_degenerate):
                key = each.key or (place,)
                tokens, steps = seen.get(key, (0, 0))
                steps += each.counts.steps
                seen[key] = tokens + each.counts.steps + each.counts.accepted, steps
        return seen


def _band_end(depth: int) -> int:
    return max(1 << depth.bit_length(), FIRST_DEPTH)


def _bounds(parts: Parts, longest: float) -> Interval:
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


def _paired(first: Parts, second: Parts, longest: float) -> PairedDifference:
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
    """Replies of unequal size are worth fewer observations (Kish's effective number)."""
    sizes = [tokens for tokens, _ in parts]
    return student_t(max(round(sum(sizes) ** 2 / sum(size**2 for size in sizes)) - 1, 1))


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
