"""The verdict on what a server does with a config, from the readings that predict its steps."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.core.typed_json import HIDDEN, jsonable
from dflash_forge.engines.release import Release
from dflash_forge.engines.steps import STEP_APIS
from dflash_forge.measure.intervals import PairedDifference
from dflash_forge.measure.prober import Probed
from dflash_forge.rules.case import Case
from dflash_forge.rules.engine_view import setup_of
from dflash_forge.rules.predictions import ROUNDING, TO_CHOOSE, Prediction, Trial, sign_test

ParityOutcome = Literal["as-written", "differs", "unexplained", "inconclusive"]

FEWEST_STEPS, FEWEST_TELLING = 60, 20
SUSPICIOUS = 1.5  # a rival's lead, in standard errors, at which the config is not cleared
SLIGHT = 0.02  # of the steps; a rival that differs in no more may be true, and does no harm
UNEXPLAINED_AT = 2.0  # times the misses that noise allows
OTHER_MODEL = 0.7  # of the reply's tokens; even a small model keeps more when it is quantized
FIRST_BAND = 64  # tokens of context; each further band is twice as long
_MORE_TEXT = "Repeat it with a larger --max-new-tokens, or with more --prompts."


@dataclass(frozen=True)
class ReadingTried:
    name: str  # as-written, the ids of an engine's faults, or the fields that it changes
    changes: dict[str, Any]  # from the config as written, by flat name
    agreement: float  # the share of the server's steps that it predicts


@dataclass(frozen=True)
class Part:
    label: str
    steps: int
    agreement: float  # of the config as written


@dataclass(frozen=True)
class Parity:
    outcome: ParityOutcome
    steps: int = 0  # that were compared
    agreement: float | None = None  # the share of them that the config as written predicts
    reading: ReadingTried | None = None  # the server's if as-written or differs; else only the best
    runner_up: ReadingTried | None = None  # the best that predicts some step otherwise
    lead: float | None = None  # of the one over the other, in standard errors of a sign test
    own_share: float | None = None  # of the replies' tokens that are the target's greedy choice
    target_passes: int = 0
    by_position: tuple[Part, ...] = ()  # of a draft, over the steps that agree up to it
    by_context: tuple[Part, ...] = ()
    by_prompt: tuple[Part, ...] = ()
    findings: tuple[Finding, ...] = field(default=(), metadata=HIDDEN)
    costs: bool = field(default=False, metadata=HIDDEN)  # it differs, and accepts less for that


def without_steps(engine: str, probed: Probed) -> Parity:
    message, fix = "No reply had a whole step with a draft, so nothing was compared.", _MORE_TEXT
    if merged := sum(each.are_steps_true is False for each in probed.exchanges):
        message = f"The server's stream did not keep the steps apart in {merged} replies."
        fix = STEP_APIS[engine].how_to_tell
    return Parity("inconclusive", findings=(warning("parity-inconclusive", message, fix),))


def judge_parity(
    case: Case, trial: Trial, gain: PairedDifference | None, *, are_steps_sure: bool
) -> Parity:
    """`gain` is the leader's acceptance length less the written one's, if the server misreads."""
    written, winner = trial.written, _winner(trial)
    outcome: ParityOutcome = "inconclusive"
    if doubt := _doubt(case, trial, winner, are_steps_sure=are_steps_sure):
        winner = trial.leader
        finding = warning("parity-inconclusive", f"{_standing(trial, winner)} {doubt[0]}", doubt[1])
    elif winner is None:
        outcome, winner, finding = "unexplained", trial.leader, _unexplained(case, trial)
    elif winner is written:
        outcome, finding = "as-written", _as_written(trial)
    else:
        outcome, finding = "differs", _differs(case, trial, winner, gain)
    second = trial.runner_up(winner)
    return Parity(
        outcome=outcome,
        steps=len(trial.steps),
        agreement=written.agreement,
        reading=_tried(winner),
        runner_up=_tried(second) if second else None,
        lead=winner.lead_over(second) if second else None,
        own_share=trial.texts.own_share,
        findings=(finding,),
        costs=outcome == "differs" and gain is not None and gain.ratio < 1,
        **_parts(trial),
    )


def _winner(trial: Trial) -> Prediction | None:
    """Of those that fit and are not set aside, the best with the fewest changed fields."""
    fitting = filter(trial.fits, trial.plausible)
    return min(fitting, key=lambda each: len(each.settings), default=None)


def _doubt(
    case: Case, trial: Trial, winner: Prediction | None, *, are_steps_sure: bool
) -> tuple[str, str] | None:
    """Why no outcome can be given, and what would help."""
    own, leader, written = trial.texts.own_share or 0, trial.leader, trial.written
    is_exact_copy = trial.noise <= 1.5 * ROUNDING
    other_copy = (
        f"Only {own:.1%} of the reply tokens are the greedy choice of {case.require_target().name}",
        "Pass the very model that the server runs, quantized or not, as --target.",
    )
    blurred = (
        f"{other_copy[0]}, which blurs every reading, as a quantized copy does.",
        other_copy[1],
    )
    if own < OTHER_MODEL:
        return f"{other_copy[0]}, so the server runs another model.", other_copy[1]
    if len(trial.steps) < FEWEST_STEPS:
        return f"That is too few: a verdict takes {FEWEST_STEPS}.", _MORE_TEXT
    if leader.telling_steps < FEWEST_TELLING:
        message = "Hardly a draft is accepted, in which all broken readings agree."
        if not trial.is_misread:
            return message, f"Test the config without the server: `{case.next_steps.smoke()}`"
        return None if winner is None else (message, _serve_it(case))
    if winner is None:
        if not are_steps_sure:
            message = "No counter shows that each chunk of its stream is one step."
            return message, STEP_APIS[case.engine_name or ""].how_to_tell
        is_noise = trial.fits(leader, UNEXPLAINED_AT)
        if is_noise and is_exact_copy:
            return "That is more than rounding explains, but not by much.", _other_causes(case)
        return blurred if is_noise else None
    if winner is written and len(written.missed) <= ROUNDING * written.telling_steps:
        open_ones = [x for x in trial.plausible if x.lead_over(written) >= SUSPICIOUS]
    elif winner is written:
        open_ones = [x for x in trial.plausible if _distance(x, written) > SLIGHT]
    else:
        open_ones = [x for x in trial.plausible if not winner.settings <= x.settings]
    if not open_ones:
        return None
    message = f"The steps do not tell {_in_words(winner)} from {_in_words(open_ones[0])}."
    if is_exact_copy:
        return message, _MORE_TEXT
    return f"{message} {blurred[0]}", f"{blurred[1]} Or else: {_MORE_TEXT}"


def _distance(first: Prediction, second: Prediction) -> float:
    return len(first.accepted.items() - second.accepted.items()) / len(first.accepted)


def _standing(trial: Trial, winner: Prediction) -> str:
    written = trial.written
    said = f"The config as written predicts {written.agreement:.1%} of the server's"
    said += f" {len(trial.steps)} steps"
    other = trial.runner_up(written) if winner is written else winner
    if other is None:
        return f"{said}."
    said += f", and {_in_words(other)} {other.agreement:.1%}"
    return f"{said}: {abs(other.lead_over(written)):.1f} standard errors apart."


def _as_written(trial: Trial) -> Finding:
    longest = max(len(text.tokens) for text in trial.texts)
    message = f"The server runs the config as written. {_standing(trial, trial.written)}"
    message += f" What shows only past {longest} tokens of context, as a window may, is untested."
    return info("parity-as-written", message, "To test that, give longer --prompts.")


def _differs(
    case: Case, trial: Trial, winner: Prediction, gain: PairedDifference | None
) -> Finding:
    assert case.release and gain
    own = trial.written.reading.changes_from(winner.reading)
    message = f"The server runs the drafter with {_spelled(winner.changes)}"
    message += f", where the config has {_spelled(own)}." if own else "."
    message += f" {_standing(trial, winner)}"
    if not winner.faults and (winner.missed or len(trial.plausible) > 1):
        message += " The value is only the best of those that were tried."
    message += f" On this text that changes the acceptance length by {gain.ratio - 1:+.1%}."
    fix = _serve_it(case)
    if gain.outcome == "better":
        fix = f"It does better than the config. Test that: `{case.next_steps.smoke()}`"
    elif winner.faults:
        told, fix = _known_fault(case, winner)
        message += f" {told}"
    return error("parity-differs", message, fix)


def _known_fault(case: Case, winner: Prediction) -> tuple[str, str]:
    """Whose fault it is, and its cure."""
    assert case.release
    own, engine, faults = case.release, case.release.engine, winner.faults
    having = [x for x in Release.all_read(engine) if all(map(x.has, faults))]
    versions = " to ".join(dict.fromkeys((having[0].version, having[-1].version)))
    told = f"{engine.title} {versions} {' and '.join(fault.does for fault in faults)}."
    setup = setup_of(engine, case.with_config(case.config_used))
    upgrades = (engine.upgrade(fault, setup) for fault in faults)
    ways = [next((each.advice for each in upgrades if each), "")]
    if all("keys" in (fault.workaround or ()) for fault in faults):
        export = case.next_steps.export(having[-1].option)
        ways.append(
            f"{'Or serve' if ways[0] else 'Serve'} an export that makes up for it: `{export}`"
        )
    fix = " ".join(filter(None, ways)) or faults[0].fix
    if own.is_exact and not all(map(own.has, faults)):
        told += f" But this server calls itself {own.version}."
        fix = f"{_serve_it(case)} If it is an older build under that number: {fix}"
    return told, fix


def _serve_it(case: Case) -> str:
    assert case.release
    export = case.next_steps.export(case.release.option)
    return f"It may have loaded another copy of the config. Serve this one: `{export}`"


def _other_causes(case: Case) -> str:
    return (
        "Check that the server loads these very weights, unquantized, with an unquantized KV "
        f"cache and no other speculation. {_serve_it(case)}"
    )


def _unexplained(case: Case, trial: Trial) -> Finding:
    written, parts = trial.written, _parts(trial)
    fewer = sum(step.accepted < written.accepted[step] for step in written.missed)
    more = len(written.missed) - fewer
    message = f"No reading explains the server's steps. {_standing(trial, trial.leader)}"
    message += f" The server accepts fewer drafts than the config in {fewer} steps"
    message += f", and more in {more}."
    for name, lead in (
        ("by_position", "draft"),
        ("by_context", "context"),
        ("by_prompt", "prompt"),
    ):
        if sizable := [part for part in parts[name] if part.steps >= FEWEST_TELLING]:
            worst = min(sizable, key=lambda part: part.agreement)
            best = max(part.agreement for part in sizable)
            message += f" By {lead}, agreement runs from {worst.agreement:.0%}"
            message += f" ({worst.label}) to {best:.0%}."
    costs = sign_test(fewer, more) >= TO_CHOOSE
    return (error if costs else warning)("parity-unexplained", message, _other_causes(case))


def _parts(trial: Trial) -> dict[str, Any]:
    written = trial.written
    positions = [
        (position, step in written.missed and position > min(step.accepted, own))
        for step, own in written.accepted.items()
        for position in range(1, min(step.accepted, own, (step.drafted or own + 1) - 1) + 2)
    ]
    bands = [
        (max(1 << s.anchor.bit_length(), FIRST_BAND), s in written.missed) for s in trial.steps
    ]
    prompts = [(step.text + 1, step in written.missed) for step in trial.steps]
    return {
        "by_position": _tallied("position {}", positions),
        "by_context": _tallied("under {} tokens", bands),
        "by_prompt": _tallied("prompt {}", prompts),
    }


def _tallied(label: str, steps: Iterable[tuple[int, bool]]) -> tuple[Part, ...]:
    """From each step's part, and whether it was missed."""
    counts = Counter(steps)
    totals = {part: counts[part, False] + counts[part, True] for part, _ in sorted(counts)}
    return tuple(Part(label.format(x), n, counts[x, False] / n) for x, n in totals.items())


def _tried(prediction: Prediction) -> ReadingTried:
    name = " + ".join(fault.id for fault in prediction.faults) or " + ".join(prediction.changes)
    return ReadingTried(name or "as-written", jsonable(prediction.changes), prediction.agreement)


def _in_words(prediction: Prediction) -> str:
    if not prediction.changes:
        return "the config as written"
    return f"the reading with {_spelled(prediction.changes)}"


def _spelled(changes: Mapping[str, Any]) -> str:
    return " and ".join(f"{name} {json.dumps(value)}" for name, value in changes.items())
