"""The speculators library. It converts a z-lab layout on loading."""

from __future__ import annotations

from dflash_forge.engines import config_class
from dflash_forge.engines.reading import (
    Blank,
    Config,
    Engine,
    Reading,
    plain_layer_types,
    require_taps_below,
)
from dflash_forge.spec.dialects import dialect_of
from dflash_forge.spec.model import DFLASH2_KEYS, FULL, SLIDING
from dflash_forge.target.facts import TargetFacts

_DFLASH2_DEFAULTS = dict(zip(DFLASH2_KEYS, (2, 16, 256, 16), strict=True))


def read(config: Config, target: TargetFacts | None) -> Reading:
    reading = Reading(config)
    if dialect_of(config) == "speculators":
        non_causal = _read_own_layout(reading)
    else:
        non_causal = _convert(reading, target)
    config_class.use_transformers_rotary(reading)

    reading.source = "models/dflash/core.py"
    reading.use("num_target_layers", Blank.UNUSED)
    layer_types = reading.value("layer_types")
    if layer_types != plain_layer_types(layer_types):
        layer_types = reading.revise("layer_types", plain_layer_types(layer_types))
    if SLIDING in layer_types and reading.uses["sliding_window"].value is None:
        layer_types = reading.revise("layer_types", [FULL] * len(layer_types), "there is no window")
    if SLIDING not in layer_types:
        reading.use("sliding_window", None)
    _check_padding(reading)
    if target:
        require_taps_below(reading, target.num_hidden_layers, lowest=-1)

    reading.source = "models/dflash/attention.py"
    key = "sliding_window_non_causal" if reading.has("sliding_window_non_causal") else None
    reading.use("is_causal", [not non_causal and kind == SLIDING for kind in layer_types], key=key)
    return reading


def _check_padding(reading: Reading) -> None:
    pad = reading.get("transformer_layer_config.pad_token_id") or reading.get("pad_token_id")
    rows = reading.value("vocab_size")
    if pad and rows and pad >= rows:
        reading.stop(
            code="vocab-mismatch",
            message=f"cannot build an embedding of {rows} rows with pad_token_id {pad}",
            fix="Take both values from the target.",
        )


def _read_own_layout(reading: Reading) -> bool:
    """Returns whether sliding layers are bidirectional."""
    config_class.load_by_model_type(reading, "transformer_layer_config.", fallback="qwen3")
    reading.source = "models/dflash/config.py"
    variant = reading.take("variant", "speculators_model_type")
    reading.take("block_size", "block_size", default=8)
    reading.take("draft_vocab_size", "draft_vocab_size", default=32000)
    reading.take("target_hidden_size", "target_hidden_size")
    reading.take("mask_token_id", "mask_token_id")
    reading.take("sample_from_anchor", "sample_from_anchor", default=variant == "dspark")
    if ids := reading.take("target_layer_ids", "aux_hidden_state_layer_ids"):
        reading.revise("target_layer_ids", [layer - 1 for layer in ids])
    else:
        reading.stop(
            code="taps-missing",
            message="cannot size fc without aux_hidden_state_layer_ids",
            fix="Set it to the taps plus one.",
        )
    if variant == "dflash2":
        reading.source = "models/dflash2/config.py"
        for name, default in _DFLASH2_DEFAULTS.items():
            reading.take(name, name, default=default)
    return bool(reading.get("sliding_window_non_causal", variant == "dflash2"))


def _convert(reading: Reading, target: TargetFacts | None) -> bool:
    """Returns whether sliding layers are bidirectional: the converter never asks for that."""
    config_class.load_by_model_type(reading, fallback="qwen3")
    reading.source = "convert/dflash/converter.py"
    reading.use("variant", "dflash", key="architectures")
    reading.take("mask_token_id", "dflash_config.mask_token_id")
    if not reading.take("block_size", "block_size", "dflash_config.block_size", skip_null=True):
        reading.stop(
            code="block-size-missing",
            message="cannot convert a config without block_size",
            fix="Set block_size.",
        )
    if not reading.has("vocab_size"):
        reading.stop(
            code="config-key-missing",
            message="cannot convert a config without vocab_size",
            fix="Set vocab_size.",
        )
    taps = reading.take("target_layer_ids", "dflash_config.target_layer_ids")
    if taps is None:
        reading.stop(
            code="taps-missing",
            message="cannot convert a config without dflash_config.target_layer_ids",
            fix="Set dflash_config.target_layer_ids.",
        )
    elif target and target.num_hidden_layers - 1 in taps:
        kept = [tap for tap in taps if tap != target.num_hidden_layers - 1]
        reading.revise("target_layer_ids", kept, "a tap on the last layer is dropped")
    return False


ENGINE = Engine(
    name="speculators",
    title="speculators",
    version="0.9.0",
    read=read,
    casts=frozenset({*DFLASH2_KEYS, "draft_vocab_size", "mask_token_id", "target_hidden_size"}),
)
