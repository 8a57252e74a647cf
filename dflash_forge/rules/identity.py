"""Rules on what kind of model the config claims to describe."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.drafters.registry import TABLE, VARIANTS, is_handled, variant_named
from dflash_forge.drafters.unfamiliar import UNFAMILIAR
from dflash_forge.rules.edits import Edit
from dflash_forge.rules.inputs import CheckInputs, Outcomes

_TARGET_CLASS_ENDINGS = ("ForCausalLM", "ForConditionalGeneration")


def _write_anew(inputs: CheckInputs) -> str:
    return f"Write a config for these weights: `{inputs.next_steps.infer_config()}`"


def is_fully_known(inputs: CheckInputs) -> bool:
    """Whether the class is one whose every key and tensor has a rule here, or is a mere slip."""
    variant = variant_named(inputs.spec.variant)
    if inputs.layout != "z-lab":
        return variant.is_supported
    if has_foreign_architectures(inputs):
        return True
    if variant.other_architectures:
        return not variant.is_vendors(inputs.config)
    return variant_named(variant.family).architecture in inputs.get("architectures")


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
        return error(claimed.misplaced_config_code, message, _write_anew(inputs))
    if not inputs.is_dflash:
        kind = claimed.title if is_other_drafter else "some other model"
        return error(
            "config-not-dflash",
            f"{inputs.origin} has no DFlash keys; it looks like the config of {kind}.",
            "Name the drafter's config, or write one: "
            f"`{replace(inputs.next_steps, config=None).infer_config()}`",
        )
    # A vendor's drafter may lie inside its target's checkpoint, under any names.
    if found and not found.is_dflash and (is_fully_known(inputs) or found.architecture_part):
        return error(
            "weights-not-dflash",
            f"The config is for DFlash, but the checkpoint has no fc and hidden_norm of a DFlash "
            f"drafter. By its tensor names it is {found.title}.",
            "Name the drafter's own weights.",
        )
    return None


def has_foreign_architectures(inputs: CheckInputs) -> bool:
    names = " ".join(inputs.get("architectures") or [])
    parts = filter(None, (variant.architecture_part for variant in VARIANTS if variant.is_dflash))
    return inputs.layout == "z-lab" and not any(part in names for part in parts)


def has_foreign_model_type(inputs: CheckInputs) -> bool:
    """A vendor's own class may come with its own config class."""
    stated, usual = inputs.get("model_type"), ("qwen3", inputs.spec.variant_keys.model_type)
    is_foreign = stated is None or (stated not in usual and is_fully_known(inputs))
    return inputs.layout == "z-lab" and is_foreign


def architectures(inputs: CheckInputs) -> Outcomes:
    if not has_foreign_architectures(inputs):
        return
    listed = inputs.get("architectures")
    has_own_tensors = inputs.anatomy is None or inputs.anatomy.unexplained or not inputs.geometry
    if listed and has_own_tensors and not listed[0].endswith(_TARGET_CLASS_ENDINGS):
        yield warning(
            "architectures-foreign",
            f"architectures is {listed}, a class that no engine known here has. The DFlash keys "
            "were checked; whatever that class adds is unchecked.",
            "Serve it with the code that came with it. A DFlash class name would be right only "
            "if it has no tensors beyond DFlash's.",
        )
        return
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
    if inputs.geometry and inputs.anatomy and variant_named(inputs.anatomy.variant).architecture:
        yield Edit("model_type", "qwen3", "the weights are Qwen3 layers")


def variant_against_weights(inputs: CheckInputs) -> Outcomes:
    if inputs.anatomy is None:
        return
    found, claimed = variant_named(inputs.anatomy.variant), inputs.spec.variant_keys
    is_plain = claimed.family == TABLE.keys_of(None).name
    if found is UNFAMILIAR:  # the anatomy's own finding says what was recognised
        return
    if not found.is_dflash:
        message = f"No drafter was recognised among the tensors of {inputs.anatomy.source}."
        fix = "If the drafter has a checkpoint of its own, name that."
        yield warning("weights-not-checked", f"{message} Their shapes are unchecked.", fix)
    elif found.family != claimed.family:
        # Tensors that have no known name may well be those of the claimed variant.
        if (
            found.is_supported
            and not is_plain
            and (inputs.anatomy.unexplained or inputs.spec.is_headless)
        ):
            return
        yield error(
            found.base_config_code if is_plain else "variant-mismatch",
            f"The config is for {variant_named(claimed.name).title}, but the weights are those of "
            f"{found.title}: an engine would refuse tensors, or silently draft without them.",
            _write_anew(inputs)
            if is_handled(inputs.anatomy)
            else "Use the config that came with these weights.",
        )
    elif inputs.geometry is None:
        message = f"The layers of {found.title} are laid out in an unknown way."
        yield info("weights-not-checked", f"{message} Their shapes were not checked.")


def headless(inputs: CheckInputs) -> Outcomes:
    if inputs.spec.is_headless and inputs.resolved.sample_from_anchor:
        yield warning(
            "drafts-from-anchor",
            f"{inputs.spec.variant_keys.head_size_key} is 0, so this is a DFlash drafter with no "
            "Markov head, which drafts from the anchor's slot too. Under a DFlash class name, an "
            "engine that does not read sample_from_anchor, such as SGLang, shifts every draft "
            "by one, and almost none is accepted.",
            f"Serve it with vLLM: `{inputs.next_steps.export('vllm')}`",
        )


def own_keys(inputs: CheckInputs) -> Outcomes:
    variant = variant_named(inputs.spec.variant)
    needed = (field for field in variant.fields if not (field.switch or field.optional))
    held = (field for field in needed if field.gguf or inputs.layout != "gguf")
    missing = [field.name for field in held if inputs.omits(field.name)]
    if missing and not variant.is_vendors(inputs.config):
        yield warning(
            variant.missing_key_code,
            f"The config of {variant.title} needs {', '.join(missing)}.",
            "Add them; `dflash-forge inspect` shows those that the shapes fix.",
        )


RULES = (variant_against_weights, headless, architectures, model_type, own_keys)
