"""Domino: DFlash with a recurrent correction of its logits."""

from dflash_forge.variants.dflash.shapes import read_dflash1
from dflash_forge.variants.variant import Variant

VARIANT = Variant(
    name="domino",
    title="a Domino drafter",
    signature=r"^(prefix_gru|corrector|embed_proj)\.",
    read_shapes=read_dflash1,
    architecture_part="Domino",
    projector_type="domino",
    own_keys=(
        *("emb_dim", "gru_hidden_dim", "pure_draft_prefix_len", "shift_label"),
        *("conditional_head", "corrector"),
    ),
)
