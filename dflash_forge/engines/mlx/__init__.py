"""How z-lab's MLX loader reads a config: as raw JSON, with no config class."""

from __future__ import annotations

from dflash_forge.engines import config_class
from dflash_forge.engines import config_rules as rules
from dflash_forge.engines.effective import EffectiveConfig, NoValue


def read(effective: EffectiveConfig) -> None:
    effective.source = "dflash/model_mlx.py"
    if rules.is_speculators_layout(effective):
        rules.refuse_speculators_layout(effective)
        return
    variant = rules.variant_of_class(effective) or "dflash"
    effective.set("variant", variant, key="architectures")
    effective.take_fields("model")
    effective.set("num_target_layers", NoValue.UNUSED, key="num_target_layers")
    if effective.target:
        rules.require_taps_in_target(effective, lowest=-effective.target.num_hidden_layers)

    config_class.take_layer_types(effective)
    rules.require_layer_types(effective)
    rules.require_window(effective)
    rules.use_causality(effective, "is_causal")

    group = "rope_parameters" if effective.get("rope_parameters") else "rope_scaling"
    effective.take("rope_theta", "rope_theta", f"{group}.rope_theta", default=10_000.0)
    rules.use_mlx_scaling(effective, group, also=["dynamic"])
    if variant == "dflash2":
        rules.require_dflash2_keys(effective, "dflash_config.")
