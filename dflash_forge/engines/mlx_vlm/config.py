"""mlx-vlm's drafter configs. What a file leaves out is taken from z-lab's Qwen3.5-4B drafter."""

from __future__ import annotations

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.engines.effective import (
    Config,
    EffectiveConfig,
    NoValue,
    VariantSupport,
    capture_in_layer_order,
    plain_layer_types,
    read_variant_keys,
    refuse_speculators_layout,
    require_dflash2_keys,
    require_taps_below,
    require_window,
    use_causality,
    variant_of_class,
)
from dflash_forge.engines.mlx_common import use_rope_scaling
from dflash_forge.engines.mlx_vlm import dspark
from dflash_forge.engines.strict_rules import require_increasing_taps, require_layer_types
from dflash_forge.targets.facts import TargetFacts

DFLASH = "speculative/drafters/qwen3_dflash/config.py"
_DFLASH2 = "speculative/drafters/dflash2/config.py"
_DEFAULTS = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "sliding_window": None,
    "final_logit_softcapping": None,
    "block_size": 16,
}
_MASK_BY_MODEL_TYPE = {"qwen3": 248070, "gemma4": 4}


def read(config: Config, target: TargetFacts | None) -> EffectiveConfig:
    effective = EffectiveConfig(config, "utils.py")
    if dspark.is_unrecorded(config):
        effective.caution(
            code="engine-not-verified",
            message="reads this class or layout of DSpark with rules that are not recorded here",
            fix="Write a folder for it with `dflash-forge export`.",
        )
        return effective
    if dialect_of(config) == "speculators":
        return refuse_speculators_layout(effective)
    variant = variant_of_class(effective, VARIANTS) or "dflash"
    defaults = _DEFAULTS
    if variant != "dflash2" and dspark.is_dspark(config):
        variant, defaults = "dspark", _DEFAULTS | dspark.DEFAULTS
    effective.set("variant", variant, key="architectures")
    effective.source = DFLASH
    for name, default in defaults.items():
        effective.take(name, name, default=default)
    effective.set("hidden_act", "silu")
    mask = _MASK_BY_MODEL_TYPE.get(str(config.get("model_type")), 248070)
    effective.take_nested_first("mask_token_id", mask)
    effective.take_nested_first("target_layer_ids", [1, 8, 15, 22, 29])
    layers = effective.value("num_hidden_layers") or 0
    effective.take("layer_types", "layer_types", default=[FULL] * layers, skip_null=True)
    effective.take("rope_theta", "rope_parameters.rope_theta", "rope_theta", default=1e7)
    has_parameters = isinstance(config.get("rope_parameters"), dict)
    use_rope_scaling(effective, "rope_parameters" if has_parameters else "rope_scaling")
    read_variant_keys(effective, VARIANTS, variant)
    require_window(effective)
    if target:
        require_taps_below(effective, target.num_hidden_layers, lowest=0)
        _require_same_target(effective, target)
    return effective


def _read_dflash(effective: EffectiveConfig) -> None:
    effective.set("num_target_layers", NoValue.UNUSED)
    effective.take_nested_first("attention_sink_bias", False)
    listed = plain_layer_types(effective.value("layer_types"))
    layers = effective.value("num_hidden_layers") or 0
    effective.revise("layer_types", listed[:layers])  # it indexes the list, and checks nothing
    require_layer_types(effective)
    paths = ("dflash_config.causal", "dflash_query_causal", "is_causal")
    is_null = effective.has("is_causal") and effective.get("is_causal") is None
    use_causality(effective, *paths, default=None if is_null else False)
    capture_in_layer_order(effective)
    effective.source = "utils.py"
    if effective.get("model_type") not in _MASK_BY_MODEL_TYPE:
        effective.stop(
            code="model-type-foreign",
            message=f"has no DFlash class for model_type {effective.get('model_type')}",
            fix='Set model_type to "qwen3".',
        )
    elif effective.get("dflash_config") is None:
        effective.stop(
            code="config-key-misplaced",
            message="takes a config without dflash_config for an ordinary language model",
            fix="Move the taps and the mask id into dflash_config.",
        )


def _read_dflash2(effective: EffectiveConfig) -> None:
    effective.source = _DFLASH2
    require_dflash2_keys(effective, "dflash_config.", "")
    effective.take_nested_first("num_target_layers")
    effective.take_nested_first("final_logit_softcapping")
    if effective.take_nested_first("block_size") is None:
        effective.stop(code="block-size-missing", message="needs block_size", fix="Set it.")
    for name in ("input_embedding_scale", "output_multiplier"):
        effective.take_nested_first(name, 1.0)
    effective.take("rope_is_neox_style", "rope_is_neox_style", default=True)
    if effective.get("dflash_config.use_swa"):
        if not effective.get("layer_types"):
            sliding = [SLIDING] * len(effective.value("layer_types"))
            effective.set("layer_types", sliding, key="dflash_config.use_swa")
        paths = ("sliding_window", "dflash_config.swa_window_size")
        effective.take("sliding_window", *paths, skip_null=True)
    require_layer_types(effective)
    require_increasing_taps(effective)
    if not 0 <= (effective.value("mask_token_id") or 0) < (effective.value("vocab_size") or 1):
        effective.stop(
            code="mask-out-of-range" if effective.values["mask_token_id"].key else "mask-missing",
            message="refuses a mask id outside the vocabulary",
            fix="Set dflash_config.mask_token_id to the id from training.",
        )
    use_causality(effective, "is_causal", default=False)
    if effective.get("is_causal") or effective.get("hidden_act", "silu") != "silu":
        effective.stop(
            code="engine-unsupported",
            message="has DFlash 2 only with non-causal attention and the silu activation",
            fix="Use another engine.",
        )


def _require_same_target(effective: EffectiveConfig, target: TargetFacts) -> None:
    """Its DFlash 1 class does not read num_target_layers, nor compare itself with the target."""
    if effective.values["num_target_layers"].value is NoValue.UNUSED:
        return
    effective.source = "speculative/drafters/compatibility.py"
    for name, code, value in (
        ("num_target_layers", "num-target-layers-mismatch", target.num_hidden_layers),
        ("vocab_size", "vocab-mismatch", target.vocab_size),
    ):
        if effective.value(name) not in (None, value):
            message = f"refuses a {name} that is not the target's"
            effective.stop(code=code, message=message, fix=f"Set {name} to {value}.")


VARIANTS = {
    "dflash": VariantSupport(read_keys=_read_dflash),
    "dflash2": VariantSupport(("DFlash2DraftModel",), _read_dflash2),
    "dspark": dspark.SUPPORT,
}
