"""The speculators library. It converts a z-lab layout on loading."""

from __future__ import annotations

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.model import FULL, SLIDING, causal_layers
from dflash_forge.drafters.dflash2 import DFLASH2_KEYS
from dflash_forge.drafters.registry import variant_named
from dflash_forge.engines import config_class
from dflash_forge.engines.effective import (
    Config,
    EffectiveConfig,
    NoValue,
    VariantSupport,
    plain_layer_types,
    read_variant_keys,
    require_taps_below,
)
from dflash_forge.targets.facts import TargetFacts

_DFLASH2_DEFAULTS = dict(zip(DFLASH2_KEYS, (2, 16, 256, 16), strict=True))


def read(config: Config, target: TargetFacts | None) -> EffectiveConfig:
    effective = EffectiveConfig(config)
    if dialect_of(config) == "speculators":
        non_causal = _read_own_layout(effective)
    else:
        non_causal = _convert(effective, target)
    config_class.use_transformers_rotary(effective)

    effective.source = "models/dflash/core.py"
    effective.set("num_target_layers", NoValue.UNUSED)
    layer_types = effective.value("layer_types")
    if layer_types != plain_layer_types(layer_types):
        layer_types = effective.revise("layer_types", plain_layer_types(layer_types))
    if SLIDING in layer_types and effective.values["sliding_window"].value is None:
        layer_types = effective.revise(
            "layer_types", [FULL] * len(layer_types), "there is no window"
        )
    if SLIDING not in layer_types:
        effective.set("sliding_window", None)
    _check_padding(effective)
    if target:
        require_taps_below(effective, target.num_hidden_layers, lowest=-1)

    effective.source = "models/dflash/attention.py"
    key = "sliding_window_non_causal" if effective.has("sliding_window_non_causal") else None
    effective.set(
        "is_causal", list(causal_layers(layer_types, False if non_causal else None)), key=key
    )
    return effective


def _check_padding(effective: EffectiveConfig) -> None:
    pad = effective.get("transformer_layer_config.pad_token_id") or effective.get("pad_token_id")
    rows = effective.value("vocab_size")
    if pad and rows and pad >= rows:
        effective.stop(
            code="vocab-mismatch",
            message=f"cannot build an embedding of {rows} rows with pad_token_id {pad}",
            fix="Take both values from the target.",
        )


def _read_own_layout(effective: EffectiveConfig) -> bool:
    """Returns whether sliding layers are bidirectional."""
    config_class.load_by_model_type(effective, "transformer_layer_config.", fallback="qwen3")
    effective.source = "models/dflash/config.py"
    variant = effective.take("variant", "speculators_model_type")
    keys = variant_named(variant)
    effective.take("block_size", "block_size", default=8)
    effective.take("draft_vocab_size", "draft_vocab_size", default=32000)
    effective.take("target_hidden_size", "target_hidden_size")
    effective.take("mask_token_id", "mask_token_id")
    effective.take(
        "sample_from_anchor",
        "sample_from_anchor",
        default="sample_from_anchor" in (keys.defaults or {}),
    )
    if ids := effective.take("target_layer_ids", "aux_hidden_state_layer_ids"):
        effective.revise("target_layer_ids", [layer - 1 for layer in ids])
    else:
        effective.stop(
            code="taps-missing",
            message="cannot size fc without aux_hidden_state_layer_ids",
            fix="Set it to the taps plus one.",
        )
    read_variant_keys(effective, VARIANTS, variant)
    return bool(effective.get("sliding_window_non_causal", keys.speculators_non_causal))


def _convert(effective: EffectiveConfig, target: TargetFacts | None) -> bool:
    """Returns whether sliding layers are bidirectional: the converter never asks for that."""
    config_class.load_by_model_type(effective, fallback="qwen3")
    effective.source = "convert/dflash/converter.py"
    effective.set("variant", "dflash", key="architectures")
    effective.take("mask_token_id", "dflash_config.mask_token_id")
    if not effective.take("block_size", "block_size", "dflash_config.block_size", skip_null=True):
        effective.stop(
            code="block-size-missing",
            message="cannot convert a config without block_size",
            fix="Set block_size.",
        )
    if not effective.has("vocab_size"):
        effective.stop(
            code="config-key-missing",
            message="cannot convert a config without vocab_size",
            fix="Set vocab_size.",
        )
    taps = effective.take("target_layer_ids", "dflash_config.target_layer_ids")
    if taps is None:
        effective.stop(
            code="taps-missing",
            message="cannot convert a config without dflash_config.target_layer_ids",
            fix="Set dflash_config.target_layer_ids.",
        )
    elif target and target.num_hidden_layers - 1 in taps:
        kept = [tap for tap in taps if tap != target.num_hidden_layers - 1]
        effective.revise("target_layer_ids", kept, "a tap on the last layer is dropped")
    return False


def _read_dflash2(effective: EffectiveConfig) -> None:
    effective.source = "models/dflash2/config.py"
    for name, default in _DFLASH2_DEFAULTS.items():
        effective.take(name, name, default=default)


def _read_dspark(effective: EffectiveConfig) -> None:
    effective.source = "models/dspark/config.py"
    effective.take("markov_rank", "markov_rank", default=256)
    effective.take("markov_head_type", "markov_head_type", default="vanilla")
    for name in ("enable_confidence_head", "confidence_head_with_markov"):
        effective.take(name, name, default=True)


VARIANTS = {
    "dflash": VariantSupport(),
    "dflash2": VariantSupport(read_keys=_read_dflash2),
    "dspark": VariantSupport(read_keys=_read_dspark),
}
