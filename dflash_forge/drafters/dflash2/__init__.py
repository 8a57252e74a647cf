"""DFlash 2."""

from typing import Any

from dflash_forge.config.field import Field
from dflash_forge.config.fields import FIXES_SHAPES
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.config.provenance import Sourced
from dflash_forge.config.values import COUNT
from dflash_forge.drafters.dflash2.shapes import read_dflash2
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


VARIANT = Variant(
    name="dflash2",
    title="a DFlash 2 drafter",
    signature=r"^candidate_selector\.|^layers\.\d+\.(attention|mlp)_conv\.",
    order=1,  # a Domino drafter may be built on it
    read_shapes=read_dflash2,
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
