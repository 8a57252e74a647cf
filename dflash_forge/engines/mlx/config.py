"""`load_draft` of z-lab's `dflash` package. It reads the raw JSON, with no config class."""

from __future__ import annotations

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.model import FULL
from dflash_forge.engines.effective import (
    Config,
    EffectiveConfig,
    NoValue,
    VariantSupport,
    read_variant_keys,
    refuse_speculators_layout,
    require_dflash2_keys,
    require_taps_below,
    require_window,
    use_causality,
    variant_of_class,
)
from dflash_forge.engines.mlx_common import use_rope_scaling
from dflash_forge.engines.strict_rules import require_key, require_layer_types
from dflash_forge.targets.facts import TargetFacts

SOURCE = "dflash/model_mlx.py"
# The keys that it indexes, with the code of the fault that their absence is.
_REQUIRED = {
    "hidden_size": "config-key-missing",
    "num_hidden_layers": "config-key-missing",
    "num_attention_heads": "config-key-missing",
    "num_key_value_heads": "config-key-missing",
    "head_dim": "head-dim-missing",
    "intermediate_size": "config-key-missing",
    "vocab_size": "config-key-missing",
    "rms_norm_eps": "config-key-missing",
    "max_position_embeddings": "config-key-missing",
    "num_target_layers": "num-target-layers-missing",
    "dflash_config.target_layer_ids": "taps-missing",
    "dflash_config.mask_token_id": "mask-missing",
}


def read(config: Config, target: TargetFacts | None) -> EffectiveConfig:
    effective = EffectiveConfig(config, SOURCE)
    if dialect_of(config) == "speculators":
        return refuse_speculators_layout(effective)
    variant = variant_of_class(effective, VARIANTS) or "dflash"
    effective.set("variant", variant, key="architectures")
    for path, code in _REQUIRED.items():
        require_key(effective, path, code)
    effective.set("num_target_layers", NoValue.UNUSED, key="num_target_layers")
    if target:
        depth = target.num_hidden_layers
        require_taps_below(effective, depth, lowest=-depth)
    effective.take_nested_first("block_size", 16)
    effective.set("hidden_act", "silu")

    layers = effective.value("num_hidden_layers") or 0
    effective.take("layer_types", "layer_types", default=[FULL] * layers, skip_null=True)
    require_layer_types(effective)
    effective.take("sliding_window", "sliding_window")
    require_window(effective)
    use_causality(effective, "is_causal")

    group = "rope_parameters" if effective.get("rope_parameters") else "rope_scaling"
    effective.take("rope_theta", "rope_theta", f"{group}.rope_theta", default=10_000.0)
    use_rope_scaling(effective, group, also=("dynamic",))

    for name in ("input_embedding_scale", "output_multiplier"):
        effective.take(name, f"dflash_config.{name}", default=1.0)
    effective.take_nested_first("final_logit_softcapping")
    read_variant_keys(effective, VARIANTS, variant)
    return effective


VARIANTS = {
    "dflash": VariantSupport(),  # whatever the class name, unless it is the one below
    "dflash2": VariantSupport(
        ("DFlash2DraftModel",), lambda effective: require_dflash2_keys(effective, "dflash_config.")
    ),
}
