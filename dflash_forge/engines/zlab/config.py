"""z-lab's PyTorch loader: the `dflash` package."""

from __future__ import annotations

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.taps import even_taps
from dflash_forge.engines import config_class
from dflash_forge.engines.effective import (
    Config,
    EffectiveConfig,
    NoValue,
    VariantSupport,
    plain_layer_types,
    read_variant_keys,
    refuse_speculators_layout,
    require_dflash2_keys,
    require_taps_below,
    require_window,
    use_causality,
    variant_of_class,
)
from dflash_forge.targets.facts import TargetFacts


def read(config: Config, target: TargetFacts | None) -> EffectiveConfig:
    effective = EffectiveConfig(config, "dflash/benchmark.py")
    if dialect_of(config) == "speculators":
        return refuse_speculators_layout(effective)
    if "model_type" not in config:
        effective.stop(
            code="model-type-foreign",
            message="cannot open a config without model_type",
            fix='Set model_type to "qwen3".',
        )
    variant = effective.set(
        "variant", variant_of_class(effective, VARIANTS) or "dflash", key="architectures"
    )
    # The model class names Qwen3Config itself, whatever model_type says.
    config_class.load_qwen3(effective)
    config_class.use_transformers_rotary(effective)

    effective.source = "dflash/model.py"
    _read_taps(effective, target)
    _read_mask(effective, target)
    _read_attention(effective)
    effective.take_nested_first("block_size", 16)
    effective.take_nested_first("input_embedding_scale", 1.0)
    effective.take_nested_first("output_multiplier", 1.0)
    effective.take_nested_first("final_logit_softcapping")
    read_variant_keys(effective, VARIANTS, variant)
    return effective


def _read_taps(effective: EffectiveConfig, target: TargetFacts | None) -> None:
    depth = effective.take("num_target_layers", "num_target_layers")
    if depth is None:
        effective.stop(
            code="num-target-layers-missing",
            message="needs num_target_layers at the top level, even beside explicit taps",
            fix="Set num_target_layers to the target's number of layers.",
        )
    layers = effective.value("num_hidden_layers")
    spaced = list(even_taps(depth, layers)) if depth and layers else NoValue.UNKNOWN
    if effective.take_nested_first("target_layer_ids", spaced) is None:
        effective.stop(code="taps-missing", message="fails on null taps", fix="List the taps.")
    if target:
        # Python's negative indices make the lowest ids wrap around.
        require_taps_below(
            effective, target.num_hidden_layers, lowest=-target.num_hidden_layers - 2
        )


def _read_mask(effective: EffectiveConfig, target: TargetFacts | None) -> None:
    mask = effective.take_nested_first("mask_token_id")
    if mask is None:
        effective.stop(
            code="mask-missing",
            message="fails at the first draft without a mask id",
            fix="Set dflash_config.mask_token_id.",
        )
    elif mask < 0 or (target and mask >= target.vocab_size):
        effective.stop(
            code="mask-out-of-range",
            message=f"finds no row {mask} in the target's embedding",
            fix="Use the mask id that the drafter was trained with.",
        )


def _read_attention(effective: EffectiveConfig) -> None:
    layer_types = effective.value("layer_types")
    if "linear_attention" in layer_types:
        effective.stop(
            code="layer-types-foreign",
            message="builds a cache without keys and values for linear_attention layers",
            fix="Use full_attention and sliding_attention only.",
        )
    if layer_types != plain_layer_types(layer_types):
        effective.revise("layer_types", plain_layer_types(layer_types))
    require_window(effective)
    use_causality(effective, "is_causal")


VARIANTS = {
    "dflash": VariantSupport(),  # whatever the class name, unless it is the one below
    "dflash2": VariantSupport(
        ("DFlash2DraftModel",),
        lambda effective: require_dflash2_keys(effective, "dflash_config.", ""),
    ),
}
