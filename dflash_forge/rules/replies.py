"""What a pooled length hides: degenerate replies, and a drafter that fails as the context grows."""

from __future__ import annotations

from collections.abc import Iterator
from math import exp, sqrt

from dflash_forge.core.findings import Finding, error, listed, warning
from dflash_forge.measure.score import USUAL_SPREAD, Score, Z

KEPT_WITH_CONTEXT = 0.7  # of the length; the drift within a reply stays above it
FEWEST_STEPS = 8
COLLAPSED = 1.17  # below any length reported for a drafter that works at all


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
    bands = {} if score.is_void else score.bands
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


def _has_fallen(deep: Score, shallow: Score) -> bool:
    if min(deep.steps, shallow.steps) < FEWEST_STEPS:
        return False
    gaps = deep.less(shallow), deep.against(shallow)
    if any(gap.outcome == "worse" and gap.ratio < KEPT_WITH_CONTEXT for gap in gaps):
        return True
    # Too few prompts to show their own spread can still differ by more than prompts usually do.
    sides = [(each.counts.accepted + 1, each.steps, each.observations) for each in (deep, shallow)]
    after, before = (accepted / steps for accepted, steps, _ in sides)
    variance = sum(USUAL_SPREAD**2 / prompts + 1 / accepted for accepted, _, prompts in sides)
    return gaps[0].ratio < KEPT_WITH_CONTEXT and before / after > exp(Z * sqrt(variance))
