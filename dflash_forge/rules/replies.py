"""What a pooled length hides: degenerate replies, and a drafter that fails as the context grows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import exp, sqrt

from dflash_forge.core.findings import Finding, error, listed, warning
from dflash_forge.measure.intervals import USUAL_SPREAD
from dflash_forge.measure.score import FIRST_DEPTH, PromptScore, Score
from dflash_forge.rules.verdict import MISCONFIGURED

KEPT_WITH_CONTEXT = 0.6  # of the accepted drafts a step; a smaller fall is not reported
STRICT_Z = 2.58  # 99%, since each band is another chance to err
OPENING = 64  # tokens
FEWEST_STEPS = 8
COLLAPSED = MISCONFIGURED[0]  # below any length reported for a drafter that works at all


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


def falls_with_context(score: Score) -> Iterator[Finding]:
    bands = {} if score.is_void else Score(tuple(map(_without_drift, score.counted))).bands
    parts = list(bands.values())
    for split, edge in enumerate(list(bands)[1:], 1):
        if _has_fallen(sum(parts[split:], Score()), sum(parts[:split], Score())):
            lengths = ", ".join(f"{x.length:.2f} below {end:,}" for end, x in bands.items())
            message = (
                f"The acceptance length falls from about {edge // 2:,} tokens of context on: "
                f"{lengths}."
            )
            fix = (
                "Check the drafter's RoPE scaling and sliding window against its training, and "
                "the longest text that it was trained on. Rule out that the longer prompts are "
                "simply harder text."
            )
            deepest = next(each for each in reversed(parts) if each.steps >= FEWEST_STEPS)
            make = error if deepest.length < COLLAPSED else warning
            yield make("acceptance-falls-with-context", message, fix)
            return


def _without_drift(each: PromptScore) -> PromptScore:
    """A reply's opening is its easiest part, so it must not stand alone in a band."""
    if sum(each.lengths) < FIRST_DEPTH:
        return replace(each, lengths=())
    edge = 1 << (each.prompt_length + OPENING).bit_length() - 1
    is_just_short = edge >= FIRST_DEPTH and edge > each.prompt_length
    return replace(each, prompt_length=edge) if is_just_short else each


def _has_fallen(deep: Score, shallow: Score) -> bool:
    """By more than prompts usually differ, which a few long ones could not show by themselves."""
    if min(deep.steps, shallow.steps) < FEWEST_STEPS:
        return False
    sides = [(each.counts.accepted + 1, each.steps, each.observations) for each in (deep, shallow)]
    after, before = (accepted / steps for accepted, steps, _ in sides)
    variance = sum(USUAL_SPREAD**2 / prompts + 1 / accepted for accepted, _, prompts in sides)
    return after / before < min(KEPT_WITH_CONTEXT, exp(-STRICT_Z * sqrt(variance)))
