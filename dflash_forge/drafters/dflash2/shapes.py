"""The shapes that DFlash 2 adds: two convolutions in each layer, and a candidate selector."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.shapes import Shapes
from dflash_forge.drafters.dflash.shapes import read_dflash1


def read_dflash2(shapes: Shapes, variant: str) -> Anatomy:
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
