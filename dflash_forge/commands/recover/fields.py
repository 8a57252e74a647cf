"""From a search's evidence to a source and a reason for each field."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from typing import Any

from dflash_forge.commands.recover.report import Rival, Slot
from dflash_forge.commands.recover.tap_findings import taps_field
from dflash_forge.config.provenance import Sourced
from dflash_forge.core.findings import listed
from dflash_forge.drafters.registry import FIELDS
from dflash_forge.search.candidate import SEARCHED, TAPS
from dflash_forge.search.confirm import Evidence, Trial
from dflash_forge.search.outcome import Outcome
from dflash_forge.search.race import CONFLICT
from dflash_forge.targets.model import NORMED

_MOST_ALTERNATIVES = 6
_MOST_TWINS = 32
_ON_RECORD = ("reference", "trainer")  # a tie in the search does not make these a guess
_MORE_TOKENS = "more tokens may separate them (--budget 1800)"
_LONGER_TEXT = "prompts far longer than {length} tokens may separate them"
_WHAT_SEPARATES = {
    "rope_theta": "longer prompts or more tokens (--budget 1800) may separate them",
    "rope_scaling": _LONGER_TEXT,
    "layer_types": _LONGER_TEXT,
    "rms_norm_eps": "it hardly changes the output",
}


def sourced_fields(before: Mapping[str, Sourced], outcome: Outcome) -> dict[str, Sourced]:
    fields = dict(before)
    for name in SEARCHED:
        value, old = outcome.best.stated(name), before.get(name)
        if (old is None and value is None) or (old and old.source == "shape"):
            continue
        kept = old if old and old.value == value else None
        fields[name] = _sourced(name, value, kept, outcome)
    return {name: fields[name] for name in FIELDS if name in fields}


def _sourced(name: str, value: Any, kept: Sourced | None, outcome: Outcome) -> Sourced:
    """`kept` is what was believed before the search, if the value is still that."""
    if name == TAPS:
        return _taps(kept, outcome)
    if name in outcome.found.differences(outcome.best):
        reason = "as given; another value scores better, but accepted no more drafts"
        return Sourced(value, "assumed", reason, (outcome.found.stated(name),))
    on_record = kept if kept and kept.source in _ON_RECORD else None
    if name == "block_size" and outcome.block_ties:
        # Drafts past the trained length are merely poor, as late drafts are anyway.
        others = tuple(size for size in outcome.block_ties if size != value)
        reason = "drafts do not reveal the trained size; time the sizes in your engine"
        return on_record or Sourced(value, "assumed", reason, others)
    if name == "mask_token_id" and outcome.mask_twins:
        rows = listed([str(row) for row in sorted((value, *outcome.mask_twins))], 4)
        reason = f"one answer: rows {rows} are all but equal, so any of them will serve"
        return on_record or Sourced(value, "assumed", reason, outcome.mask_twins[:_MOST_TWINS])
    evidence = _evidence(outcome).get(name)
    if evidence is None or not evidence.trials:
        why = "the best when the search stopped" if evidence is None else "accepted the most drafts"
        return kept or Sourced(value, "assumed", why)
    if evidence.is_settled and (rival := runner_up(name, evidence)):
        margin = f"{rival.margin:.3f} ± {rival.error:.3f} nats"
        if name == "mask_token_id" and not outcome.mask_is_known:
            reason = f"best of the rows tried, by {margin}, but the weights point to another"
            return on_record or Sourced(value, "assumed", reason, (rival.value,))
        return Sourced(value, "measured", f"beats the runner-up by {margin}", (rival.value,))
    reason = _why_open(name, evidence, outcome)
    return on_record or Sourced(value, "assumed", reason, _ties(name, evidence))


def _taps(kept: Sourced | None, outcome: Outcome) -> Sourced:
    taps, read = outcome.best.taps, taps_field(outcome.peaks)
    if outcome.conflicts:
        others = {read.value, outcome.found.taps} - {taps}
        return Sourced(taps, "assumed", "the weights and drafter passes conflict", tuple(others))
    if not outcome.is_complete:
        return Sourced(taps, "assumed", "the best found, but the search stopped before its check")
    rival = runner_up(TAPS, _evidence(outcome)[TAPS])
    closest = (rival.value,) if rival and rival.value != taps else ()
    if read.source == "measured":
        reason = f"{read.reason}; no neighbour drafts much better"
        return Sourced(taps, "measured", reason, closest)
    undecided = [str(slot.layer) for slot in slots(outcome) if not slot.measured]
    if not undecided and outcome.found.taps == taps:
        return Sourced(taps, "measured", "settled by drafter passes where fc left doubt", closest)
    reason = f"neither fc nor drafter passes settle tap {', '.join(undecided)}; {_MORE_TOKENS}"
    if kept and kept.source in _ON_RECORD:
        return kept
    return Sourced(taps, "assumed", reason, _ties(TAPS, _evidence(outcome)[TAPS]))


def _why_open(name: str, evidence: Evidence, outcome: Outcome) -> str:
    if not outcome.is_complete:
        return "the best found, but the search stopped before it was confirmed"
    if not evidence.ties:
        return "the best found, but the trace has too few prompts to confirm it"
    advice = _WHAT_SEPARATES.get(name, _MORE_TOKENS)
    if (
        name == "sliding_window"
        and (outcome.best.spec.sliding_window or outcome.length) >= outcome.length
    ):
        advice = _LONGER_TEXT
    return f"a tie; {advice.format(length=outcome.length)}"


def _ties(name: str, evidence: Evidence) -> tuple[Any, ...]:
    """The closest first."""
    ordered = sorted(evidence.ties, key=lambda trial: trial.margin.nats if trial.margin else 1e9)
    values = {repr(value := _value(name, trial)): value for trial in ordered}
    return tuple(values.values())[:_MOST_ALTERNATIVES]


def _evidence(outcome: Outcome) -> dict[str, Evidence]:
    return outcome.confirmation.fields if outcome.confirmation else {}


def runners_up(outcome: Outcome, fields: Mapping[str, Sourced]) -> dict[str, Rival]:
    overruled = outcome.found.differences(outcome.best)
    found = {name: runner_up(name, each) for name, each in _evidence(outcome).items()}
    return {n: rival for n, rival in found.items() if rival and n in fields and n not in overruled}


def runner_up(name: str, evidence: Evidence) -> Rival | None:
    return _rival(_value(name, trial), trial) if (trial := evidence.runner_up) else None


def slots(outcome: Outcome) -> tuple[Slot, ...]:
    """The evidence for the taps that score best. After a conflict none is measured."""
    found, result = outcome.found, []
    for at, peak in enumerate(outcome.peaks):
        evidence = outcome.confirmation.slots[at] if outcome.confirmation else Evidence(())
        trials = sorted((t for t in evidence.trials if t.margin), key=lambda t: t.rival.taps[at])
        # A peak in doubt still speaks against a narrow win of a layer not among its best.
        is_plausible = not peak.stands_out or found.taps[at] in peak.ranking[:2]
        is_plausible |= all(t.margin and t.margin.nats > CONFLICT for t in trials)
        is_settled = peak.is_clear or (evidence.is_settled and is_plausible)
        is_trusted = outcome.is_complete and not outcome.conflicts
        rivals = tuple(_rival(_layer(trial.rival.layers[at]), trial) for trial in trials)
        result.append(Slot(_layer(found.layers[at]), is_settled and is_trusted, rivals, peak))
    return tuple(result)


def _value(name: str, trial: Trial) -> Any:
    rival = trial.rival
    if name == "is_causal" and rival.spec.is_causal is None:
        return (
            rival.spec.causal[0] if len(set(rival.spec.causal)) == 1 else rival.spec.causal
        )  # by layer
    return rival.stated(name)


def _rival(value: Any, trial: Trial) -> Rival:
    assert trial.margin
    error = trial.margin.error
    return Rival(value, trial.margin.nats, error if isfinite(error) else None, trial.beaten)


def _layer(layer: int) -> int | str:
    return "normed" if layer == NORMED else layer
