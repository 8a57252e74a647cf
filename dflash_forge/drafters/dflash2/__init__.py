"""DFlash 2: two convolutions in each layer, and a candidate selector."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Shapes
from dflash_forge.config.fields import FIXES_SHAPES, Field
from dflash_forge.config.kinds import COUNT
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.config.provenance import Sourced
from dflash_forge.drafters.dflash import read_dflash1
from dflash_forge.drafters.variant import Variant, assumed


def _field(name: str, fixed_by: Any, why: str, seen_in: str = "") -> Field[int]:
    return Field(COUNT, fixed_by, why, name=name, nested=True, gguf=name, seen_in=seen_in)


def _conventions(layers: int) -> dict[str, Sourced]:
    everywhere = "as in every published DFlash 2 drafter"
    return {
        "block_size": assumed(8, "usual for DFlash 2", 16),
        "layer_types": assumed((SLIDING,) * layers, everywhere, (FULL,) * layers),
        "is_causal": assumed(False, everywhere),
        "selector_top_k": assumed(16, everywhere),
    }


def _read_shapes(shapes: Shapes, variant: str) -> Anatomy:
    anatomy = read_dflash1(shapes, variant)
    assert anatomy.geometry
    hidden = anatomy.geometry.hidden_size

    vocabulary, rank = shapes.shape("candidate_selector.predecessor_codebook", 2)
    for codebook in ("predecessor_codebook", "successor_codebook"):
        shapes.expect(f"candidate_selector.{codebook}", anatomy.vocab_size or vocabulary, rank)
    shapes.expect_linear("candidate_selector.hidden_projection", rank, hidden)

    kernel = shapes.shape("layers.0.attention_conv.base_kernel", 3)[1]
    rows = shapes.linear("layers.0.attention_conv.kernel_projection").rows
    groups = shapes.divide(rows, 2 * kernel, "kernel_projection's height", "twice the kernel size")
    group_size = shapes.divide(hidden, groups, "the hidden size", "the convolution's groups")
    for layer in range(anatomy.geometry.num_hidden_layers):
        for conv in ("attention_conv", "mlp_conv"):
            shapes.expect(f"layers.{layer}.{conv}.base_kernel", 2, kernel, hidden)
            shapes.expect_linear(f"layers.{layer}.{conv}.kernel_projection", rows, hidden)

    own = {"conv_kernel_size": kernel, "conv_group_size": group_size, "selector_rank": rank}
    return replace(anatomy, vocab_size=vocabulary, variant_shapes=own)


VARIANT = Variant(
    name="dflash2",
    title="a DFlash 2 drafter",
    model="DFlash2Model",
    signature=r"^candidate_selector\.|^layers\.\d+\.(attention|mlp)_conv\.",
    order=1,  # a Domino drafter may be built on it
    read_shapes=_read_shapes,
    conventions=_conventions,
    fields=(
        _field("conv_kernel_size", "shape", FIXES_SHAPES, "shape of base_kernel"),
        _field("conv_group_size", "shape", FIXES_SHAPES, "kernel_projection rows"),
        _field("selector_rank", "shape", FIXES_SHAPES, "codebook columns"),
        _field("selector_top_k", "training", "the selector has another number of candidates"),
    ),
    architecture="DFlash2DraftModel",
    architecture_part="DFlash2",
    marked_by="selector_rank",
    speculators_class="DFlash2SpeculatorConfig",
    speculators_non_causal=True,
    missing_key_code="dflash2-key-missing",
    base_config_code="dflash2-under-dflash1-config",
)
DFLASH2_KEYS = tuple(field.name for field in VARIANT.fields)
