"""What its rivals and its acceptance length say about a drafter. See docs/measuring.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from dflash_forge.core.findings import Finding, error, info, spelled, warning
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, CODE_PROMPTS, Prompt
from dflash_forge.measure.score import Score
from dflash_forge.measure.texts import Texts
from dflash_forge.rules.case import Case
from dflash_forge.rules.mending import mending
from dflash_forge.rules.rivalry import Contest, TriedRival

Name = Literal["healthy", "misconfigured", "weak", "broken", "inconclusive"]
ScoreLive = Callable[[Sequence[Prompt]], Score]

CHANCE = 1.02  # untrained weights stay below this
DEAD = 1.10  # the most reported for a dead drafter
MISCONFIGURED = (1.17, 1.83)  # the range reported for drafters with a wrong config
PROSE = 1.7  # the least reported for a healthy drafter, on free prose
CODE = 3.0  # halfway from that range to what a healthy first-position rate implies
STEPS_TO_CONDEMN = 50
STEPS_TO_JUDGE = 10

_MORE_TEXT = "Use more prompts, or a larger --max-new-tokens."
_LACKING = {
    "prompts": ("Rival configs need 3 or more replies that are not very short", _MORE_TEXT),
    "layers": (
        "The trace lacks some layers, so not all rival taps could be tried",
        "Record every layer with `dflash-forge trace`, or leave out --trace.",
    ),
    "disk": (
        "There was no room to keep every layer of a few texts, so no rival config was tried",
        "Use shorter texts, or set TMPDIR to a larger disk.",
    ),
    "time": ("No rival config was tried in this evaluation", "For a verdict, pass rivals=True."),
}


@dataclass(frozen=True)
class Verdict:
    name: Name
    finding: Finding  # the reason, and the next step


def judge_run(
    case: Case,
    texts: Texts,
    score: Score,
    lossless: bool | None,
    contest: Contest | None,
    score_live: ScoreLive | None,
) -> Verdict:
    """Only DFlash has a `contest`. `score_live` decodes other prompts, if the target is held."""
    if lossless is False:
        message = "The output is not the target's own, so its acceptance proves nothing."
        return _cannot_tell(message, "Settle the not-lossless error first.")
    better = contest.first("better") if contest else None
    # Weights that have hardly been trained can gain a little from any value, and stay dead.
    if contest and better and better.acceptance_length > _level(DEAD, score):
        return _beaten(case, score, better, contest)
    if not texts.is_own:
        message = "Acceptance on text that is not shown to be the target's own proves nothing."
        return _cannot_tell(message, "Let the target write the replies: --prompts or --server.")
    by_length = judge(score)
    if by_length == "broken":
        is_built_in = texts.prompts == BUILT_IN_PROMPTS
        return (None if is_built_in else _second_opinion(score, score_live)) or _broken(case, score)
    if score.steps < (STEPS_TO_JUDGE if score.length > DEAD else STEPS_TO_CONDEMN):
        return _cannot_tell(f"{score.steps} step(s) are too few for a verdict.", _MORE_TEXT)
    if score.is_void:
        return _cannot_tell("Most replies are empty or a loop.", "Use other prompts.")
    if not contest:
        return _by_length_alone(by_length, score)
    return _doubt(case, score, contest) or _cleared(case, score, contest)


def judge(score: Score) -> Name:
    """By the length alone, which a wrong value can pass."""

    def clears(part: Score, threshold: float) -> bool:
        return part.steps >= STEPS_TO_JUDGE and part.interval[0] > _level(threshold, score)

    if clears(score, MISCONFIGURED[1]) or clears(score.of_kind("code"), CODE):
        return "healthy"
    if score.length <= _level(DEAD, score):
        return "broken" if score.steps >= STEPS_TO_CONDEMN else "inconclusive"
    is_low = score.steps >= STEPS_TO_JUDGE and score.interval[1] < _level(PROSE, score)
    return "weak" if is_low else "inconclusive"


def _level(threshold: float, score: Score) -> float:
    """A short block caps the length, so a threshold is cut off at the same place."""
    return threshold * (1 - (1 - 1 / threshold) ** (len(score.acceptance.reached) + 1))


def _figure(score: Score) -> str:
    low, high = score.interval
    return f"Acceptance length {score.length:.2f} ({low:.2f} to {high:.2f})"


def _beaten(case: Case, score: Score, rival: TriedRival, contest: Contest) -> Verdict:
    values = dict(rival.changes)
    is_raw = values.pop("raw_last_tap", None)
    again = f"Run smoke {'with' if is_raw else 'without'} --raw-last-tap"
    figures = (
        f"With {spelled(rival.changes)}, the acceptance length is {rival.acceptance_length:.2f} in "
        f"place of {score.length:.2f}"
    )
    if not values:
        message = f"{figures}. No config says how the last layer is read, and engines differ."
        return _cannot_tell(message, f"{again}; `dflash-forge validate` checks an engine.")
    message = (
        f"The config's {rival.field} loses {1 - score.length / rival.acceptance_length:.0%}. "
        f"{figures}. That is the best of {len(contest.rivals)} rivals, and a second part of the "
        "text confirms the loss."
    )
    if rival.value == contest.taps_read is not None:
        message += " fc reads those layers too, as it would early in a fine-tune onto the config's."
    fix, cure = mending(case, values)
    fix += "" if is_raw is None else f". {again} from then on."
    return Verdict("misconfigured", error("verdict-misconfigured", message, fix, cure))


def _doubt(case: Case, score: Score, contest: Contest) -> Verdict | None:
    """Why the config is not cleared, though no rival is shown to be better."""
    if contest.taps_read and contest.doubts_taps:
        message = (
            f"fc reads layers {list(contest.taps_read)}, which are not the config's taps, but this "
            "text does not show that they draft better."
        )
        fix = "If it was fine-tuned onto the config's, keep them. If not, use more text: "
        return _cannot_tell(message, fix + case.next_steps.recover())
    if rival := contest.first("undecided"):
        message = (
            f"{_figure(score)}, but {contest.prompts} prompts cannot tell whether "
            f"{spelled(rival.changes)} is better: the config may lose up to "
            f"{rival.loss_at_most:.0%}."
        )
        return _cannot_tell(message, _MORE_TEXT)
    if contest.lacks:
        cause, fix = _LACKING[contest.lacks]
        return _cannot_tell(f"{_figure(score)}. {cause}.", fix)
    return None


def _cleared(case: Case, score: Score, contest: Contest) -> Verdict:
    fields = ", ".join(sorted({each.field for each in contest.rivals}))
    ruled_out = (
        f"None of {len(contest.rivals)} rival configs is better ({fields}); on this text, a loss "
        f"of {contest.least_visible_loss:.0%} to any of them would have been seen."
    )
    export = f"`{case.next_steps.export('vllm')}`, or the same for your engine."
    if case.release:
        export = f"`{case.next_steps.export(case.release.option)}`"
    if score.length > _level(MISCONFIGURED[1], score):
        fix = f"Write a folder and a launch line with {export}"
        return Verdict("healthy", info("verdict-healthy", f"{_figure(score)}. {ruled_out}", fix))
    message = (
        f"{_figure(score)} is low. {ruled_out} So the cause lies in the training, in a target "
        "that it was not trained for, or in text unlike its training data."
    )
    fix = f"Check --target, and try prompts like its training data. To serve it as it is: {export}"
    return Verdict("weak", warning("verdict-weak", message, fix))


def _by_length_alone(name: Name, score: Score) -> Verdict:
    fix = "No rival config was tried, and the thresholds are DFlash's, which drafts more in a step."
    if name == "healthy":
        message = f"{_figure(score)} is above what misconfigured drafters are reported to reach."
        return Verdict(name, info("verdict-healthy", message, fix))
    if name == "weak":
        message = f"{_figure(score)} is below what well-trained drafters reach even on prose."
        return Verdict(name, warning("verdict-weak", message, fix))
    message = f"{_figure(score)} fits a healthy drafter on prose, or a misconfigured one."
    return _cannot_tell(message, fix)


def _broken(case: Case, score: Score) -> Verdict:
    message = (
        f"{score.steps} steps accepted {score.counts.accepted} draft token(s): "
        "the config is wrong, or these weights are untrained or belong to another target."
    )
    fix = f"Search for the true config: {case.next_steps.recover()}"
    if not case.reading().is_dflash:
        fix = "Check that the drafter was made for this --target."
    return Verdict("broken", error("verdict-broken", message, fix))


def _second_opinion(score: Score, score_live: ScoreLive | None) -> Verdict | None:
    """A sound drafter can look dead on text far from its training, so code gets the last word."""
    if not score_live and score.length > CHANCE:
        return _cannot_tell(
            "Hardly a draft is accepted on this text. A broken drafter does that, "
            "and so does a sound one on text far from its training.",
            "Run it on the built-in prompts, which include code.",
        )
    if not (score_live and score.counts.accepted):
        return None
    control = score_live(CODE_PROMPTS)
    if control.length <= MISCONFIGURED[0]:
        return None
    return Verdict("weak", weak_on_this_text(score, control))


def weak_on_this_text(score: Score, control: Score) -> Finding:
    message = (
        f"Acceptance length is only {score.length:.2f} on these prompts, but "
        f"{control.length:.2f} on the built-in code prompts: the drafter is not dead, "
        "though it gains little on text like this."
    )
    fix = "Run without --prompts to judge the config; only training helps with such text."
    return warning("verdict-weak", message, fix)


def _cannot_tell(message: str, fix: str) -> Verdict:
    return Verdict("inconclusive", warning("verdict-inconclusive", message, fix))
