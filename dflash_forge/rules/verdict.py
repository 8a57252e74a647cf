"""What an acceptance length says about a drafter. docs/measuring.md argues the thresholds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dflash_forge.core.findings import Finding, ForgeError, error, info, warning
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt
from dflash_forge.measure.score import Acceptance, PairedDifference, Score
from dflash_forge.measure.texts import Texts
from dflash_forge.rules.case import Case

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


def judge_run(
    case: Case,
    texts: Texts,
    score: Score,
    lossless: bool | None,
    score_live: Callable[[Sequence[Prompt]], Score] | None,
) -> Verdict:
    """Of a run on this machine. `score_live` decodes other prompts, if the target is still held."""
    if lossless is False:
        message = "The output is not the target's own, so its acceptance proves nothing."
        return _cannot_tell(message, "Settle the not-lossless error first.")
    if not texts.is_own:
        message = "No verdict is given on text that is not shown to be the target's own."
        fix = "Let the target write the replies, with --prompts or --server."
        return _cannot_tell(message, fix)
    recover, export = case.next_steps.recover(), case.next_steps.export("vllm")
    code = score.of_kind("code").acceptance
    verdict = judge(score.acceptance, code=code, recover=recover, export=export)
    if verdict.name == "broken" and texts.prompts != BUILT_IN_PROMPTS:
        verdict = _second_opinion(score, score_live) or verdict
    if case.reading().is_dflash:
        return verdict
    fix = "The verdict's thresholds come from DFlash drafters, which draft more in a step."
    return replace(verdict, finding=replace(verdict.finding, fix=fix))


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
    return _cannot_tell(message, fix)


def _second_opinion(
    score: Score, score_live: Callable[[Sequence[Prompt]], Score] | None
) -> Verdict | None:
    """A sound drafter can look dead on text far from its training, so code gets the last word."""
    if not score_live and score.length > CHANCE:
        return _cannot_tell(
            "Hardly a draft is accepted on this text. A broken drafter does that, "
            "and so does a sound one on text far from its training.",
            "Run it on the built-in prompts, which include code.",
        )
    if not (score_live and score.counts.accepted):
        return None
    control = score_live([prompt for prompt in BUILT_IN_PROMPTS if prompt.kind == "code"])
    if control.acceptance.interval[0] <= MISCONFIGURED[0]:
        return None
    message = (
        f"Acceptance length is only {score.length:.2f} on these prompts, but "
        f"{control.length:.2f} on the built-in code prompts: the drafter is not dead, "
        "though it will not speed up text like this."
    )
    fix = "Run without --prompts to judge the config; only training helps with such text."
    return Verdict("weak", warning("verdict-weak", message, fix))


def _cannot_tell(message: str, fix: str) -> Verdict:
    return Verdict("inconclusive", warning("verdict-inconclusive", message, fix))


def check_minimum(least: float | None) -> None:
    if least is not None and not 1 <= least < math.inf:
        fix = "Give an acceptance length, which is 1 or more, not a rate."
        raise ForgeError("option-invalid", f"Cannot use --min-acceptance {least:g}.", fix)


def below_minimum(name: str, length: float, least: float | None) -> list[Finding]:
    if least is None or length >= least:
        return []
    message = (
        f"{name} reaches an acceptance length of {length:.2f}, below the minimum of {least:g}."
    )
    return [error("acceptance-too-low", message, "Use another checkpoint, or a lower minimum.")]


def loss_against(name: str, first: str, gap: PairedDifference) -> list[Finding]:
    low, high = gap.interval
    if high >= 0:
        return []
    message = f"{name} is behind {first} by {-gap.value:.2f} (95%: {-high:.2f} to {-low:.2f})."
    return [error("loses-to-first", message, f"Keep {first}.")]
