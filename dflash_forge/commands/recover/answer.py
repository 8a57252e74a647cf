"""Config or training? The one sentence that a full recover ends with."""

from __future__ import annotations

from dflash_forge.commands.recover.start import StartingPoint
from dflash_forge.commands.recover.tap_findings import why_no_peak
from dflash_forge.measure.verdict import MISCONFIGURED
from dflash_forge.search.outcome import Outcome
from dflash_forge.targets.facts import TargetFacts


def config_or_training(outcome: Outcome, initial: StartingPoint, target: TargetFacts) -> str:
    if not outcome.is_complete:
        return "Cannot tell yet whether it is the config or the training: the search was stopped."
    if not outcome.is_alive:
        return f"It is not the config: {why_dead(outcome, target)}."
    if not outcome.is_own_text:
        return "Cannot tell whether it is the config or the training: the text is not the target's."
    config = initial.origin if initial.start.is_given else "the inferred config"
    before, after = outcome.start_acceptance.length, outcome.acceptance.length
    wrong = ", ".join(name for cost in outcome.costs if cost.is_clear for name in cost.fields)
    if outcome.gain.is_clear and outcome.gain.value > 0:
        mended = f"{wrong} in {config}" if wrong else config
        gain = f"correcting {mended} raises the acceptance length from {before:.2f} to {after:.2f}"
        if after <= MISCONFIGURED[1]:
            return f"It is both: {gain}, and the rest of the gap lies in the training."
        return f"It is the config: {gain}."
    if wrong:
        return (
            f"If {after:.2f} is too low, it is mostly the training: correcting {wrong} in {config} "
            "gains no clear acceptance."
        )
    return f"If {after:.2f} is too low, it is the training: nothing clearly beats {config}."


def why_dead(outcome: Outcome, target: TargetFacts) -> str:
    if not any(peak.stands_out for peak in outcome.peaks):
        return why_no_peak(outcome.peaks, target)
    if all(peak.is_clear for peak in outcome.peaks):
        return (
            f"fc was trained on {target.name}, but the drafter has learnt too little to be of use"
        )
    return f"the weights are hardly trained, or were trained for a relative of {target.name}"
