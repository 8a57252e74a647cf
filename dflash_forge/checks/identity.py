"""Rules on what kind of model the config claims to describe."""

from __future__ import annotations

from dflash_forge.checks.edits import Edit
from dflash_forge.checks.inputs import CheckInputs, Outcomes
from dflash_forge.findings import Finding, error, info, warning
from dflash_forge.variants.registry import TABLE, VARIANTS, variant_named

WRITE_ANEW = "Write a config for these weights with `dflash-forge infer-config`."


def wrong_kind(inputs: CheckInputs) -> Finding | None:
    """The reason why no other rule is worth running, if there is one."""
    claimed = variant_named(inputs.spec.variant)
    found = variant_named(inputs.anatomy.variant) if inputs.anatomy else None
    is_other_drafter = claimed.architecture_part and not claimed.is_dflash
    if is_other_drafter and found and found.is_dflash:
        message = (
            f"{inputs.origin} is the config of {claimed.title}, "
            f"but the weights are those of {found.title}."
        )
        return error(claimed.misplaced_config_code, message, WRITE_ANEW)
    if not inputs.is_dflash:
        kind = claimed.title if is_other_drafter else "some other model"
        return error(
            "config-not-dflash",
            f"{inputs.origin} has no DFlash keys; it looks like the config of {kind}.",
            "Name the drafter's config, or write one with `dflash-forge infer-config`.",
        )
    if found and not found.is_dflash:
        return error(
            "weights-not-dflash",
            f"The config is for DFlash, but the checkpoint is {found.title}.",
            "Pass the drafter's own weights with --weights.",
        )
    return None


def has_foreign_architectures(inputs: CheckInputs) -> bool:
    names = " ".join(inputs.get("architectures") or [])
    parts = filter(None, (variant.architecture_part for variant in VARIANTS if variant.is_dflash))
    return inputs.layout == "z-lab" and not any(part in names for part in parts)


def has_foreign_model_type(inputs: CheckInputs) -> bool:
    usual = ("qwen3", inputs.spec.variant_keys.model_type)
    return inputs.layout == "z-lab" and inputs.get("model_type") not in usual


def architectures(inputs: CheckInputs) -> Outcomes:
    if not has_foreign_architectures(inputs):
        return
    listed = inputs.get("architectures")
    copied = inputs.target and tuple(listed or ()) == inputs.target.architectures != ()
    said = f"is {listed}{', as in the target' if copied else ''}" if listed else "is missing"
    certain = inputs.anatomy and variant_named(inputs.anatomy.variant).architecture
    name = certain or inputs.spec.variant_keys.architecture or TABLE.keys_of(None).architecture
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
    if inputs.anatomy and variant_named(inputs.anatomy.variant).architecture:
        yield Edit("model_type", "qwen3", "the weights are Qwen3 layers")


def variant_against_weights(inputs: CheckInputs) -> Outcomes:
    if inputs.anatomy is None:
        return
    found, claimed = variant_named(inputs.anatomy.variant), inputs.spec.variant_keys
    if found.family != claimed.family:
        is_plain = claimed.family == TABLE.keys_of(None).name
        yield error(
            found.base_config_code if is_plain else "variant-mismatch",
            f"The config is for {variant_named(claimed.name).title}, but the weights are those of "
            f"{found.title}: an engine would refuse tensors, or silently draft without them.",
            WRITE_ANEW if found.is_supported else "Use the config that came with these weights.",
        )
    elif inputs.geometry is None:
        message = f"The layers of {found.title} are laid out in an unknown way."
        yield info("weights-not-checked", f"{message} Their shapes were not checked.")


def own_keys(inputs: CheckInputs) -> Outcomes:
    variant = variant_named(inputs.spec.variant)
    needed = (field for field in variant.fields if not (field.switch or field.optional))
    if missing := [field.name for field in needed if inputs.omits(field.name)]:
        yield warning(
            "dflash2-key-missing",
            f"The config of {variant.title} needs {', '.join(missing)}.",
            "Add them; `dflash-forge inspect` shows those that the shapes fix.",
        )


RULES = (variant_against_weights, architectures, model_type, own_keys)
