"""Where a drafter falls away on a ladder of contexts, and whether a window would help."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.core.typed_json import HIDDEN, INLINE, JsonObject, json_property
from dflash_forge.measure.intervals import PairedDifference
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.score import Acceptance, Score
from dflash_forge.rules.verdict import MISCONFIGURED

FALLEN = 0.9  # of the length; a smaller fall is not reported
SUSPECT = 0.8  # such a fall is mentioned even where it may be chance
WORTH_A_WINDOW = 1.05
SEVERAL_TRIES = 1.4  # widens an interval, since each rung or window is another chance to err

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
        gain = self.difference.widened(SEVERAL_TRIES)
        if gain.outcome == "better" and gain.ratio >= WORTH_A_WINDOW:
            return "helps"
        is_small = self.difference.ratio_interval[1] < WORTH_A_WINDOW and not gain.is_void
        return "would not help" if is_small else "cannot tell"


@dataclass(frozen=True)
class LongContext(JsonObject):
    rungs: tuple[Rung, ...]  # those that gave a figure
    falls_from: int | None  # the first rung of a clear fall
    windows: tuple[Window, ...] = ()  # tried only for DFlash, where the target's states are at hand
    findings: tuple[Finding, ...] = field(default=(), metadata=HIDDEN)

    @json_property
    def window_outcome(self) -> WindowOutcome:
        outcomes = {each.outcome for each in self.windows}
        if "helps" in outcomes:
            return "helps"
        return "would not help" if outcomes == {"would not help"} else "cannot tell"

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
    return LongContext(rungs, edge, findings=tuple(_findings(measured, rungs, edge, fix)))


def _edge(scores: dict[int, Score]) -> int | None:
    """The rungs from there on are, taken together, clearly worse than those below."""
    rungs, edges = list(scores.values()), []
    for at, tokens in list(enumerate(scores))[1:]:
        below = sum(rungs[:at], Score())
        gap = sum(rungs[at:], Score()).against(below)
        if _is_fall(gap.widened(SEVERAL_TRIES)) and _is_fall(rungs[-1].against(below)):
            if _is_fall(rungs[at].against(below).widened(SEVERAL_TRIES)):
                return tokens
            edges.append((gap.ratio_interval[1], tokens))
    return min(edges)[1] if edges else None  # no rung shows it alone, so the clearest split


def _is_fall(gap: PairedDifference) -> bool:
    return gap.outcome == "worse" and gap.ratio <= FALLEN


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
            f"On the same questions, the acceptance length has fallen by {edge:,} tokens of "
            f"context: {lengths}."
        )
        make = error if longest.acceptance.length < MISCONFIGURED[0] else warning
        yield make("acceptance-falls-with-context", message, fix)
    elif gap and gap.ratio <= SUSPECT:
        message = (
            f"The length is {1 - gap.ratio:.0%} lower at {longest.tokens:,} tokens of context, "
            "but these questions cannot tell that from chance."
        )
        yield info("context-unclear", message, "Use a larger --max-new-tokens, or more prompts.")
