"""Where a drafter falls away on a ladder of contexts, and whether a window would help."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import sqrt
from typing import Literal

from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.core.typed_json import HIDDEN, INLINE, JsonObject, json_property
from dflash_forge.measure.intervals import PairedDifference, Z
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.score import Acceptance, Score
from dflash_forge.rules.gates import Gates
from dflash_forge.rules.verdict import MISCONFIGURED

FALLEN = 0.9  # of the length; a smaller fall is not reported
SUSPECT = 0.8  # such a fall is mentioned even where it may be chance
WORTH_A_WINDOW = 1.05
CLEAR_LEAD = 2.6  # standard errors; each rung is another chance to err

WindowOutcome = Literal["helps", "would not help", "cannot tell"]


@dataclass(frozen=True)
class Rung(JsonObject):
    tokens: int  # of the longest prompt; 0 for the questions alone
    acceptance: Acceptance = field(metadata=INLINE)
    difference: PairedDifference | None  # this length less that of the questions alone


@dataclass(frozen=True)
class Window(JsonObject):
    """The longest rung, replayed with no layer of the drafter seeing further back than this."""

    tokens: int
    acceptance_length: float
    difference: PairedDifference  # less that without the window

    @json_property
    def outcome(self) -> WindowOutcome:
        gain = self.difference
        if gain.outcome == "better" and gain.ratio >= WORTH_A_WINDOW:
            return "helps"
        is_small = gain.ratio_interval[1] < WORTH_A_WINDOW and not gain.is_void
        return "would not help" if is_small else "cannot tell"


@dataclass(frozen=True)
class LongContext(JsonObject):
    rungs: tuple[Rung, ...]  # those that gave a figure
    falls_from: int | None  # the first rung of a clear fall
    windows: tuple[Window, ...] = ()  # tried only for DFlash, where the target's states are at hand
    findings: tuple[Finding, ...] = field(default=(), metadata=HIDDEN)
    longest: Score = field(default_factory=Score, metadata=HIDDEN)

    @json_property
    def window_outcome(self) -> WindowOutcome:
        outcomes = {each.outcome for each in self.windows}
        if "helps" in outcomes:
            return "helps"
        return "would not help" if outcomes == {"would not help"} else "cannot tell"

    def gated(self, gates: Gates, name: str) -> Iterator[Finding]:
        return gates.on_length(f"{name}, on the longest context,", self.longest)

    def noting(self, *findings: Finding) -> LongContext:
        return replace(self, findings=(*self.findings, *findings))


def by_rung(prompts: Sequence[Prompt], score: Score) -> dict[int, Score]:
    """Keyed by question, so that two rungs are compared question by question."""
    rungs: dict[int, Score] = defaultdict(Score)
    for prompt, each in zip(prompts, score.prompts, strict=True):
        rungs[prompt.rung or 0] += Score((replace(each, key=(prompt.conversation,)),))
    return dict(sorted(rungs.items()))


def long_context(measured: dict[int, Score], fix: str) -> LongContext:
    """`fix` is the next step, should the drafter fall."""
    scores = {tokens: score for tokens, score in measured.items() if not score.is_void}
    alone = scores.get(0)
    rungs = tuple(
        Rung(tokens, score.acceptance, score.against(alone) if tokens and alone else None)
        for tokens, score in scores.items()
    )
    edge = _edge(scores)
    longest = measured[top] if (top := max(measured, default=0)) else Score()
    return LongContext(rungs, edge, (), tuple(_findings(measured, rungs, edge, fix)), longest)


def _edge(scores: dict[int, Score]) -> int | None:
    """The rungs from there on are clearly worse than those below, and do not recover."""
    rungs, edges = list(scores.values()), []
    for at, tokens in list(enumerate(scores))[1:]:
        below, above = sum(rungs[:at], Score()), sum(rungs[at:], Score())
        is_large = max(above.length, rungs[-1].length) <= FALLEN * below.length
        if is_large and (lead := _lead(below, above)) >= CLEAR_LEAD:
            if _lead(below, rungs[at]) >= Z and rungs[at].length <= FALLEN * below.length:
                return tokens
            edges.append((lead, tokens))
    return max(edges)[1] if edges else None  # no rung shows it alone, so the clearest split


def _lead(first: Score, second: Score) -> float:
    """In standard errors, by a rank-sum test within each question (van Elteren's).

    Ranks, because a hard question has little to lose and an easy one much.
    """
    lengths: dict[Hashable, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for side, score in enumerate((first, second)):
        for each in score.counted:
            if each.counts.steps:
                lengths[each.key][side].append(each.counts.accepted / each.counts.steps)
    wins = sum((a > b) - (a < b) for pair in lengths.values() for a, b in product(*pair))
    variance = sum(len(a) * len(b) * (len(a) + len(b) + 1) / 3 for a, b in lengths.values())
    return wins / sqrt(variance or 1)


def _findings(
    measured: dict[int, Score], rungs: Sequence[Rung], edge: int | None, fix: str
) -> Iterator[Finding]:
    if void := [f"{tokens:,}" for tokens, score in measured.items() if score.is_void]:
        message = (
            f"There is no figure after {' or '.join(void)} tokens of context: no draft was "
            "counted, or most replies are empty or a loop."
        )
        yield warning("context-unmeasured", message, "Check the target itself at that length.")
    if not rungs:
        return
    longest, gap = rungs[-1], rungs[-1].difference
    if edge is not None:
        lengths = ", ".join(f"{x.acceptance.length:.2f} at {x.tokens:,}" for x in rungs)
        message = (
            f"On the same questions, the acceptance length is clearly lower from {edge:,} tokens "
            f"of context on: {lengths}."
        )
        make = error if longest.acceptance.length < MISCONFIGURED[0] else warning
        yield make("acceptance-falls-with-context", message, fix)
    elif gap and gap.ratio <= SUSPECT:
        message = (
            f"The length is {1 - gap.ratio:.0%} lower at {longest.tokens:,} tokens of context, "
            "but these questions cannot tell that from chance."
        )
        yield info("context-unclear", message, "Use a larger --max-new-tokens, or more prompts.")
