"""Acceptance statistics. A step's length is the tokens it commits, the target's own included."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import sqrt

from dflash_forge.core.typed_json import HIDDEN, JsonObject, json_property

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


def paired_difference(
    first: Sequence[Sequence[int]], second: Sequence[Sequence[int]]
) -> PairedDifference:
    """Compare two drafters' step lengths, a list per prompt, over the same texts.

    Both keep landing on the same token. Between two such meetings they covered the same text, so
    those stretches are the paired observations, and what the text makes hard for both cancels.
    """
    stretches = [each for pair in zip(first, second, strict=True) for each in _stretches(*pair)]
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


def ratio_errors(parts: Sequence[tuple[float, float]]) -> tuple[float, list[float]]:
    """A pooled ratio such as tokens a second, and each part's share of its error."""
    top, bottom = (sum(column) for column in zip(*parts, strict=True))
    return top / bottom, [(each - top / bottom * under) / bottom for each, under in parts]


def half_width(errors: Sequence[float]) -> float:
    """Of the 95% interval of a figure whose independent parts, two or more, have these errors."""
    count = len(errors)
    return student_t(count - 1) * sqrt(sum(each**2 for each in errors) * count / (count - 1))


def _stretches(first: Sequence[int], second: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Tokens, and the steps each drafter took, between positions that both landed on."""
    a, b = (
        {position: step for step, position in enumerate(accumulate(lengths, initial=0))}
        for lengths in (first, second)
    )
    for start, end in pairwise(sorted(a.keys() & b.keys())):
        yield end - start, a[end] - a[start], b[end] - b[start]


def student_t(freedom: int) -> float:
    """Student's 97.5% quantile, to within 0.03."""
    if freedom <= len(_SMALL_SAMPLE_T):
        return _SMALL_SAMPLE_T[freedom - 1]
    return Z + 2.372 / freedom + 2.823 / freedom**2
