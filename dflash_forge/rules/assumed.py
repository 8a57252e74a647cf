"""Rules on what the config's own note records."""

from __future__ import annotations

import json
from dataclasses import replace

from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.core.findings import Finding, info, warning
from dflash_forge.drafters.registry import FIELDS
from dflash_forge.rules.edits import Edit
from dflash_forge.rules.inputs import CheckInputs, Outcomes
from dflash_forge.targets.names import goes_by


def assumed_values(inputs: CheckInputs) -> list[Finding]:
    """Not one of the rules, since each command gives it another weight."""
    note, steps = inputs.note, inputs.next_steps
    sentences = []
    if note.assumed:
        sentences.append(f"The config records these values as assumed: {', '.join(note.assumed)}.")
    if note.weights == "published" and not inputs.is_recovered:
        sentences.append(
            "The taps and the mask are those of a published drafter, matched by shape alone."
        )
    if inputs.is_recovered:
        fix = f"recover has measured what it could. Check the result: `{steps.smoke()}`"
    elif "target_layer_ids" in note.assumed or note.weights == "published":
        fix = f"Read the taps: `{steps.recover_taps()}`; or measure all: `{steps.recover()}`"
    else:
        fix = f"Measure them: `{steps.recover()}`"
    return [info("values-assumed", " ".join(sentences), fix)] if sentences else []


def changed_since_measured(inputs: CheckInputs) -> Outcomes:
    for name, value in (inputs.note.measured or {}).items():
        if name in FIELDS and not inputs.is_measured(name):
            yield warning(
                "differs-from-measured",
                f"{name} is {json.dumps(inputs.spec.get(name))[:200]}, but recover measured "
                f"{json.dumps(value)[:200]}.",
                "Put the measured value back, unless these are other weights.",
            )


def other_target(inputs: CheckInputs) -> Outcomes:
    recorded, target = inputs.recorded_target, inputs.target
    if recorded and target and not goes_by(target, recorded):
        yield warning(
            "target-not-recorded",
            f"The config records the target {recorded}, but {target.name} was given. A drafter "
            "passes every check on any model of its target's shape, yet fits only the one that "
            "it was trained for.",
            "A copy of the recorded target is fine. For any other model, measure the pair: "
            f"`{inputs.next_steps.smoke()}`",
        )


def home_training(inputs: CheckInputs) -> Outcomes:
    if not inputs.use_references and not inputs.note.home_trained:
        note = replace(inputs.note, weights="home-trained")
        yield Edit(NOTE_KEY, note.to_json(), "--no-references: the weights are home-trained")


RULES = (home_training, changed_since_measured, other_target)
