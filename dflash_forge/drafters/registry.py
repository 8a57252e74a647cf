"""Which kind of model a tensor table is, and what its shapes say."""

from __future__ import annotations

import re
from dataclasses import replace
from importlib import import_module

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.gguf_names import is_fork_layout
from dflash_forge.checkpoint.names import trainer_names
from dflash_forge.checkpoint.shapes import Shapes
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import FieldTable
from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning
from dflash_forge.drafters.others import OTHER_MODELS
from dflash_forge.drafters.unfamiliar import (
    UNFAMILIAR,
    has_drafter_outline,
    is_laid_out_otherwise,
    unfamiliar_layout,
)
from dflash_forge.drafters.variant import Variant

_FOLDERS = [
    "dflash",
    "dflash2",
    "domino",
    "dspark",
    "eagle3",
    "laguna",
    "mimo",
    "mtp",
    "muse_glimmer",
]
VARIANTS: list[Variant] = [import_module(f"{__package__}.{name}").VARIANT for name in _FOLDERS]
VARIANTS = sorted([*VARIANTS, *OTHER_MODELS], key=lambda variant: variant.order)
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
