"""llama.cpp: what its converter writes into a GGUF file, and what the server makes of that."""

from __future__ import annotations

from dflash_forge.engines import config_class
from dflash_forge.engines.reading import (
    Blank,
    Config,
    Engine,
    Reading,
    plain_layer_types,
    refuse_speculators_layout,
    require_architecture,
    require_dflash2_keys,
    require_taps_below,
    use_causality,
)
from dflash_forge.spec.dialects import dialect_of
from dflash_forge.spec.model import DFLASH2_KEYS, FULL, SLIDING
from dflash_forge.target.facts import TargetFacts

_CONVERTER = "conversion/qwen.py"
_DSPARK = ("Qwen3DSparkModel", "DSparkDraftModel", "DSparkSpeculator")
_ARCHITECTURES = ("DFlashDraftModel", "DFlash2DraftModel", *_DSPARK)


def read(config: Config, target: TargetFacts | None) -> Reading:
    reading = Reading(config, _CONVERTER)
    dspark = any(name in _DSPARK for name in config.get("architectures") or [])
    if "MuseGlimmerAssistantModel" in (config.get("architectures") or []) or (
        dspark and dialect_of(config) == "speculators"
    ):
        reading.caution(
            code="engine-not-verified",
            message="converts this layout with code whose rules are not recorded here",
            fix="Convert it, then run `dflash-forge validate` on the GGUF file.",
        )
        return reading
    if dialect_of(config) == "speculators":
        return refuse_speculators_layout(reading)
    require_architecture(reading, _ARCHITECTURES)
    _load(reading)

    reading.source = _CONVERTER
    reading.use("variant", Blank.UNUSED, note="decided by the tensors")
    reading.use("vocab_size", Blank.UNUSED, note="taken from the target's tokenizer")
    reading.use("num_target_layers", Blank.UNUSED)
    reading.take_nested_first("block_size", 16)
    reading.take("rope_is_neox_style", "rope_is_neox_style", default=True)
    reading.take("attention_value_scale", "dflash_config.attention_value_scale")
    reading.use("attention_sink_bias", Blank.UNUSED, note="decided by the tensors")
    if reading.has("dflash_config.conv_kernel_size"):
        require_dflash2_keys(reading, "dflash_config.")
    if dspark:
        reading.take("sample_from_anchor", "sample_from_anchor", default=True)
    _read_mask(reading, target)
    _read_scales(reading, target)
    _read_attention(reading)
    _read_taps(reading, target)
    return reading


def _load(reading: Reading) -> None:
    """The converter tries AutoConfig, and takes the file as it stands if that fails."""
    attempt = Reading(reading.config)
    config_class.load_by_model_type(attempt)
    if attempt.stops:
        reading.source = "conversion/base.py"
        defaults = dict.fromkeys(config_class.QWEN3_DEFAULTS)
        optional = {"attention_bias": False, "hidden_act": "silu", "vocab_size": Blank.UNUSED}
        config_class.load_as_written(reading, "", defaults | optional)
    else:
        reading.uses |= attempt.uses
        reading.cautions += attempt.cautions
    reading.source = "conversion/base.py"
    if (reading.value("rope_scaling") or {}).get("rope_type") not in (None, "linear", "yarn"):
        reading.revise("rope_scaling", None, "only linear and yarn scaling are written")
    if reading.value("hidden_act") != "silu":
        reading.use("hidden_act", "silu", note="the activation is not written")


def _read_mask(reading: Reading, target: TargetFacts | None) -> None:
    if reading.take("mask_token_id", "dflash_config.mask_token_id") is not None:
        return
    own = target.tokens.roles.get("mask") if target and target.tokens else None
    note = "only dflash_config is read; failing that, the tokenizer's mask token"
    reading.use("mask_token_id", Blank.ELSEWHERE if own is None else own, note=note)
    if own is None:
        reading.source = "common/speculative.cpp"
        reading.stop(
            code="config-key-misplaced" if reading.has("mask_token_id") else "mask-missing",
            message="gets no mask id, and aborts at the first draft unless the tokenizer has one",
            fix="Set dflash_config.mask_token_id.",
        )


def _read_scales(reading: Reading, target: TargetFacts | None) -> None:
    reading.source = _CONVERTER
    reading.take_nested_first("output_multiplier", 1.0)
    reading.take_nested_first("final_logit_softcapping")
    if reading.take_nested_first("input_embedding_scale") is not None:
        return
    if target and any(name.startswith("Gemma") for name in target.architectures):
        reading.use("input_embedding_scale", target.hidden_size**0.5, note="for Gemma targets")
    else:
        reading.use("input_embedding_scale", 1.0)


def _read_attention(reading: Reading) -> None:
    layers = reading.value("num_hidden_layers") or 0
    use_swa = reading.get("dflash_config.use_swa")
    if reading.get("dflash_config.swa_window_size"):
        reading.take("sliding_window", "dflash_config.swa_window_size")
    listed = reading.value("layer_types")
    if not (reading.value("sliding_window") and (use_swa or reading.get("use_sliding_window"))):
        note = "no window is written" if SLIDING in listed else ""
        reading.revise("layer_types", [FULL] * layers, note)
    elif use_swa:
        reading.use("layer_types", [SLIDING] * layers, key="dflash_config.use_swa")
    else:
        # The loader leaves layers past the end of a short pattern at full attention.
        reading.revise("layer_types", (plain_layer_types(listed) + [FULL] * layers)[:layers])
    if SLIDING not in reading.value("layer_types"):
        reading.use("sliding_window", None)
    reading.source = "common/speculative.cpp"
    use_causality(reading, "is_causal", "dflash_config.causal", causal_by_default=[])
    reading.revise("is_causal", reading.value("is_causal"), "one value serves all layers")


def _read_taps(reading: Reading, target: TargetFacts | None) -> None:
    reading.source = _CONVERTER
    if not reading.take_nested_first("target_layer_ids"):
        reading.source = "src/models/dflash.cpp"
        reading.stop(
            code="taps-missing",
            message="cannot load a GGUF file without target layers",
            fix="Set dflash_config.target_layer_ids.",
        )
    elif target:
        reading.source = "src/llama-context.cpp"
        require_taps_below(reading, target.num_hidden_layers, lowest=-1)


ENGINE = Engine(
    name="llama.cpp",
    title="llama.cpp",
    version="f5e6915c2",
    read=read,
    strictly_typed=False,
    reads_gguf=True,
    casts=frozenset(
        {
            *DFLASH2_KEYS,
            "attention_value_scale",
            "final_logit_softcapping",
            "input_embedding_scale",
            "output_multiplier",
        }
    ),
)
