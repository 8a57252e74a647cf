"""llama.cpp: what its converter writes into a GGUF file, and what the server makes of that."""

from __future__ import annotations

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.engines import config_class
from dflash_forge.engines.effective import (
    Config,
    EffectiveConfig,
    NoValue,
    VariantSupport,
    plain_layer_types,
    read_variant_keys,
    refuse_speculators_layout,
    require_architecture,
    require_dflash2_keys,
    require_taps_below,
    use_causality,
)
from dflash_forge.engines.llama_cpp import dspark
from dflash_forge.targets.facts import TargetFacts

_CONVERTER = "conversion/qwen.py"
_MUSE = ("MuseGlimmerAssistantModel",)
_OWN_CONVERTER = {
    "z-lab": _MUSE,
    "speculators": (*_MUSE, *dspark.SUPPORT.architectures),
}  # classes, by layout


def read(config: Config, target: TargetFacts | None) -> EffectiveConfig:
    effective = EffectiveConfig(config, _CONVERTER)
    listed = set(config.get("architectures") or [])
    if listed & set(_OWN_CONVERTER[dialect_of(config)]):
        effective.caution(
            code="engine-not-verified",
            message="converts this layout with code whose rules are not recorded here",
            fix="Convert it, then run `dflash-forge validate` on the GGUF file.",
        )
        return effective
    if dialect_of(config) == "speculators":
        return refuse_speculators_layout(effective)
    variant = require_architecture(effective, VARIANTS)
    _load(effective)

    effective.source = _CONVERTER
    effective.set("variant", NoValue.UNUSED, note="decided by the tensors")
    effective.set("vocab_size", NoValue.UNUSED, note="taken from the target's tokenizer")
    effective.set("num_target_layers", NoValue.UNUSED)
    effective.take_nested_first("block_size", 16)
    effective.take("rope_is_neox_style", "rope_is_neox_style", default=True)
    effective.take("attention_value_scale", "dflash_config.attention_value_scale")
    effective.set("attention_sink_bias", NoValue.UNUSED, note="decided by the tensors")
    if effective.has("dflash_config.conv_kernel_size"):
        require_dflash2_keys(effective, "dflash_config.")
    read_variant_keys(effective, VARIANTS, variant)
    _read_mask(effective, target)
    _read_scales(effective, target)
    _read_attention(effective)
    _read_taps(effective, target)
    return effective


def _load(effective: EffectiveConfig) -> None:
    """The converter tries AutoConfig, and takes the file as it stands if that fails."""
    attempt = EffectiveConfig(effective.config)
    config_class.load_by_model_type(attempt)
    if attempt.stops:
        effective.source = "conversion/base.py"
        defaults = dict.fromkeys(config_class.QWEN3_DEFAULTS)
        optional = {"attention_bias": False, "hidden_act": "silu", "vocab_size": NoValue.UNUSED}
        config_class.load_as_written(effective, "", defaults | optional)
    else:
        effective.values |= attempt.values
        effective.cautions += attempt.cautions
    effective.source = "conversion/base.py"
    if (effective.value("rope_scaling") or {}).get("rope_type") not in (None, "linear", "yarn"):
        effective.revise("rope_scaling", None, "only linear and yarn scaling are written")
    if effective.value("hidden_act") != "silu":
        effective.set("hidden_act", "silu", note="the activation is not written")


def _read_mask(effective: EffectiveConfig, target: TargetFacts | None) -> None:
    if effective.take("mask_token_id", "dflash_config.mask_token_id") is not None:
        return
    own = target.tokens.roles.get("mask") if target and target.tokens else None
    note = "only dflash_config is read; failing that, the tokenizer's mask token"
    effective.set("mask_token_id", NoValue.ELSEWHERE if own is None else own, note=note)
    if own is None:
        effective.source = "common/speculative.cpp"
        effective.stop(
            code="config-key-misplaced" if effective.has("mask_token_id") else "mask-missing",
            message="gets no mask id, and aborts at the first draft unless the tokenizer has one",
            fix="Set dflash_config.mask_token_id.",
        )


def _read_scales(effective: EffectiveConfig, target: TargetFacts | None) -> None:
    effective.source = _CONVERTER
    effective.take_nested_first("output_multiplier", 1.0)
    effective.take_nested_first("final_logit_softcapping")
    if effective.take_nested_first("input_embedding_scale") is not None:
        return
    if target and any(name.startswith("Gemma") for name in target.architectures):
        effective.set("input_embedding_scale", target.hidden_size**0.5, note="for Gemma targets")
    else:
        effective.set("input_embedding_scale", 1.0)


def _read_attention(effective: EffectiveConfig) -> None:
    layers = effective.value("num_hidden_layers") or 0
    use_swa = effective.get("dflash_config.use_swa")
    if effective.get("dflash_config.swa_window_size"):
        effective.take("sliding_window", "dflash_config.swa_window_size")
    listed = effective.value("layer_types")
    if not (effective.value("sliding_window") and (use_swa or effective.get("use_sliding_window"))):
        note = "no window is written" if SLIDING in listed else ""
        effective.revise("layer_types", [FULL] * layers, note)
    elif use_swa:
        effective.set("layer_types", [SLIDING] * layers, key="dflash_config.use_swa")
    else:
        # The loader leaves layers past the end of a short pattern at full attention.
        effective.revise("layer_types", (plain_layer_types(listed) + [FULL] * layers)[:layers])
    if SLIDING not in effective.value("layer_types"):
        effective.set("sliding_window", None)
    effective.source = "common/speculative.cpp"
    use_causality(effective, "is_causal", "dflash_config.causal", default=False)
    effective.revise("is_causal", effective.value("is_causal"), "one value serves all layers")


def _read_taps(effective: EffectiveConfig, target: TargetFacts | None) -> None:
    effective.source = _CONVERTER
    if not effective.take_nested_first("target_layer_ids"):
        effective.source = "src/models/dflash.cpp"
        effective.stop(
            code="taps-missing",
            message="cannot load a GGUF file without target layers",
            fix="Set dflash_config.target_layer_ids.",
        )
    elif target:
        effective.source = "src/llama-context.cpp"
        require_taps_below(effective, target.num_hidden_layers, lowest=-1)


VARIANTS = {
    "dflash": VariantSupport(("DFlashDraftModel",)),
    "dflash2": VariantSupport(("DFlash2DraftModel",)),
    "mimo": VariantSupport(),
    "muse_glimmer": VariantSupport(_MUSE),
    "dspark": dspark.SUPPORT,
}
