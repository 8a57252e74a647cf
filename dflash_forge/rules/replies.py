"""What a pooled length hides: degenerate replies, and parts of the traffic that are slow."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any, Literal, NamedTuple

from dflash_forge.core.findings import Finding, error, info, listed, warning
from dflash_forge.measure.intervals import Z, pooled, shortfall
from dflash_forge.measure.labels import PARTLY, PERHAPS, Labels
from dflash_forge.measure.score import (
    DIMENSIONS,
    FIRST_DEPTH,
    OTHER_VALUES,
    Dimension,
    PromptScore,
    Score,
    band,
)
from dflash_forge.rules.verdict import MISCONFIGURED

KEPT = 0.75  # of the accepted drafts a step; a smaller loss is not reported
FALSE_ALARMS = 0.005  # shared among all parts; a weak drafter's skew makes it about 2% of runs
LARGE_SHARE = 0.1  # of all steps; a slow part with less is only a note
MOST_SLOW_PARTS = 4
OPENING = 64  # tokens
FEWEST_STEPS = 8
COLLAPSED = MISCONFIGURED[0]  # below any length reported for a drafter that works at all

_NAMES = {
    "phase": "the {}",
    "content": "{}",
    "script": "the script {}",
    "context": "context of {:,} tokens or more",
    "temperature": "temperature {}",
    "group": "the group {}",
}
_TRAIN = "Use a drafter that was trained on such text, or train this one further on it."
_ON_PROSE = "Every drafter is slower on prose than on code."
_FIXES = {
    "phase": "Use a drafter that was trained with the thinking setting that you serve.",
    "context": "Check the drafter's RoPE scaling and sliding window against its training, and the "
    "longest text that it was trained on. To rule out that the longer prompts are simply harder "
    "text, give `dflash-forge smoke` --context.",
    "temperature": "Sampling rejects more drafts. Lower the temperature where the task allows it.",
}


class _Piece(NamedTuple):
    labels: Labels
    unit: Any  # its conversation
    score: PromptScore


class _Suspect(NamedTuple):
    """The steps with one label; for the context, those in that band or a later one."""

    by: Dimension
    label: Any

    @property
    def name(self) -> str:
        if self.by == "group":  # quoted, so that a page can find it and leave it out
            return _NAMES[self.by].format(json.dumps(self.label, ensure_ascii=False))
        return _NAMES[self.by].format(self.label // 2 if self.by == "context" else self.label)

    @classmethod
    def of(cls, by: Dimension, label: Any) -> _Suspect:
        """A server's reply that is partly code counts as code."""
        is_read = by in ("phase", "content", "script")
        return cls(by, label.removeprefix(PARTLY).removeprefix(PERHAPS) if is_read else label)

    def has(self, label: Any) -> bool:
        if self == _SAMPLED:
            return str(label)[0].isdigit() and label != "0"
        return label >= self.label if self.by == "context" else self == self.of(self.by, label)

    def sides(self, pieces: Sequence[_Piece]) -> tuple[list[_Piece], list[_Piece]]:
        """Its own pieces, and those that are known not to be."""
        known = [(x, label) for x in pieces if (label := getattr(x.labels, self.by)) is not None]
        own = set(filter(self.has, {label for _, label in known}))
        return [x for x, at in known if at in own], [x for x, at in known if at not in own]

    def loss(self, pieces: Sequence[_Piece]) -> tuple[float, float] | None:
        """Its `shortfall` from the rest. None if either has too few steps."""
        sides = self.sides(pieces)
        if min(_score(side).steps for side in sides) < FEWEST_STEPS:
            return None
        return shortfall(*(pooled((x.unit, x.score.totals) for x in side) for side in sides))

    def is_slow(self, pieces: Sequence[_Piece], bar: float) -> bool:
        ratio, errors = self.loss(pieces) or (1, 0)
        return ratio < KEPT and errors > bar

    def stands_without(self, other: _Suspect, pieces: Sequence[_Piece]) -> bool:
        """Whether it is slow among the other's steps, or among the rest."""
        return any(self.is_slow(side, Z) for side in other.sides(pieces))


_PROSE = _Suspect("content", "prose")
_SAMPLED = _Suspect("temperature", "above 0")  # each client may choose its own


def part_name(by: Dimension | Literal["kind"], label: Any) -> str:
    """For a key of `Score.split`."""
    if by == "context":
        return "context of {:,} to {:,} tokens".format(*band(label - 1))
    return f"{label} prompts" if by == "kind" else _Suspect(by, label).name


def degenerate_replies(score: Score) -> Iterator[Finding]:
    numbers = [str(at) for at, each in enumerate(score.prompts, 1) if each.is_degenerate]
    if not numbers:
        return
    message = (
        f"{len(numbers)} of {len(score.prompts)} replies are empty or one piece of text over and "
        f"over (prompt {listed(numbers)}). Acceptance on such text says nothing about a drafter"
    )
    if score.is_void:
        message += ", and too little is left to judge or compare."
    else:
        message += ", so they are left out of the figures."
    fix = (
        "Read those replies. A target writes such text when its numbers overflow, when it is badly "
        "quantized or has the wrong chat template, or when it is very small."
    )
    yield warning("replies-degenerate", message, fix)


def slow_parts(score: Score) -> Iterator[Finding]:
    """The clearest first. Its steps are then set aside, so that one cause is named once."""
    steady = Score(() if score.is_void else tuple(map(_without_drift, score.counted)))
    pieces = [_Piece(labels, steady.units[x.key], x) for labels, x in steady.pieces]
    named = [*dict.fromkeys(_Suspect.of(by, x) for by in DIMENSIONS for x in steady.split(by))]
    named += [_SAMPLED] * (sum(map(_SAMPLED.has, steady.split("temperature"))) > 1)
    suspects = [each for each in named if each.label != OTHER_VALUES and each.loss(pieces)]
    bar = NormalDist().inv_cdf(1 - FALSE_ALARMS / max(len(suspects), 2))
    for _ in range(MOST_SLOW_PARTS):
        # To be a possible cause takes less evidence than to be a finding.
        others = [x for x in suspects if x.is_slow(pieces, Z)]
        others.sort(key=lambda each: -(each.loss(pieces) or (1, 0))[1])
        slow = [x for x in others if x.is_slow(pieces, bar) and not _is_usual(x, pieces)]
        if not slow:
            break
        twins = {
            each: [x for x in others if x.by != each.by and not each.stands_without(x, pieces)]
            for each in slow
        }
        # One is explained by another that stands without it, if it does not stand in turn.
        cause = min(slow, key=lambda a: any(b in slow and a not in twins[b] for b in twins[a]))
        yield _finding(cause, twins[cause], pieces, score.steps)
        aside = set(map(id, cause.sides(pieces)[0]))
        pieces = [each for each in pieces if id(each) not in aside]
        suspects = [x for x in suspects if not x.by == cause.by == "context"]
    if _PROSE.is_slow(pieces, bar):
        prose = _finding(_PROSE, [], pieces, score.steps)
        is_usual = _score(_PROSE.sides(pieces)[0]).length >= COLLAPSED
        yield replace(prose, severity="info", fix=_ON_PROSE) if is_usual else prose


def _is_usual(suspect: _Suspect, pieces: Sequence[_Piece]) -> bool:
    """Every drafter is slower on prose, so replies that go from code to prose seem to fall."""
    if suspect.by != "context":
        return suspect == _PROSE
    return min(filter(None, map(suspect.loss, _PROSE.sides(pieces))), default=(0, 0))[0] >= KEPT


def _finding(cause: _Suspect, twins: list[_Suspect], pieces: list[_Piece], steps: int) -> Finding:
    opening = "The" if _score(pieces).steps == steps else "Among the remaining steps, the"
    own, rest = map(_score, cause.sides(pieces))
    (low, high), share, name = own.interval, own.steps / steps, cause.name
    labels = sorted({getattr(each.labels, cause.by) for each in cause.sides(pieces)[0]})
    if any(_Suspect.of(cause.by, each).label != each for each in labels):
        name = f"replies that are {' or '.join(labels)}"
    message = (
        f"{opening} acceptance length is {own.length:.2f} ({low:.2f} to {high:.2f}) for {name}, "
        f"and {rest.length:.2f} for the rest. That part takes {share:.1%} of all steps."
    )
    fix = _FIXES.get(cause.by, _TRAIN)
    if names := list({each.by: each.name for each in reversed(twins)}.values()):
        message += f" This text cannot tell that cause from {' or '.join(names)}."
        fix = f"Add prompts that have one without the other. If this is the cause: {fix}"
    if cause.by != "context":
        return (warning if share >= LARGE_SHARE else info)("slow-part", message, fix)
    bands = (_score([x for x in pieces if x.labels.context == end]) for end in reversed(labels))
    deepest = next((each for each in bands if each.steps >= FEWEST_STEPS), own)
    make = error if deepest.length < COLLAPSED else warning
    return make("acceptance-falls-with-context", message, fix)


def _score(pieces: Sequence[_Piece]) -> Score:
    return Score(tuple(each.score for each in pieces))


def _without_drift(each: PromptScore) -> PromptScore:
    """A reply's opening is its easiest part, so it must not stand alone in a band."""
    size, start = sum(each.lengths), each.prompt_length
    if size >= FIRST_DEPTH:
        return replace(each, prompt_length=max(start, band(start + OPENING)[0]))
    return replace(each, prompt_length=band(start + size // 2)[0]) if size else each
