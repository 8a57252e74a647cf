"""DFlash 1 under Muse Glimmer's tensor names."""

from dflash_forge.drafters.dflash.shapes import read_dflash1
from dflash_forge.drafters.variant import Variant

VARIANT = Variant(
    name="muse_glimmer",
    title="a Muse Glimmer assistant",
    signature=r"^encoder\.(fc|output_norm_enc)\.",
    read_shapes=read_dflash1,
    order=4,
    base="dflash",
    architecture_part="MuseGlimmerAssistant",
    model_type="muse_glimmer_assistant",
)
