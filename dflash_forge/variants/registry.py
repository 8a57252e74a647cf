"""Which kind of model a tensor table is, and what its shapes say."""

from __future__ import annotations

import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.shapes import Shapes
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import FieldTable
from dflash_forge.findings import Finding, ForgeError, info, listed, warning
from dflash_forge.variants.variant import Variant

_OTHER_MODELS = (
    # EAGLE-1 and -2 have fc too, but no final norm.
    Variant(
        name="eagle",
        title="an EAGLE drafter",
        signature=r"^fc\.",
        unless=r"^(hidden_)?norm\.|\.q_norm\.",
        order=10,
    ),
    Variant(
        name="llm",
        title="an ordinary language model",
        signature=r"(^|\.)(embed_tokens|wte|(tok|word)_embeddings|token_embd|embed_in|lm_head)\.",
        order=30,
        advice="Give the drafter's weights here, and this model as --target.",
    ),
    Variant(name="unknown", title="not a model that dflash-forge knows", signature="", order=40),
)
_FOLDERS = sorted(path.parent.name for path in Path(__file__).parent.glob("*/__init__.py"))
VARIANTS: list[Variant] = [import_module(f"{__package__}.{name}").VARIANT for name in _FOLDERS]
VARIANTS = sorted([*VARIANTS, *_OTHER_MODELS], key=lambda variant: variant.order)
TABLE = FieldTable(VARIANTS)
FIELDS = TABLE.fields

_TRAINING_ONLY = re.compile(
    r"^(verifier|teacher|target)[_.]|^(optimizer|loss|ema)[_.]|(^|\.)inv_freq$|\._extra_state$"
)


def variant_named(name: str | None) -> Variant:
    return next((variant for variant in VARIANTS if variant.name == name), VARIANTS[-1])


def dissect(checkpoint: Checkpoint) -> Anatomy:
    """Name the variant and read its geometry. Raises if a DFlash drafter's tensors are amiss."""
    ignored = tuple(sorted(filter(_TRAINING_ONLY.search, checkpoint.tensors)))
    variant = _detect(checkpoint.tensors.keys() - set(ignored))
    if variant.read_shapes is None:
        return Anatomy(variant.name)
    shapes = Shapes(checkpoint)
    try:
        anatomy = variant.read_shapes(shapes, variant.name)
    except ForgeError:
        if variant.is_supported:
            raise
        return Anatomy(variant.name)  # a relative may lay its layers out in its own way
    findings: list[Finding] = []
    if ignored:
        message = f"Training-only tensors are ignored: {listed(ignored)}."
        findings.append(info("tensor-training-only", message))
    unknown = sorted(checkpoint.tensors.keys() - shapes.explained - set(ignored))
    if unknown and variant.is_supported:
        findings.append(
            warning(
                "tensor-unknown",
                f"{checkpoint.source} holds tensors that {variant.title} does not have: "
                f"{listed(unknown)}.",
                "If it needs them to draft, it is another variant and this reading is incomplete.",
            )
        )
    return replace(anatomy, ignored=ignored, findings=tuple(findings))


def require_supported(anatomy: Anatomy, source: str) -> None:
    """Refuse, by name, a model for which no config can be written."""
    variant = variant_named(anatomy.variant)
    if variant.is_supported:
        return
    own = "Use the config that its trainer wrote; `dflash-forge validate` can check that one."
    handled = " or ".join(sorted(each.title for each in VARIANTS if each.is_supported))
    raise ForgeError(
        "variant-unsupported",
        f"{source} is {variant.title}; this command handles only {handled}.",
        own if variant.is_dflash else variant.advice,
    )


def _detect(names: set[str]) -> Variant:
    def found(pattern: str) -> bool:
        return any(map(re.compile(pattern).search, names))

    fitting = (v for v in VARIANTS if found(v.signature) and not (v.unless and found(v.unless)))
    return next(fitting, VARIANTS[-1])
