"""Rules that compare the values no shape can show with those of recorded drafters."""

from __future__ import annotations

import json

from dflash_forge.checks.inputs import CheckInputs, Outcomes
from dflash_forge.config.compare import comparable, same
from dflash_forge.findings import warning

# The taps have rules of their own. For the optional fields, null is a value like any other.
_STATED = ("mask_token_id", "block_size", "rope_theta", "rms_norm_eps", "sliding_window")
_OPTIONAL = ("layer_types", "rope_scaling", "is_causal")


def against_references(inputs: CheckInputs) -> Outcomes:
    ours = comparable(inputs.spec)
    ours["layer_types"] = list(inputs.resolved.get("layer_types") or ())
    theirs = [(reference, comparable(reference.spec)) for reference in inputs.references]
    for name in (*_STATED, *_OPTIONAL):
        known = {r.name: values[name] for r, values in theirs if name in r.values}
        if not known or (ours[name] is None and name in _STATED):
            continue
        if not any(same(ours[name], value) for value in known.values()):
            reference, value = next(iter(known.items()))
            yield warning(
                "differs-from-published",
                f"{name} is {json.dumps(ours[name])[:200]}, but {reference}, which has the same "
                f"shape, has {json.dumps(value)}.",
                "Use that value if these are its weights; `dflash-forge recover` can tell.",
            )


def norm_epsilon(inputs: CheckInputs) -> Outcomes:
    if inputs.omits("rms_norm_eps"):
        yield warning(
            "config-key-missing",
            "rms_norm_eps is missing, so engines silently use 1e-06.",
            "Set it to the value from training, most often the target's.",
        )


def activation(inputs: CheckInputs) -> Outcomes:
    if inputs.spec.hidden_act not in (None, "silu"):
        yield warning(
            "hidden-act-unusual",
            f"hidden_act is {json.dumps(inputs.spec.hidden_act)[:80]}; every recorded drafter "
            "uses silu, whatever its target does.",
            'Set hidden_act to "silu", unless the drafter was trained with another.',
        )


RULES = (norm_epsilon, activation, against_references)
