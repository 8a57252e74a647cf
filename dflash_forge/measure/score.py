"""Accepted counts by prompt and step, from a replay, the live loop or a server.

A step's length is the tokens that it commits, the target's own included.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise, zip_longest
from math import hypot, sqrt

from dflash_forge.core.findings import Finding
from dflash_forge.core.typed_json import HIDDEN, JsonObject, json_property
from dflash_forge.engines.server import Counts
from dflash_forge.measure.texts import Text

FIRST_DEPTH = 256  # tokens; each further band is twice as long
MOST_POSITIONS = 1024
Z = 1.96  # every interval is 95%
_SMALL_SAMPLE_T = (12.71, 4.3, 3.18, 2.78)


@dataclass(frozen=True)
class Acceptance(JsonObject):
    """`reached[j]` of `steps` verify steps accepted their draft at position j + 1."""

    steps: int
    reached: tuple[int, ...] = field(metadata=HIDDEN)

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
    def interval(self) -> tuple[float, float]:
        """Where the length of more steps on the same kind of text would lie."""
        longest = 1.0 + len(self.reached)
        if self.steps < 2:
            return 1.0, longest
        squares = sum((2 * index + 1) * count for index, count in enumerate(self.reached))
        variance = max(squares - self.accepted**2 / self.steps, 0) / (self.steps - 1)
        # A score interval for counts: it is shifted upwards because step lengths are skewed to the
        # right, and it keeps some width when every step has the same length.
        dispersion = max(variance * self.steps / max(self.accepted, 1), 1)
        scale = student_t(self.steps - 1) ** 2 / self.steps
        shift = scale * dispersion / 2
        half = sqrt(scale * variance + shift**2)
        low = self.length + shift - half if variance else self.length - half
        return max(1.0, low), min(longest, self.length + shift + half)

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
    """One acceptance length minus another, measured on the same tokens."""

    value: float
    interval: tuple[float, float]

    @property
    def is_clear(self) -> bool:
        low, high = self.interval
        return low > 0 or high < 0


@dataclass(frozen=True)
class PromptScore:
    counts: Counts
    kind: str = "custom"
    prompt_length: int = 0
    lengths: tuple[int, ...] = ()  # of each step in turn, which a server's counters do not tell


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
    prompts: tuple[PromptScore, ...] = ()
    findings: tuple[Finding, ...] = ()  # about the run that gave it

    @classmethod
    def of_counts(cls, *counts: Counts) -> Score:
        return cls(tuple(map(PromptScore, counts)))

    @classmethod
    def of_steps(
        cls, texts: Iterable[Text], lengths: Iterable[Sequence[int]], drafts: int, *found: Finding
    ) -> Score:
        prompts = []
        for text, each in zip(texts, lengths, strict=True):
            reached = Acceptance.of(each, drafts).reached
            counts = Counts(len(each), sum(reached), len(each) * drafts, reached)
            prompts.append(PromptScore(counts, text.prompt.kind, text.prompt_length, tuple(each)))
        return cls(tuple(prompts), found)

    def __add__(self, other: Score) -> Score:
        return Score(self.prompts + other.prompts, self.findings + other.findings)

    def __iter__(self) -> Iterator[Score]:
        """The score of each prompt alone."""
        return (Score((each,)) for each in self.prompts)

    def of_kind(self, kind: str) -> Score:
        return replace(self, prompts=tuple(each for each in self.prompts if each.kind == kind))

    @property
    def counts(self) -> Counts:
        """Over all prompts. Positions are kept only if every prompt has them."""
        parts = [each.counts for each in self.prompts]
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
        return sum(each.counts.steps for each in self.prompts)

    @property
    def length(self) -> float:
        """Pooled over steps, as vLLM and llama.cpp count it. 1.0 when there was no step."""
        return 1 + self.counts.accepted / max(self.steps, 1)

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
        """Without positions, all-or-nothing steps are assumed: the widest interval."""
        total = self.counts
        if self.has_positions:
            return Acceptance(total.steps, total.reached)
        width = -(-max(total.drafted, total.accepted) // max(total.steps, 1))
        width = min(max(width, 1), MOST_POSITIONS)
        each, rest = divmod(total.accepted, width)
        return Acceptance(total.steps, tuple(each + (at < rest) for at in range(width)))

    @property
    def by_kind(self) -> dict[str, float]:
        kinds = sorted({each.kind for each in self.prompts if each.counts.steps})
        return {kind: self.of_kind(kind).length for kind in kinds}

    @property
    def by_depth(self) -> tuple[Depth, ...]:
        """By how much context the drafter had."""
        bands: dict[int, list[int]] = defaultdict(list)
        for each in self.prompts:
            depths = accumulate(each.lengths, initial=each.prompt_length)
            for depth, length in zip(depths, each.lengths, strict=False):
                bands[max(1 << depth.bit_length(), FIRST_DEPTH)].append(length)
        drafts = len(self.counts.reached)
        measured = {below: Acceptance.of(bands[below], drafts) for below in sorted(bands)}
        return tuple(
            Depth(0 if end == FIRST_DEPTH else end // 2, end, x.length, x.interval, x.steps)
            for end, x in measured.items()
        )

    def less(self, other: Score) -> PairedDifference:
        """This length less the other's, where each was measured on a text of its own."""
        intervals = self.acceptance.interval, other.acceptance.interval
        gap, half = self.length - other.length, hypot(*(high - low for low, high in intervals)) / 2
        return PairedDifference(gap, (gap - half, gap + half))

    def against(self, other: Score) -> PairedDifference:
        """This length less the other's, where both took their steps over the same tokens.

        Both keep landing on the same token. Between two such meetings they covered the same text,
        so those stretches are the observations, and what the text makes hard for both cancels.
        """
        pairs = zip(self.prompts, other.prompts, strict=True)
        stretches = [each for a, b in pairs for each in _stretches(a.lengths, b.lengths)]
        if not stretches:
            return PairedDifference(0.0, (0.0, 0.0))
        tokens, steps_a, steps_b = (sum(column) for column in zip(*stretches, strict=True))
        a, b = tokens / steps_a, tokens / steps_b
        variance = sum(
            ((size - a * in_a) / steps_a - (size - b * in_b) / steps_b) ** 2
            for size, in_a, in_b in stretches
        )
        # Only stretches where the two differ are evidence; one or two of them prove nothing.
        differing = sum(in_a != in_b for _, in_a, in_b in stretches)
        floor = a * b / tokens * sqrt(differing)
        half = student_t(max(differing - 1, 1)) * max(sqrt(variance), floor)
        return PairedDifference(a - b, (a - b - half, a - b + half))


def _stretches(first: Sequence[int], second: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Tokens, and the steps each drafter took, between positions that both landed on."""
    a, b = (
        {position: step for step, position in enumerate(accumulate(lengths, initial=0))}
        for lengths in (first, second)
    )
    for start, end in pairwise(sorted(a.keys() & b.keys())):
        yield end - start, a[end] - a[start], b[end] - b[start]


def ratio_errors(parts: Sequence[tuple[float, float]]) -> tuple[float, list[float]]:
    """A pooled ratio such as tokens a second, and each part's share of its error."""
    top, bottom = (sum(column) for column in zip(*parts, strict=True))
    return top / bottom, [(each - top / bottom * under) / bottom for each, under in parts]


def half_width(errors: Sequence[float]) -> float:
    """Of the 95% interval of a figure whose independent parts, two or more, have these errors."""
    count = len(errors)
    return student_t(count - 1) * sqrt(sum(each**2 for each in errors) * count / (count - 1))


def student_t(freedom: int) -> float:
    """Student's 97.5% quantile, to within 0.03."""
    if freedom <= len(_SMALL_SAMPLE_T):
        return _SMALL_SAMPLE_T[freedom - 1]
    return Z + 2.372 / freedom + 2.823 / freedom**2
