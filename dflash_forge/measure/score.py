"""Accepted counts by prompt and step, from a replay, the live loop or a server.

A step's length is the tokens that it commits, the target's own included. Steps of one reply are
not independent, nor are turns of one conversation, so in every interval the observations are the
conversations.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from itertools import accumulate, repeat
from statistics import fmean
from typing import Any, Literal, get_args

from dflash_forge.core.findings import Finding
from dflash_forge.core.redaction import without_secrets
from dflash_forge.core.typed_json import HIDDEN, JsonObject, json_property
from dflash_forge.engines.server import Counts
from dflash_forge.measure.degenerate import has_degenerate_reply
from dflash_forge.measure.intervals import (
    Counted,
    Interval,
    PairedDifference,
    Parts,
    Totals,
    paired_difference,
    pooled,
    pooled_interval,
)
from dflash_forge.measure.labels import NO_VALUE, Decode, Labels, step_labels
from dflash_forge.measure.suites import suite_of
from dflash_forge.measure.texts import Text, Texts

FIRST_DEPTH = 256  # tokens; each further band is twice as long
MOST_POSITIONS = 1024
MOST_VALUES = 24  # of the user's field; those with fewer steps are pooled
OTHER_VALUES = "(other values)"
_LONGEST_VALUE = 48  # characters

Dimension = Literal["phase", "content", "script", "context", "temperature", "group"]
DIMENSIONS: tuple[Dimension, ...] = get_args(Dimension)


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
    conversation: int | None = None  # equal among its turns
    labels: tuple[Labels, ...] = ()  # of each step; with counts alone, one for the whole reply

    def with_steps(self, lengths: Sequence[int], drafts: int) -> PromptScore:
        reached = Acceptance.of(lengths, drafts).reached
        counts = Counts(len(lengths), sum(reached), len(lengths) * drafts, reached)
        return replace(self, counts=counts, lengths=tuple(lengths))

    @property
    def totals(self) -> tuple[int, int]:
        """Its tokens, and its steps."""
        return self.counts.steps + self.counts.accepted, self.counts.steps

    def pieces(self) -> Iterator[tuple[Labels, PromptScore]]:
        """Its steps, by their labels."""
        if not self.lengths:  # all count as the middle of the reply
            middle = band(self.prompt_length + self.totals[0] // 2)[1]
            (labels,) = self.labels or (Labels(),)
            yield labels._replace(context=middle if self.prompt_length else None), self
            return
        alike = defaultdict(list)
        depths = accumulate(self.lengths, initial=self.prompt_length)
        steps = zip(self.labels or repeat(Labels()), depths, self.lengths, strict=False)
        for labels, depth, length in steps:
            alike[labels, band(depth)[1]].append(length)
        for (labels, end), lengths in alike.items():
            piece = replace(self, labels=(labels,) * len(lengths))
            yield labels._replace(context=end), piece.with_steps(lengths, len(self.counts.reached))


@dataclass(frozen=True)
class Depth:
    """The steps that had fewer than `below` tokens of context, and no fewer than `start`."""

    start: int
    below: int
    acceptance_length: float
    acceptance_interval: tuple[float, float]
    steps: int


@dataclass(frozen=True)
class TextPart:
    """The steps that have one label, such as those in code."""

    by: Dimension
    name: str  # such as "partly code" for a server's replies that are not plainly of one kind
    acceptance_length: float
    acceptance_interval: tuple[float, float]
    steps: int
    share: float  # of all steps
    conversations: int  # that have such steps; a prompt that is no turn of one counts as one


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
                conversation=text.prompt.conversation,
            ).with_steps(each, drafts)
            for text, each in zip(texts, lengths, strict=True)
        )
        return cls(tuple(prompts), found)

    def labelled(self, texts: Texts, decode: Decode | None) -> Score:
        """With what each step commits, as far as that can be read."""
        prompts = []
        for each, text in zip(self.prompts, texts, strict=True):
            stated = texts.sampling_of(text).temperature or (0 if text.expected is None else None)
            steps = each.lengths
            read = step_labels(text, steps, decode) if decode else [Labels()] * len(steps)
            labels = (x.of_request(stated, text.prompt.group) for x in read)
            prompts.append(replace(each, labels=tuple(labels)))
        return replace(self, prompts=tuple(prompts))

    def __add__(self, other: Score) -> Score:
        return Score(self.prompts + other.prompts, self.findings + other.findings)

    def __iter__(self) -> Iterator[Score]:
        """The score of each prompt alone."""
        return (Score((each,)) for each in self.prompts)

    def of_kind(self, kind: str) -> Score:
        return self.split("kind").get(kind, Score())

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
        if suite_of(each.kind for each in self.prompts):  # its protocol counts a loop too
            return fmean([each.length for each in self if each.steps] or [1.0])
        return fmean([tokens / steps for tokens, steps in self._observed().values()] or [1.0])

    @property
    def observations(self) -> int:
        """The conversations behind its figures; a prompt that was sent twice counts once."""
        return len(set(self.units.values()))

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
        observed = self._by_unit(self._observed())
        return Acceptance(total.steps, reached, pooled_interval(observed, longest))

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
            prompts.append(replace(each, counts=counts, lengths=(), labels=()))
        return Score(tuple(prompts))

    @cached_property
    def pieces(self) -> tuple[tuple[Labels, PromptScore], ...]:
        """Each prompt's steps, by their labels."""
        steps: Counter[str | None] = Counter()
        for each in self.counted:
            steps[each.labels[0].group if each.labels else None] += each.counts.steps
        names = {group: _shown(group) for group, _ in steps.most_common(MOST_VALUES)}
        if [*steps] == [None]:
            names[None] = None
        return tuple(
            (labels._replace(kind=each.kind, group=names.get(labels.group, OTHER_VALUES)), piece)
            for key, each in self._keyed()
            for labels, piece in replace(each, key=key).pieces()
        )

    def split(self, by: Dimension | Literal["kind"]) -> dict[Any, Score]:
        """The steps under each label. Those whose label is not known are in none."""
        parts = defaultdict(list)
        for labels, piece in self.pieces:
            parts[getattr(labels, by)].append(piece)
        return {label: Score(tuple(parts[label])) for label in sorted(parts.keys() - {None})}

    @property
    def breakdown(self) -> tuple[TextPart, ...]:
        return tuple(
            TextPart(by, name, x.length, x.interval, x.steps, x.steps / self.steps, x.observations)
            for by in DIMENSIONS
            for label, x in self.split(by).items()
            for name in ["{:,} to {:,}".format(*band(label - 1)) if by == "context" else label]
        )

    @property
    def by_kind(self) -> dict[str, float]:
        return {kind: each.length for kind, each in self.split("kind").items()}

    @property
    def by_depth(self) -> tuple[Depth, ...]:
        return tuple(
            Depth(*band(end - 1), x.length, x.interval, x.steps)
            for end, x in self.split("context").items()
        )

    def less(self, other: Score) -> PairedDifference:
        """This length less the other's, where each was measured on prompts of its own."""
        count = min(self.observations, other.observations)
        figures = self.length, self.interval, other.length, other.interval
        gap = PairedDifference.unpaired(*figures, count)
        return replace(gap, is_void=self.is_void or other.is_void)

    def against(self, other: Score) -> PairedDifference:
        """This length less the other's, on the prompts that count in both.

        What makes a prompt hard for both cancels. With fewer than two conversations, it is `less`.
        """
        ours, theirs = self._observed(), other._observed()
        shared = [key for key in ours if key in theirs]
        first, second = (self._by_unit({key: x[key] for key in shared}) for x in (ours, theirs))
        if len(first) < 2:
            return self.less(other)
        longest = 1.0 + max(len(each.acceptance.reached) for each in (self, other))
        gap = paired_difference(first, second, longest)
        return replace(gap, is_void=self.is_void or other.is_void)

    @cached_property
    def units(self) -> dict[Hashable, Hashable]:
        """The observation that each prompt belongs to, by its key: its first conversation."""
        units: dict[Hashable, Hashable] = {}
        for key, each in self._keyed():
            units.setdefault(key, key if each.conversation is None else each.conversation)
        return units

    @cached_property
    def tally(self) -> dict[Hashable, Counted]:
        """Of each conversation."""
        rows = defaultdict(list)
        for key, each in self._keyed():
            rows[self.units[key]].append((each.counts.steps, *each.counts.reached))
        return {unit: [*map(sum, zip(*each, strict=True))] for unit, each in rows.items()}

    def _keyed(self) -> Iterator[tuple[Hashable, PromptScore]]:
        """The prompts that count, and have a step."""
        keeps_all = len(self.counted) == len(self.prompts)
        for place, each in enumerate(self.prompts):
            if each.counts.steps and (keeps_all or not each.is_degenerate):
                yield each.key or (place,), each

    def _observed(self) -> Totals:
        """The tokens and the steps of each distinct prompt."""
        return pooled((key, each.totals) for key, each in self._keyed())

    def _by_unit(self, observed: Totals) -> Parts:
        return pooled((self.units[key], each) for key, each in observed.items()).values()


def _shown(group: str | None) -> str | None:
    """Short and without secrets. A digest keeps apart the values that would then look alike."""
    if group is None:
        return NO_VALUE
    name = " ".join(without_secrets(group[:400]).split())[:_LONGEST_VALUE]
    return name if name == group else f"{name} #{sha256(ascii(group).encode()).hexdigest()[:4]}"


def band(depth: int) -> tuple[int, int]:
    """The start and the end of the band of context that holds this depth."""
    end = 1 << depth.bit_length()
    return (end // 2, end) if end > FIRST_DEPTH else (0, FIRST_DEPTH)
