"""From a search's evidence to a source and a reason for each field."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from typing import Any

from dflash_forge.commands.recover.report import Rival, Slot
from dflash_forge.commands.recover.search.candidate import SEARCHED
from dflash_forge.commands.recover.search.confirm import Evidence, Trial
from dflash_forge.commands.recover.search.outcome import Outcome
from dflash_forge.config.provenance import Sourced
from dflash_forge.runtime.target import NORMED
from dflash_forge.variants.registry import FIELDS

_MOST_ALTERNATIVES = 6
_TWIN_NATS = 0.01
# Only a shortlist of rows is raced, and among wrong rows one still wins by a little.
_MASK_NATS = 0.02
_MORE_TOKENS = "more tokens may separate them (--budget 1800)"
_LONGER_TEXT = "prompts far longer than {length} tokens may separate them"
_WHAT_SEPARATES = {
    "target_layer_ids": _MORE_TOKENS,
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
    if name in outcome.found.differences(outcome.best):
        reason = "as given; another value scores better, but accepted no more drafts"
        return Sourced(value, "assumed", reason, (outcome.found.stated(name),))
    published = kept if kept and kept.source == "reference" else None
    if name == "block_size" and outcome.block_ties:
        # Drafts past the trained length are merely poor, as late drafts are anyway.
        others = tuple(size for size in outcome.block_ties if size != value)
        reason = "drafts do not reveal the trained size; time the sizes in your engine"
        return published or Sourced(value, "assumed", reason, others)
    evidence = _evidence(outcome).get(name)
    if evidence is None or not evidence.trials:
        why = "the best when the search stopped" if evidence is None else "accepted the most drafts"
        return kept or Sourced(value, "assumed", why)
    if evidence.is_settled and (rival := runner_up(name, evidence)):
        margin = f"{rival.margin:.3f} ± {rival.error:.3f} nats"
        if name == "mask_token_id" and rival.margin < _MASK_NATS:
            reason = f"ahead by only {margin}, so a row that was not tried may be better"
            return published or Sourced(value, "assumed", reason, (rival.value,))
        return Sourced(value, "measured", f"beats the runner-up by {margin}", (rival.value,))
    reason = _why_open(name, evidence, outcome)
    return published or Sourced(value, "assumed", reason, _ties(name, evidence))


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
    if name == "mask_token_id" and all(map(_is_twin, evidence.ties)):
        advice = "these embeddings act alike, as unused tokens' do, so any of them will serve"
    advice = advice.format(length=outcome.length)
    if name == "target_layer_ids":
        undecided = [str(slot.layer) for slot in slots(outcome) if not slot.measured]
        if 0 < len(undecided) < len(outcome.best.taps):
            return f"settled but for tap {', '.join(undecided)}; {advice}"
    return f"a tie; {advice}"


def _is_twin(trial: Trial) -> bool:
    return bool(trial.margin and abs(trial.margin.nats) + 2 * trial.margin.error < _TWIN_NATS)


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
    """The evidence for the taps that score best."""
    return tuple(
        Slot(
            _layer(outcome.found.layers[at]),
            evidence.is_settled,
            tuple(
                _rival(_layer(trial.rival.layers[at]), trial)
                for trial in sorted(evidence.trials, key=lambda trial: trial.rival.taps[at])
                if trial.margin
            ),
        )
        for at, evidence in enumerate(outcome.confirmation.slots if outcome.confirmation else ())
    )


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
