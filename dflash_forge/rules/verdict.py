"""What an acceptance length says about a drafter. docs/measuring.md argues the thresholds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.measure.score import Score
from dflash_forge.measure.statistics import Acceptance

Name = Literal["healthy", "weak", "broken", "inconclusive"]

CHANCE = 1.02  # untrained weights stay below this
DEAD = 1.10  # the most reported for a dead drafter
MISCONFIGURED = (1.17, 1.83)  # the range reported for drafters with a wrong config
PROSE = 1.7  # the least reported for a healthy drafter, on free prose
CODE = 3.0  # halfway from that range to what a healthy first-position rate implies
STEPS_TO_CONDEMN = 50
STEPS_TO_JUDGE = 10


@dataclass(frozen=True)
class Verdict:
    name: Name
    finding: Finding  # the reason, and the next step


def judge(
    acceptance: Acceptance,
    *,
    code: Acceptance | None = None,
    recover: str = "dflash-forge recover",
    export: str = "dflash-forge export",
) -> Verdict:
    """`code` is the part of the steps known to be on code; the others are commands to suggest."""
    (low, high), steps = acceptance.interval, acceptance.steps

    def level(threshold: float) -> float:
        # A short block caps the length, so the threshold is cut off at the same place.
        return threshold * (1 - (1 - 1 / threshold) ** (len(acceptance.reached) + 1))

    def clears(part: Acceptance, threshold: float) -> bool:
        return part.steps >= STEPS_TO_JUDGE and part.interval[0] > level(threshold)

    if clears(acceptance, MISCONFIGURED[1]):
        return _healthy(_figure(acceptance), export)
    if code and clears(code, CODE):
        return _healthy(f"{_figure(code)} on the code prompts", export)
    is_dead = acceptance.length <= level(DEAD) and high < level(MISCONFIGURED[0])
    if is_dead and steps >= STEPS_TO_CONDEMN:
        return _broken(acceptance, recover)
    # A short run with hardly an accepted draft may yet prove broken.
    if high < level(PROSE) and steps >= (STEPS_TO_JUDGE if low > 1 else STEPS_TO_CONDEMN):
        return _weak(acceptance, recover)
    return _inconclusive(acceptance, recover)


def _figure(acceptance: Acceptance) -> str:
    low, high = acceptance.interval
    return f"Acceptance length {acceptance.length:.2f} ({low:.2f} to {high:.2f})"


def _healthy(figure: str, export: str) -> Verdict:
    message = (
        f"{figure} is above what misconfigured drafters are reported to reach. "
        "The pair works, though a slightly wrong value could still be costing some speed."
    )
    fix = f"Write a folder and a launch line with `{export}`, or the same for your engine."
    return Verdict("healthy", info("verdict-healthy", message, fix))


def _broken(acceptance: Acceptance, recover: str) -> Verdict:
    message = (
        f"{acceptance.steps} steps accepted {acceptance.accepted} draft token(s): "
        "the config is wrong, or these weights are untrained or belong to another target."
    )
    fix = f"Search for the true config: {recover}"
    return Verdict("broken", error("verdict-broken", message, fix))


def _weak(acceptance: Acceptance, recover: str) -> Verdict:
    message = (
        f"{_figure(acceptance)} is below what well-trained drafters reach even on prose. "
        "The cause is the config, the training, or text unlike the training data."
    )
    fix = f"Find out whether it is the config: {recover}"
    return Verdict("weak", warning("verdict-weak", message, fix))


def _inconclusive(acceptance: Acceptance, recover: str) -> Verdict:
    if acceptance.steps < STEPS_TO_CONDEMN:
        message = f"{acceptance.steps} step(s) are too few for a verdict."
        fix = "Use more prompts, or a larger --max-new-tokens."
    else:
        message = f"{_figure(acceptance)} fits a healthy drafter on prose, or a misconfigured one."
        fix = f"Use more prompts, or test the config itself: {recover}"
    return inconclusive(message, fix)


def inconclusive(message: str, fix: str) -> Verdict:
    return Verdict("inconclusive", warning("verdict-inconclusive", message, fix))


DEAD_OR_FOREIGN = inconclusive(
    "Hardly a draft is accepted on this text. A broken drafter does that, "
    "and so does a sound one on text far from its training.",
    "Run it on the built-in prompts, which include code.",
)


def alive_on_code(score: Score, control: Score) -> Verdict | None:
    if control.acceptance.interval[0] <= MISCONFIGURED[0]:
        return None
    message = (
        f"Acceptance length is only {score.length:.2f} on these prompts, but "
        f"{control.length:.2f} on the built-in code prompts: the drafter is not dead, "
        "though it will not speed up text like this."
    )
    fix = "Run without --prompts to judge the config; only training helps with such text."
    return Verdict("weak", warning("verdict-weak", message, fix))
