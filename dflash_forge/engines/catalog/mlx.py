"""How z-lab's MLX loader reads a config: as raw JSON, with no config class."""

from __future__ import annotations

from dflash_forge.engines.effective import EffectiveConfig, NoValue


def read(effective: EffectiveConfig) -> None:
    effective.source = "dflash/model_mlx.py"
    if effective.refuses_speculators_layout():
        return
    variant = effective.variant_of_class or "dflash"
    effective.set("variant", variant, key="architectures")
    effective.take_fields("model")
    effective.set("num_target_layers", NoValue.UNUSED, key="num_target_layers")
    if effective.target:
        effective.require_taps_in_target(lowest=-effective.target.num_hidden_layers)

    effective.take_layer_types()
    effective.require_layer_types()
    effective.require_window()
    effective.use_causality("is_causal")

    group = "rope_parameters" if effective.get("rope_parameters") else "rope_scaling"
    effective.take("rope_theta", "rope_theta", f"{group}.rope_theta", default=10_000.0)
    effective.use_mlx_scaling(group, also=["dynamic"])
    if variant == "dflash2":
        effective.require_dflash2_keys("dflash_config.")
