"""Rules on what kind of model the config claims to describe."""

from __future__ import annotations

from dflash_forge.checks.edits import Edit
from dflash_forge.checks.inputs import DFLASH_FAMILY, CheckInputs, Outcomes
from dflash_forge.checks.meaning import family
from dflash_forge.config.keys import ARCHITECTURE_PARTS, ARCHITECTURES
from dflash_forge.config.model import DFLASH2_KEYS
from dflash_forge.findings import Finding, error, info, warning
from dflash_forge.variants.registry import variant_named

WRITE_ANEW = "Write a config for these weights with `dflash-forge infer-config`."

# The model types that published drafters have.
_MODEL_TYPES = {"laguna": "laguna", "muse_glimmer": "muse_glimmer_assistant"}


def wrong_kind(inputs: CheckInputs) -> Finding | None:
    """The reason why no other rule is worth running, if there is one."""
    variant, anatomy = inputs.spec.variant, inputs.anatomy
    if variant == "eagle3" and anatomy and anatomy.variant in DFLASH_FAMILY:
        title = variant_named(anatomy.variant).title
        message = f"{inputs.origin} is an EAGLE-3 config, but the weights are those of {title}."
        return error("config-is-eagle3", message, WRITE_ANEW)
    if not inputs.is_dflash:
        kind = "an EAGLE-3 config" if variant == "eagle3" else "the config of some other model"
        return error(
            "config-not-dflash",
            f"{inputs.origin} has no DFlash keys; it looks like {kind}.",
            "Name the drafter's config, or write one with `dflash-forge infer-config`.",
        )
    if anatomy and anatomy.variant not in DFLASH_FAMILY:
        title = variant_named(anatomy.variant).title
        return error(
            "weights-not-dflash",
            f"The config is for DFlash, but the checkpoint is {title}.",
            "Pass the drafter's own weights with --weights.",
        )
    return None


def has_foreign_architectures(inputs: CheckInputs) -> bool:
    names = " ".join(inputs.get("architectures") or [])
    parts = (part for part, variant in ARCHITECTURE_PARTS.items() if variant in DFLASH_FAMILY)
    return inputs.layout == "z-lab" and not any(part in names for part in parts)


def has_foreign_model_type(inputs: CheckInputs) -> bool:
    usual = ("qwen3", _MODEL_TYPES.get(inputs.spec.variant or "", "qwen3"))
    return inputs.layout == "z-lab" and inputs.get("model_type") not in usual


def architectures(inputs: CheckInputs) -> Outcomes:
    if not has_foreign_architectures(inputs):
        return
    listed = inputs.get("architectures")
    copied = inputs.target and tuple(listed or ()) == inputs.target.architectures != ()
    said = f"is {listed}{', as in the target' if copied else ''}" if listed else "is missing"
    certain = inputs.anatomy and ARCHITECTURES.get(inputs.anatomy.variant)
    name = certain or ARCHITECTURES.get(inputs.spec.variant or "", ARCHITECTURES["dflash"])
    yield warning(
        "architectures-foreign",
        f"architectures {said}; engines pick the drafter's class by this name.",
        f'Set architectures to ["{name}"].',
    )
    if certain:
        yield Edit("architectures", [certain], "the variant of the weights")


def model_type(inputs: CheckInputs) -> Outcomes:
    if not has_foreign_model_type(inputs):
        return
    stated = inputs.get("model_type")
    yield warning(
        "model-type-foreign",
        f"model_type is {stated or 'missing'}. A DFlash drafter is built from Qwen3 layers "
        "whatever its target is, and another config class brings other defaults.",
        'Set model_type to "qwen3".',
    )
    if inputs.anatomy and inputs.anatomy.variant in ARCHITECTURES:
        yield Edit("model_type", "qwen3", "the weights are Qwen3 layers")


def variant_against_weights(inputs: CheckInputs) -> Outcomes:
    if inputs.anatomy is None:
        return
    found, claimed = inputs.anatomy.variant, inputs.spec.variant or "dflash"
    if (found, family(claimed)) == ("dflash2", "dflash"):
        yield error(
            "dflash2-under-dflash1-config",
            "The weights are DFlash 2, but the config is DFlash 1: an engine would refuse the "
            "convolutions and the selector, or silently draft without them.",
            WRITE_ANEW,
        )
    elif family(found) != family(claimed):
        yield error(
            "variant-mismatch",
            f"The config is for {variant_named(claimed).title}, but the weights are those of "
            f"{variant_named(found).title}.",
            "Use the config that came with these weights.",
        )
    elif inputs.geometry is None:
        message = f"The layers of {variant_named(found).title} are laid out in an unknown way."
        yield info("weights-not-checked", f"{message} Their shapes were not checked.")


def dflash2_keys(inputs: CheckInputs) -> Outcomes:
    missing = [name for name in DFLASH2_KEYS if inputs.omits(name)]
    if inputs.spec.variant == "dflash2" and missing:
        yield warning(
            "dflash2-key-missing",
            f"A DFlash 2 config needs {', '.join(missing)}.",
            "Add them; `dflash-forge inspect` shows all but selector_top_k.",
        )


RULES = (variant_against_weights, architectures, model_type, dflash2_keys)
