"""A server's verdict: smoke's thresholds on the length, and one on the first draft position."""

from __future__ import annotations

from dflash_forge.core.findings import Finding, error, warning
from dflash_forge.engines.client.figures import (
    acceptance_of,
    cautious_acceptance,
    length_of,
    rate_of,
)
from dflash_forge.engines.server import Counts
from dflash_forge.measure.statistics import Acceptance
from dflash_forge.rules.verdict import PROSE, STEPS_TO_CONDEMN, Name, judge

# The steady rate that gives the least length reported for a healthy drafter.
LEAST_HEALTHY_FIRST = 1 - 1 / PROSE
BROKEN_FIRST = 0.25


def judge_server(
    counts: Counts, code: Counts | None, next_step: str
) -> tuple[Name, Finding | None]:
    """`code` is the part on code prompts. The finding names no cause: it may be the engine."""
    verdict = judge(cautious_acceptance(counts), code=cautious_acceptance(code) if code else None)
    if verdict.name == "healthy":
        return verdict.name, None
    figures = _figures(counts)
    if verdict.name == "broken" or _first_position_fails(counts):
        message = f"{figures} Healthy drafters are reported to pass 76% to 93% of first drafts."
        return "broken", error("verdict-broken", f"{message} This one does not work.", next_step)
    if verdict.name == "weak":
        message = f"{figures} That is below what well-trained drafters reach even on prose."
        return "weak", warning("verdict-weak", message, next_step)
    if counts.steps < STEPS_TO_CONDEMN:
        message = f"{counts.steps} step(s) are too few for a verdict."
        fix = "Use more prompts, a larger --max-new-tokens, or a longer --watch."
        return "inconclusive", warning("verdict-inconclusive", message, fix)
    message = f"{figures} That fits a healthy drafter on prose, or a misconfigured one."
    return "inconclusive", warning("verdict-inconclusive", message, next_step)


def _first_accepted(counts: Counts) -> int:
    """Without positions, the most that it can be."""
    return counts.reached[0] if acceptance_of(counts) else min(counts.accepted, counts.steps)


def _first_position_fails(counts: Counts) -> bool:
    first = Acceptance(counts.steps, (_first_accepted(counts),))
    is_low = first.length - 1 < BROKEN_FIRST and first.interval[1] - 1 < LEAST_HEALTHY_FIRST
    return is_low and counts.steps >= STEPS_TO_CONDEMN


def _figures(counts: Counts) -> str:
    text = f"The acceptance length is {length_of(counts):.2f}"
    if (rate := rate_of(counts)) is not None:
        text += f", from {rate:.1%} of all drafts"
    first = _first_accepted(counts) / counts.steps
    if acceptance_of(counts):
        return f"{text}, and the first draft of a step is accepted {first:.0%} of the time."
    if first < 1:
        return f"{text}, so the first draft of a step is accepted at most {first:.0%} of the time."
    return f"{text}."
