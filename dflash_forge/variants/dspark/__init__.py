"""DSpark: DFlash with a head that chooses drafts left to right."""

from dflash_forge.variants.dflash.shapes import read_dflash1
from dflash_forge.variants.variant import Variant

VARIANT = Variant(
    name="dspark",
    title="a DSpark drafter",
    signature=r"(^|\.)markov_head\.",
    read_shapes=read_dflash1,
    architecture_part="DSpark",
    projector_type="dspark",
    marked_by="sample_from_anchor",
    head_size_key="markov_rank",
    own_keys=("markov_", "confidence_head_", "enable_confidence_head", "dspark_"),
    defaults={"sample_from_anchor": True},
)
