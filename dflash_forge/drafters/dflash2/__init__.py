"""DFlash 2: two convolutions in each layer, and a candidate selector."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry, Shapes
from dflash_forge.config.fields import Field
from dflash_forge.config.kinds import COUNT
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.config.provenance import Sourced
from dflash_forge.drafters.variant import Variant, assumed, shape_field

_TOP_K = "the selector has another number of candidates"


def _conventions(layers: int) -> dict[str, Sourced]:
    everywhere = "as in every published DFlash 2 drafter"
    return {
        "block_size": assumed(8, "usual for DFlash 2", 16),
        "layer_types": assumed((SLIDING,) * layers, everywhere, (FULL,) * layers),
        "is_causal": assumed(False, everywhere),
        "selector_top_k": assumed(16, everywhere),
    }


def _read_head(shapes: Shapes, anatomy: Anatomy, geometry: Geometry) -> Anatomy:
    hidden = geometry.hidden_size
    vocabulary, rank = shapes.shape("candidate_selector.predecessor_codebook", 2)
    for codebook in ("predecessor_codebook", "successor_codebook"):
        shapes.expect(f"candidate_selector.{codebook}", anatomy.vocab_size or vocabulary, rank)
    shapes.expect_linear("candidate_selector.hidden_projection", rank, hidden)

    kernel = shapes.shape("layers.0.attention_conv.base_kernel", 3)[1]
    rows = shapes.linear("layers.0.attention_conv.kernel_projection").rows
    groups = shapes.divide(rows, 2 * kernel, "kernel_projection's height", "twice the kernel size")
    group_size = shapes.divide(hidden, groups, "the hidden size", "the convolution's groups")
    for layer in range(geometry.num_hidden_layers):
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
    read_head=_read_head,
    conventions=_conventions,
    fields=(
        shape_field("conv_kernel_size", "shape of base_kernel", gguf="conv_kernel_size"),
        shape_field("conv_group_size", "kernel_projection rows", gguf="conv_group_size"),
        shape_field("selector_rank", "codebook columns", gguf="selector_rank"),
        Field(COUNT, "training", _TOP_K, name="selector_top_k", nested=True, gguf="selector_top_k"),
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
