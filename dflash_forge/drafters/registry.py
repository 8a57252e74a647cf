"""Which kind of model a tensor table is, and what its shapes say."""

from __future__ import annotations

import re
from dataclasses import replace

from dflash_forge.checkpoint.anatomy import Anatomy, Shapes
from dflash_forge.checkpoint.names import is_fork_layout, trainer_names
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import FieldTable
from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning
from dflash_forge.drafters import dflash, dflash2, domino, dspark, eagle3, mtp
from dflash_forge.drafters.dflash import read_dflash1
from dflash_forge.drafters.unfamiliar import (
    UNFAMILIAR,
    has_drafter_outline,
    is_laid_out_otherwise,
    unfamiliar_layout,
)
from dflash_forge.drafters.variant import Variant

LANGUAGE_MODEL = Variant(
    name="llm",
    title="an ordinary language model",
    signature=r"(^|\.)(embed_tokens|wte|(tok|word)_embeddings|token_embd|embed_in|lm_head)\.",
    order=30,
    is_last_resort=True,
    advice="Give the drafter's weights here; this model may be its target.",
)
# Recognised, so that they can be named and checked, but not run.
_NAMED = (
    # poolside's DFlash, with a norm for each tap and gated attention.
    Variant(
        name="laguna",
        title="a Laguna DFlash drafter",
        signature=r"^aux_hidden_norms\.",
        read_shapes=read_dflash1,
        order=2,
        architecture_part="DFlashLaguna",
        model_type="laguna",
        own_keys=("gating", "num_experts"),
        nests_causal=True,
        flexible_fc=True,
    ),
    # Xiaomi's DFlash 1, with attention sinks.
    Variant(
        name="mimo",
        title="a MiMo DFlash drafter",
        signature=r"self_attn\.attention_sink_bias$",
        read_shapes=read_dflash1,
        unless=r"\.experts\.",
        order=3,
        base="dflash",
        marked_by="attention_sink_bias",
    ),
    # DFlash 1 under Muse Glimmer's tensor names.
    Variant(
        name="muse_glimmer",
        title="a Muse Glimmer assistant",
        signature=r"^encoder\.(fc|output_norm_enc)\.",
        read_shapes=read_dflash1,
        order=4,
        base="dflash",
        architecture_part="MuseGlimmerAssistant",
        model_type="muse_glimmer_assistant",
    ),
    # The relatives of DFlash in the model registries of vLLM and SGLang.
    Variant(
        name="lilicorr",
        title="a LiLiCorr drafter",
        signature=r"^lilicorr\.",
        read_shapes=read_dflash1,
        architecture_part="LiLiCorr",
        projector_type="lilicorr",
        own_keys=("lilicorr_",),
    ),
    Variant(
        name="dspine",
        title="a DSpine drafter",
        signature=r"^(injection\.|transfer_codebook)",
        read_shapes=read_dflash1,
        architecture_part="DSpine",
        own_keys=("message_dim", "transfer_", "transition_top_k"),
    ),
    Variant(
        name="xpress",
        title="an XPress drafter",
        signature=r"^xpress_head\.",
        read_shapes=read_dflash1,
        architecture_part="XPress",
        own_keys=("xpress_", "num_speculative_steps"),
    ),
    Variant(
        name="dfly",
        title="a DFly drafter",
        signature=r"(^|\.)hidden_correction\.",
        order=-3,  # it has an MTP head's tensors too
        read_shapes=read_dflash1,
        architecture_part="DFly",
        own_keys=("dfly_",),
    ),
    # EAGLE-1 and -2 have fc too, but no final norm.
    Variant(
        name="eagle",
        title="an EAGLE drafter",
        signature=r"^fc\.",
        unless=r"^(hidden_)?norm\.|\.q_norm\.",
        order=10,
    ),
    UNFAMILIAR,
    LANGUAGE_MODEL,
    Variant(
        name="unknown",
        title="not a model that dflash-forge knows",
        signature="",
        order=40,
        is_last_resort=True,
    ),
)
_RUNNING = (dflash, dflash2, domino, dspark, eagle3, mtp)
VARIANTS = sorted([*(each.VARIANT for each in _RUNNING), *_NAMED], key=lambda each: each.order)
TABLE = FieldTable(VARIANTS)
FIELDS = TABLE.fields

_TRAINING_ONLY = re.compile(
    r"^(verifier|teacher|target)[_.]|^(optimizer|loss|ema)[_.]|(^|\.)inv_freq$|\._extra_state$"
)


def variant_named(name: str | None) -> Variant:
    return next((variant for variant in VARIANTS if variant.name == name), VARIANTS[-1])


def dissect(checkpoint: Checkpoint) -> Anatomy:
    """Name the variant and read its geometry. Raises if a DFlash drafter's tensors are amiss."""
    anatomy = _read_anatomy(checkpoint)
    findings = (*checkpoint.findings, *anatomy.findings)
    return replace(
        anatomy,
        source=checkpoint.source,
        findings=findings,
        settings=checkpoint.settings,
        is_copy=checkpoint.is_copy,
    )


def _read_anatomy(checkpoint: Checkpoint) -> Anatomy:
    ignored = tuple(sorted(filter(_TRAINING_ONLY.search, checkpoint.tensors)))
    names = checkpoint.tensors.keys() - set(ignored)
    variant = _detect(names)
    if variant.read_shapes is None:
        if variant.is_last_resort and has_drafter_outline(checkpoint):
            return unfamiliar_layout(UNFAMILIAR, checkpoint, names, "fc and hidden_norm")
        return Anatomy(variant.name)
    shapes = Shapes(checkpoint)
    try:
        anatomy = variant.read_shapes(shapes, variant.name)
    except ForgeError:
        if not variant.is_supported:  # a relative may lay its layers out in its own way
            return Anatomy(variant.name)
        if variant.has_other_forms:
            backbone = {name for name in names if not re.search(variant.signature, name)}
            if is_laid_out_otherwise(backbone, shapes.absent):
                return Anatomy(variant.name)
            raise
        if is_laid_out_otherwise(names, shapes.absent):
            return unfamiliar_layout(variant, checkpoint, names, shapes.absent)
        raise
    findings = list(anatomy.findings)
    if ignored:
        message = f"Training-only tensors are ignored: {listed(ignored)}."
        findings.append(info("tensor-training-only", message))
    unknown = sorted(checkpoint.tensors.keys() - shapes.explained - set(ignored))
    if unknown and is_handled(anatomy):
        findings.append(
            warning(
                "tensor-unknown",
                f"{checkpoint.source} holds tensors that {variant.title} does not have: "
                f"{listed(unknown)}.",
                "If it needs them to draft, it is another variant and this reading is incomplete.",
            )
        )
    return replace(
        anatomy,
        ignored=ignored,
        unexplained=tuple(unknown),
        renamed=trainer_names(checkpoint.tensors),
        fork_layout=is_fork_layout(checkpoint.metadata),
        findings=tuple(findings),
    )


def is_handled(anatomy: Anatomy) -> bool:
    """Whether a config can be written for these weights, and they can be run."""
    variant = variant_named(anatomy.variant)
    return variant.is_supported and not (variant.has_other_forms and not anatomy.variant_shapes)


def head_fault(anatomy: Anatomy) -> Finding | None:
    """Why the head could not be read, where the layers under it could."""
    codes = ("tensor-missing", "tensor-contradiction")
    return next((found for found in anatomy.findings if found.code in codes), None)


def require_supported(anatomy: Anatomy, source: str) -> None:
    """Refuse, by name, a model for which no config can be written."""
    variant = variant_named(anatomy.variant)
    if is_handled(anatomy):
        return
    if fault := head_fault(anatomy):
        raise ForgeError("variant-unsupported", fault.message, fault.fix)
    own = "Use the config that its trainer wrote; `dflash-forge validate` can check that one."
    if variant.is_supported:
        message = f"{source} is {variant.title} whose layers or head are of a form not known here."
        raise ForgeError("variant-unsupported", message, own)
    handled = " or ".join(sorted(each.title for each in VARIANTS if each.is_supported))
    layout = [found.message for found in anatomy.findings if found.code == "layout-unfamiliar"]
    raise ForgeError(
        "variant-unsupported",
        " ".join([f"{source} is {variant.title}; this command handles only {handled}.", *layout]),
        own if variant.is_dflash else variant.advice,
    )


def _detect(names: set[str]) -> Variant:
    def found(pattern: str) -> bool:
        return any(map(re.compile(pattern).search, names))

    fitting = (v for v in VARIANTS if found(v.signature) and not (v.unless and found(v.unless)))
    return next(fitting, VARIANTS[-1])
