"""Accepted counts by prompt and step, from a replay, the live loop or a server.

A step's length is the tokens that it commits, the target's own included. Steps of one reply are
not independent, so in every interval the observations are the prompts.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from statistics import fmean

from dflash_forge.core.findings import Finding
from dflash_forge.core.typed_json import HIDDEN, JsonObject, json_property
from dflash_forge.engines.server import Counts
from dflash_forge.measure.degenerate import has_degenerate_reply
from dflash_forge.measure.intervals import (
    Interval,
    PairedDifference,
    paired_difference,
    pooled_interval,
)
from dflash_forge.measure.texts import Text

FIRST_DEPTH = 256  # tokens; each further band is twice as long
MOST_POSITIONS = 1024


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
                key=text.prompt.key,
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
        return Counts.pooled([each.counts for each in self.counted])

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
        return Acceptance(
            total.steps, reached, pooled_interval([*self._observed().values()], longest)
        )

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
        return replace(
            paired_difference(first, second, longest), is_void=self.is_void or other.is_void
        )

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
