"""poolside's DFlash, with a norm for each tap and gated attention."""

from dflash_forge.drafters.dflash.shapes import read_dflash1
from dflash_forge.drafters.variant import Variant

VARIANT = Variant(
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
)
