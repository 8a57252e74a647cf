"""What trainers usually choose for the fields that neither shapes nor the target fix."""

from __future__ import annotations

from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.config.provenance import Sourced
from dflash_forge.infer.taps import conventional_taps
from dflash_forge.targets.facts import TargetFacts

USUAL_WINDOW = Sourced(2048, "assumed", "the most common published window", (4096, 1024, 512))


def assumed(value: Any, reason: str, *alternatives: Any) -> Sourced:
    others = tuple(other for other in alternatives if other != value)
    return Sourced(value, "assumed", reason, others)


def conventions(anatomy: Anatomy, geometry: Geometry, target: TargetFacts) -> dict[str, Sourced]:
    """Every such field but the mask token."""
    layers = geometry.num_hidden_layers
    found = {
        "target_layer_ids": conventional_taps(target.num_hidden_layers, geometry.num_taps),
        **(_dflash2(layers) if anatomy.variant == "dflash2" else _dflash1(layers)),
        "rope_theta": _from_target(target.rope_theta, 1_000_000, 10_000),
        "rope_scaling": _rope_scaling(target),
        "rms_norm_eps": _from_target(target.rms_norm_eps, 1e-6),
        "max_position_embeddings": _from_target(target.max_position_embeddings, 40960),
        "hidden_act": assumed("silu", "as in every published drafter"),
    }
    for name in ("final_logit_softcapping", "output_multiplier"):
        if getattr(target, name):
            found[name] = assumed(getattr(target, name), "usually the target's", None)
    if anatomy.quantization_config:
        reason = "implied by the FP8 scales; not tried in an engine"
        found["quantization_config"] = assumed(anatomy.quantization_config, reason)
    return found


def _dflash1(layers: int) -> dict[str, Sourced]:
    mostly_sliding = (SLIDING,) * (layers - 1) + (FULL,)
    return {
        "block_size": assumed(16, "usual for DFlash 1", 8, 10),
        "layer_types": assumed((FULL,) * layers, "usual for DFlash 1", mostly_sliding),
        "is_causal": assumed(None, "unset: only sliding layers are causal", False),
    }


def _dflash2(layers: int) -> dict[str, Sourced]:
    everywhere = "as in every published DFlash 2 drafter"
    return {
        "block_size": assumed(8, "usual for DFlash 2", 16),
        "layer_types": assumed((SLIDING,) * layers, everywhere, (FULL,) * layers),
        "is_causal": assumed(False, everywhere),
        "selector_top_k": assumed(16, everywhere),
    }


def _from_target(value: float | None, default: float, *others: float) -> Sourced:
    """`default` is what a trainer gets by starting from the Qwen3-8B drafter's config."""
    if value:
        return assumed(value, "usually the target's", default, *others)
    return assumed(default, "the target gives none; this is the Qwen3-8B drafter's", *others)


def _rope_scaling(target: TargetFacts) -> Sourced:
    scaling = target.rope_scaling
    if scaling is None:
        return assumed(None, "the target has none")
    if scaling["rope_type"] == "yarn":
        return assumed(scaling, "drafters usually copy their target's YaRN", None)
    return assumed(None, f"published drafters do not copy {scaling['rope_type']} scaling", scaling)
