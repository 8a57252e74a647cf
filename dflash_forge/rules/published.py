"""Rules that compare the values no shape can show with those of recorded drafters."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from dflash_forge.config.compare import comparable, same
from dflash_forge.core.advice import forge_command, shell_path
from dflash_forge.core.findings import Finding, warning
from dflash_forge.rules.inputs import CheckInputs, Outcomes

# The taps have rules of their own. For the optional fields, null is a value like any other.
_STATED = ("mask_token_id", "block_size", "rope_theta", "rms_norm_eps", "sliding_window")
_OPTIONAL = ("layer_types", "rope_scaling", "is_causal")


def against_references(inputs: CheckInputs) -> Outcomes:
    ours = comparable(inputs.spec)
    ours["layer_types"] = list(inputs.resolved.get("layer_types") or ())
    for name in (*_STATED, *_OPTIONAL):
        known = published_values(inputs, name)
        if not known or (ours[name] is None and name in _STATED) or inputs.is_measured(name):
            continue
        if not any(same(ours[name], value) for value in known.values()):
            yield differs_from_published(inputs, name, ours[name], known)


def published_values(inputs: CheckInputs, name: str) -> dict[str, Any]:
    """Each value that the lookalikes have, under the names of all that have it."""
    holders: dict[str, list[str]] = defaultdict(list)
    for reference in inputs.references:
        if name in reference.values:
            holders[json.dumps(comparable(reference.spec)[name])].append(reference.name)
    return {" and ".join(names): json.loads(value) for value, names in holders.items()}


def differs_from_published(
    inputs: CheckInputs, name: str, ours: Any, known: Mapping[str, Any]
) -> Finding:
    theirs = "; ".join(f"{json.dumps(value)} in {names}" for names, value in known.items())
    fix = f"That is a fault only if these are their weights. {inputs.how_to_tell(name)}"
    if inputs.path:
        record = forge_command("validate", shell_path(inputs.path), "--no-references", "--fix")
        fix += f"; or record that you trained them: `{record}`"
    return warning(
        "differs-from-published",
        f"{name} is {json.dumps(ours)[:200]}. Published drafters of this shape have {theirs}.",
        fix,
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
