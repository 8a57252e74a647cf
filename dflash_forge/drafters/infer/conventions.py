"""What trainers usually choose for the fields that neither shapes nor the target fix."""

from __future__ import annotations

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config.bounds import scaling_fault
from dflash_forge.config.provenance import Sourced
from dflash_forge.drafters.infer.taps import conventional_taps
from dflash_forge.drafters.registry import variant_named
from dflash_forge.drafters.variant import assumed
from dflash_forge.targets.facts import TargetFacts

USUAL_WINDOW = Sourced(2048, "assumed", "the most common published window", (4096, 1024, 512))


def conventions(anatomy: Anatomy, geometry: Geometry, target: TargetFacts) -> dict[str, Sourced]:
    """Every such field but the mask token."""
    own = variant_named(anatomy.variant).conventions
    found = {
        "target_layer_ids": conventional_taps(target.num_hidden_layers, geometry.num_taps),
        **(own(geometry.num_hidden_layers) if own else {}),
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


def _from_target(value: float | None, default: float, *others: float) -> Sourced:
    """`default` is what a trainer gets by starting from the Qwen3-8B drafter's config."""
    if value:
        return assumed(value, "usually the target's", default, *others)
    return assumed(default, "the target gives none; this is the Qwen3-8B drafter's", *others)


def _rope_scaling(target: TargetFacts) -> Sourced:
    scaling = target.rope_scaling
    if scaling is None:
        return assumed(None, "the target has none")
    if scaling_fault(scaling):
        return assumed(None, "the target's is not one that a drafter's layers can take")
    if scaling["rope_type"] == "yarn":
        return assumed(scaling, "drafters usually copy their target's YaRN", None)
    return assumed(None, f"published drafters do not copy {scaling['rope_type']} scaling", scaling)
