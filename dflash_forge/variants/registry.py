"""Which kind of model a tensor table is, and what its shapes say."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.shapes import Shapes
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.findings import Finding, ForgeError, info, listed, warning
from dflash_forge.variants.dflash.shapes import read_dflash1
from dflash_forge.variants.dflash2.shapes import read_dflash2


@dataclass(frozen=True)
class Variant:
    name: str
    title: str
    signature: str  # a pattern that some tensor name matches
    read: Callable[[Shapes, str], Anatomy] | None = None
    unless: str | None = None  # a pattern that no tensor name may match
    supported: bool = False  # every tensor is understood, so a config can be written


# The first that fits wins.
VARIANTS = (
    Variant(
        "mtp",
        "a multi-token prediction (MTP) head",
        r"^mtp\.|pre_fc_norm_(hidden|embedding)|(^|\.)eh_proj\.",
        # A whole model may carry an MTP head along; its own layers give it away.
        unless=r"^(language_model\.)?(model\.)?layers\.1\.(?!eh_proj|enorm|hnorm)",
    ),
    Variant(
        "eagle3",
        "an EAGLE-3 drafter",
        r"^midlayer\.|^layers\.0\.hidden_norm\.",
        unless=r"^hidden_norm\.",
    ),
    Variant("dspark", "a DSpark drafter", r"^markov_head\.", read_dflash1),
    Variant("domino", "a Domino drafter", r"^(prefix_gru|corrector|embed_proj)\.", read_dflash1),
    Variant(
        "dflash2",
        "a DFlash 2 drafter",
        r"^candidate_selector\.|^layers\.\d+\.(attention|mlp)_conv\.",
        read_dflash2,
        supported=True,
    ),
    Variant("laguna", "a Laguna DFlash drafter", r"^aux_hidden_norms\.", read_dflash1),
    Variant(
        "mimo",
        "a MiMo DFlash drafter",
        r"self_attn\.attention_sink_bias$",
        read_dflash1,
        unless=r"\.experts\.",
    ),
    Variant(
        "muse_glimmer",
        "a Muse Glimmer assistant",
        r"^encoder\.(fc|output_norm_enc)\.",
        read_dflash1,
    ),
    Variant("dflash", "a DFlash 1 drafter", r"^hidden_norm\.", read_dflash1, supported=True),
    # EAGLE-1 and -2 have fc too, but no final norm.
    Variant("eagle", "an EAGLE drafter", r"^fc\.", unless=r"^norm\.|\.q_norm\."),
    Variant("dflash", "a DFlash 1 drafter", r"^fc\.", read_dflash1, supported=True),
    Variant(
        "llm",
        "an ordinary language model",
        r"(^|\.)(embed_tokens|wte|tok_embeddings|word_embeddings|token_embd|embed_in|lm_head)\.",
    ),
    Variant("unknown", "not a model that dflash-forge knows", r""),
)

_TRAINING_ONLY = re.compile(
    r"^(verifier|teacher|target)[_.]|^(optimizer|loss|ema)[_.]|(^|\.)inv_freq$|\._extra_state$"
)


def variant_named(name: str) -> Variant:
    return next((variant for variant in VARIANTS if variant.name == name), VARIANTS[-1])


def dissect(checkpoint: Checkpoint) -> Anatomy:
    """Name the variant and read its geometry. Raises if a DFlash drafter's tensors are amiss."""
    ignored = tuple(sorted(filter(_TRAINING_ONLY.search, checkpoint.tensors)))
    variant = _detect(checkpoint.tensors.keys() - set(ignored))
    if variant.read is None:
        return Anatomy(variant.name)
    shapes = Shapes(checkpoint)
    try:
        anatomy = variant.read(shapes, variant.name)
    except ForgeError:
        if variant.supported:
            raise
        return Anatomy(variant.name)  # a relative may lay its layers out in its own way
    findings: list[Finding] = []
    if ignored:
        message = f"Training-only tensors are ignored: {listed(ignored)}."
        findings.append(info("tensor-training-only", message))
    unknown = sorted(checkpoint.tensors.keys() - shapes.explained - set(ignored))
    if unknown and variant.supported:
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
    """Refuse anything but DFlash 1 and 2, by name."""
    variant = variant_named(anatomy.variant)
    if variant.supported:
        return
    if variant.name == "llm":
        fix = "Give the drafter's weights here, and this model as --target."
    elif variant.read:
        fix = "Use the config that its trainer wrote; `dflash-forge validate` can check that one."
    else:
        fix = "Use the tools of the project that trained it."
    raise ForgeError(
        "variant-unsupported",
        f"{source} is {variant.title}; this command handles DFlash 1 and DFlash 2 only.",
        fix,
    )


def _detect(names: set[str]) -> Variant:
    def found(pattern: str) -> bool:
        return any(map(re.compile(pattern).search, names))

    fitting = (v for v in VARIANTS if found(v.signature) and not (v.unless and found(v.unless)))
    return next(fitting, VARIANTS[-1])
