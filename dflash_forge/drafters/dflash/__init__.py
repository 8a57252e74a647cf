"""DFlash 1."""

from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.config.provenance import Sourced
from dflash_forge.drafters.dflash.shapes import read_dflash1
from dflash_forge.drafters.variant import Variant, assumed


def layer_conventions(layers: int, reason: str) -> dict[str, Sourced]:
    mostly_sliding = (SLIDING,) * (layers - 1) + (FULL,)
    return {
        "layer_types": assumed((FULL,) * layers, reason, mostly_sliding),
        "is_causal": assumed(None, "unset: only sliding layers are causal", False),
    }


def _conventions(layers: int) -> dict[str, Sourced]:
    usual = "usual for DFlash 1"
    return {"block_size": assumed(16, usual, 8, 10), **layer_conventions(layers, usual)}


VARIANT = Variant(
    name="dflash",
    title="a DFlash 1 drafter",
    signature=r"^(hidden_norm|fc)\.",
    order=20,  # every relative has these tensors too
    read_shapes=read_dflash1,
    conventions=_conventions,
    architecture="DFlashDraftModel",
    architecture_part="DFlash",
    speculators_class="DFlashSpeculatorConfig",
)
