"""Xiaomi's DFlash 1, with attention sinks."""

from dflash_forge.drafters.dflash.shapes import read_dflash1
from dflash_forge.drafters.variant import Variant

VARIANT = Variant(
    name="mimo",
    title="a MiMo DFlash drafter",
    signature=r"self_attn\.attention_sink_bias$",
    read_shapes=read_dflash1,
    unless=r"\.experts\.",
    order=3,
    base="dflash",
    marked_by="attention_sink_bias",
)
