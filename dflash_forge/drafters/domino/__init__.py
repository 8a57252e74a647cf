"""Domino: DFlash with a GRU, and a network that turns its state into a correction of the logits."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry, Shapes
from dflash_forge.config.fields import NESTED, Field
from dflash_forge.config.kinds import ID
from dflash_forge.config.provenance import Sourced
from dflash_forge.drafters.dflash import layer_conventions
from dflash_forge.drafters.variant import Variant, assumed, shape_field


def _conventions(layers: int) -> dict[str, Sourced]:
    usual = "as in SpecForge's Domino config"
    return {
        **layer_conventions(layers, usual),
        "block_size": assumed(16, usual, 8),
        "sample_from_anchor": assumed(True, f"shift_label, {usual}", False),
        "pure_draft_prefix_len": assumed(1, "the only value that SGLang serves", 0, 2),
    }


def _read_head(shapes: Shapes, anatomy: Anatomy, geometry: Geometry) -> Anatomy:
    if any(name.startswith("corrector.") for name in shapes.tensors):
        return anatomy  # a transformer in the GRU's place, which only SGLang's code describes
    hidden, width = geometry.hidden_size, shapes.shape("prefix_gru.weight_hh_l0", 2)[1]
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


VARIANT = Variant(
    name="domino",
    title="a Domino drafter",
    model="DominoModel",
    signature=r"^(prefix_gru|corrector|embed_proj)\.",
    read_head=_read_head,
    conventions=_conventions,
    fields=(
        shape_field("gru_hidden_dim", "prefix_gru columns", optional=True),  # a corrector has none
        shape_field("emb_dim", "embed_proj.0 rows"),
        Field(
            ID.within("zero or more", lambda count: count >= 0),
            "training",
            "another number of drafts goes without the correction",
            name="pure_draft_prefix_len",
            nested=True,
        ),
    ),
    # SGLang, the one engine that serves it, has no class of SpecForge's name. It goes by
    # projector_type.
    architecture="DFlashDraftModel",
    other_architectures=("DominoDraftModel",),
    architecture_part="Domino",
    projector_type="domino",
    own_keys=("conditional_head", "corrector"),
    defaults={"pure_draft_prefix_len": 0},
    anchor_keys=(f"{NESTED}.shift_label",),
    anchor_adds_draft=False,
    has_other_forms=True,
)
