"""The verdict on what a server does with a config, from the readings that predict its steps."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from dflash_forge.core.findings import Finding, error, info, listed, warning
from dflash_forge.core.typed_json import HIDDEN, jsonable
from dflash_forge.engines.release import Release
from dflash_forge.engines.steps import STEP_APIS
from dflash_forge.measure.intervals import PairedDifference
from dflash_forge.measure.prober import Probed
from dflash_forge.rules.case import Case
from dflash_forge.rules.engine_view import setup_of
from dflash_forge.rules.predictions import TO_ACCUSE, Prediction, Trial, sign_test

ParityOutcome = Literal["as-written", "differs", "unexplained", "inconclusive"]

FEWEST_STEPS, FEWEST_TELLING = 60, 20
SUSPICIOUS = 1.5  # a rival's lead, in standard errors, at which the config is not cleared
ONE_SIDED = 2.8  # standard errors: eight misses, all the same way
LEAST_COST = 0.01  # of the acceptance length
SLIGHT = 0.02  # of the steps; a rival that differs in no more may be true, and does no harm
UNEXPLAINED_AT = 2.0  # times the misses that noise allows
OTHER_MODEL = 0.7  # of the reply's tokens; even a small model keeps more when it is quantized
SAME_COPY = 0.975  # bfloat16's rounding leaves more of them
CLOSE = 0.1  # of the telling steps; a config that misses no more need not beat each rival clearly
FIRST_BAND = 64  # tokens of context; each further band is twice as long
_MORE_TEXT = "Repeat it with a larger --max-new-tokens, or with more --prompts."
_LONGER_TEXT = "If you serve longer contexts, repeat it with such --prompts."
_NO_STEPS = "Check that the server speculates, and use prompts with longer replies."
_OWN_TARGET = "Pass the very model that the server runs, quantized or not, as --target."
_ALL_BROKEN = "Hardly a draft is accepted, and on that all broken readings agree."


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
    message, fix = "No reply showed an accepted draft, so nothing was compared.", _NO_STEPS
    if merged := sum(each.are_steps_true is False for each in probed.exchanges):
        message = f"The server's stream did not keep the steps apart in {merged} replies."
        fix = STEP_APIS[engine].how_to_tell
    return Parity("inconclusive", findings=(warning("parity-inconclusive", message, fix),))


def judge_parity(
    case: Case, trial: Trial, gain: PairedDifference | None, *, are_steps_sure: bool
) -> Parity:
    """`gain` is the best reading's acceptance length less the written one's, if they differ."""
    best = trial.best
    outcome: ParityOutcome = "inconclusive"
    if doubt := _too_little(case, trial) or _blur(case, trial, are_steps_sure=are_steps_sure):
        finding = warning("parity-inconclusive", f"{_standing(trial)} {doubt.reason}", doubt.fix)
    elif not trial.fits(best):
        outcome, finding = "unexplained", _unexplained(case, trial)
    elif gain:
        outcome, finding = "differs", _differs(case, trial, gain)
    else:
        outcome, finding = "as-written", _as_written(trial)
    second = trial.runner_up(best)
    return Parity(
        outcome=outcome,
        steps=len(trial.steps),
        agreement=trial.written.agreement,
        reading=_tried(best),
        runner_up=_tried(second) if second else None,
        lead=best.lead_over(second) if second else None,
        own_share=trial.texts.own_share,
        findings=(finding,),
        costs=outcome == "differs" and gain is not None and gain.ratio < 1 - LEAST_COST,
        **_parts(trial),
    )


class _Doubt(NamedTuple):
    reason: str
    fix: str


def _too_little(case: Case, trial: Trial) -> _Doubt | None:
    if (trial.texts.own_share or 0) < OTHER_MODEL:
        return _Doubt(f"{_own_share(case, trial)}, so the server runs another model.", _OWN_TARGET)
    if len(trial.steps) < FEWEST_STEPS:
        return _Doubt(f"That is too few: a verdict takes {FEWEST_STEPS}.", _MORE_TEXT)
    if trial.best.telling_steps >= FEWEST_TELLING:
        return None
    if trial.is_misread:  # that much is clear
        return _Doubt(_ALL_BROKEN, _other_causes(case)) if trial.fits(trial.best) else None
    return _Doubt(_ALL_BROKEN, f"Test the config without the server: `{case.next_steps.smoke()}`")


def _blur(case: Case, trial: Trial, *, are_steps_sure: bool) -> _Doubt | None:
    """Where noise may explain the misses, or has hidden which of two readings is true."""
    best, is_same_copy = trial.best, (trial.texts.own_share or 0) >= SAME_COPY
    other_copy = f"{_own_share(case, trial)}. A quantized copy does that, and blurs every reading."
    if trial.fits(best):
        if not trial.is_misread and sign_test(*trial.written.fewer_and_more) >= ONE_SIDED:
            reason = (
                "Where they differ the server nearly always accepts less, which is no rounding."
            )
            return _Doubt(reason, f"{_MORE_TEXT} {_other_causes(case)}")
        if not (rival := next(filter(partial(_is_open, trial), trial.plausible), None)):
            return None
        reason = f"The steps do not tell {_in_words(best)} from {_in_words(rival)}."
        if is_same_copy:
            return _Doubt(reason, _MORE_TEXT)
        return _Doubt(f"{reason} {other_copy}", f"{_OWN_TARGET} Or else: {_MORE_TEXT}")
    if not are_steps_sure:
        reason = "No counter shows that each chunk of its stream is one step."
        return _Doubt(reason, STEP_APIS[case.engine_name or ""].how_to_tell)
    if not trial.fits(best, UNEXPLAINED_AT):
        return None
    if is_same_copy:
        return _Doubt(
            "That is more misses than rounding gives, and too few to be sure of a fault.",
            _other_causes(case),
        )
    return _Doubt(other_copy, _OWN_TARGET)


def _is_open(trial: Trial, rival: Prediction) -> bool:
    """Whether a plausible rival, if it were the truth, would make the verdict a wrong one."""
    best = trial.best
    if best is not trial.written:
        return not best.settings <= rival.settings
    is_material = _distance(rival, best) > SLIGHT
    if len(best.missed) > CLOSE * best.telling_steps:
        return is_material
    explains_most = 2 * len(rival.missed) <= len(best.missed)
    return rival.lead_over(best) >= SUSPICIOUS and (is_material or explains_most)


def _own_share(case: Case, trial: Trial) -> str:
    name = case.require_target().name
    return f"Only {trial.texts.own_share:.1%} of the reply tokens are the greedy choice of {name}"


def _distance(first: Prediction, second: Prediction) -> float:
    return len(first.accepted.items() - second.accepted.items()) / len(first.accepted)


def _standing(trial: Trial, other_name: str = "") -> str:
    written, count = trial.written, len(trial.steps)
    said = f"The config as written predicts {written.agreement:.1%} of the server's {count} steps"
    if not (other := trial.best if trial.is_misread else trial.runner_up(written)):
        return f"{said}."
    said += f", and {other_name or _in_words(other)} {other.agreement:.1%}"
    return f"{said}: {abs(other.lead_over(written)):.1f} standard errors apart."


def _unseen(trial: Trial) -> str:
    longest = max(len(text.tokens) for text in trial.texts)
    return f"A window or a fault that takes over {longest} tokens of context does not show here."


def _as_written(trial: Trial) -> Finding:
    said = ["The server runs the config as written.", _standing(trial)]
    if alike := [each for each in trial.plausible if each is not trial.written]:
        names = listed([_spelled(each.changes) for each in alike], 2)
        said.append(f"These change too few steps to be told from it, or to matter: {names}.")
    return info("parity-as-written", " ".join([*said, _unseen(trial)]), _LONGER_TEXT)


def _differs(case: Case, trial: Trial, gain: PairedDifference) -> Finding:
    best, fix = trial.best, _serve_it(case)
    if best.changes.keys() == {"raw_last_tap"}:
        message = "The server reads the last layer before the final norm, which no config states."
        smoke = case.next_steps.smoke("--raw-last-tap")
        return warning("parity-differs", f"{message} {_standing(trial)}", f"Test that: `{smoke}`")
    said = [f"The server's steps fit {_spelled(best.changes)}"]
    own = trial.written.reading.changes_from(best.reading)
    said[0] += f", where the config has {_spelled(own)}." if own else "."
    if best.faults:
        told, fix = _known_fault(case, best)
        said.append(told)
    else:
        said.append("So it runs that value, or one that acts like it.")
    if "sliding_window" in best.settings:
        said.append(_unseen(trial))
    said.append(_standing(trial, "this reading"))
    said.append(f"On this text it changes the acceptance length by {gain.ratio - 1:+.1%}.")
    if gain.outcome == "better":
        fix = f"The server does better than the config, so test that: `{case.next_steps.smoke()}`"
    return error("parity-differs", " ".join(said), fix)


def _known_fault(case: Case, winner: Prediction) -> tuple[str, str]:
    """Whose fault it is, and its cure."""
    assert case.release
    own, engine, faults = case.release, case.release.engine, winner.faults
    having = [x for x in Release.all_read(engine) if all(map(x.has, faults))]
    versions = " to ".join(dict.fromkeys((having[0].version, having[-1].version)))
    does = " and ".join(fault.does for fault in faults)
    told = f"That is a known fault: {engine.title} {versions} {does}."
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
        "Look for other drafter weights, a quantized drafter, target or KV cache, another "
        f"speculation, or a value that was not tried, such as a rare mask id. {_serve_it(case)}"
    )


def _unexplained(case: Case, trial: Trial) -> Finding:
    (fewer, more), parts = trial.written.fewer_and_more, _parts(trial)
    message = f"No reading explains the server's steps. {_standing(trial)}"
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
    costs = sign_test(fewer, more) >= TO_ACCUSE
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
    prompts = [(trial.numbers[step.text], step in written.missed) for step in trial.steps]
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
