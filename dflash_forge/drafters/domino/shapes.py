"""The shapes that Domino adds: a GRU, and the network that turns its state into logits."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.shapes import Shapes
from dflash_forge.drafters.dflash.shapes import read_with_head


def read_domino(shapes: Shapes, variant: str) -> Anatomy:
    return read_with_head(shapes, variant, _with_gru)


def _with_gru(shapes: Shapes, anatomy: Anatomy, hidden: int) -> Anatomy:
    if any(name.startswith("corrector.") for name in shapes.tensors):
        return anatomy  # a transformer in the GRU's place, which only SGLang's code describes
    width = shapes.shape("prefix_gru.weight_hh_l0", 2)[1]
    shapes.expect("prefix_gru.weight_hh_l0", 3 * width, width)
    shapes.expect("prefix_gru.weight_ih_l0", 3 * width, hidden)
    rank = shapes.linear("embed_proj.0").rows
    shapes.expect_linear("embed_proj.0", rank, hidden + width)
    rows = anatomy.draft_vocab_size or anatomy.vocab_size or shapes.linear("embed_proj.2").rows
    shapes.expect_linear("embed_proj.2", rows, rank)
    return replace(
        anatomy,
        vocab_size=anatomy.vocab_size if anatomy.draft_vocab_size else rows,
        variant_shapes={"gru_hidden_dim": width, "emb_dim": rank},
    )
