"""SGLang, with `--speculative-algorithm DFLASH`."""

from __future__ import annotations

import re

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.taps import even_taps
from dflash_forge.engines import config_class
from dflash_forge.engines.effective import (
    Config,
    EffectiveConfig,
    NoValue,
    VariantSupport,
    capture_in_layer_order,
    plain_layer_types,
    read_variant_keys,
    refuse_speculators_layout,
    require_architecture,
    require_dflash2_keys,
    require_taps_below,
    require_window,
    use_causality,
)
from dflash_forge.engines.sglang import domino, dspark
from dflash_forge.targets.facts import TargetFacts

_MODEL = "srt/models/dflash.py"
_PARSER = "srt/speculative/dflash_utils.py"
# Targets that capture the input of each layer, and nothing after the last.
_BEFORE_EACH_LAYER = re.compile(r"llama|qwen3|qwen3_moe|qwen3_next|qwen3_5.*")


def read(config: Config, target: TargetFacts | None) -> EffectiveConfig:
    effective = EffectiveConfig(config, _MODEL)
    if dspark.is_unrecorded(config):
        effective.caution(
            code="engine-not-verified",
            message="reads this class or layout of DSpark with rules that are not recorded here",
            fix="Measure the server with `dflash-forge probe`.",
        )
        return effective
    if dialect_of(config) == "speculators":
        return refuse_speculators_layout(effective)
    variant = require_architecture(effective, VARIANTS)
    if effective.get("dflash_config.projector_type") == "domino":
        variant = effective.revise("variant", "domino")
    elif variant == "domino":  # the class name alone builds no head
        variant = effective.revise("variant", "dflash")
    config_class.load_by_model_type(effective)

    effective.source = _PARSER
    effective.take_nested_first("block_size", 16)
    effective.take("attention_sink_bias", "dflash_config.attention_sink_bias", default=False)
    effective.take("attention_value_scale", "dflash_config.attention_value_scale")
    read_variant_keys(effective, VARIANTS, variant)
    _read_taps(effective, target)
    _read_mask(effective, target)
    _read_attention(effective)
    _read_rope(effective)
    effective.take("has_own_lm_head", "has_own_lm_head", default=False)
    effective.set("has_embed_tokens", _is_nemotron_35(effective))
    return effective


def _read_taps(effective: EffectiveConfig, target: TargetFacts | None) -> None:
    stated_depth = effective.take_nested_first("num_target_layers", NoValue.UNUSED)
    if effective.take_nested_first("target_layer_ids") is None:
        layers = effective.value("num_hidden_layers")
        spaced = list(even_taps(target.num_hidden_layers, layers)) if target and layers else None
        effective.set("target_layer_ids", spaced or NoValue.ELSEWHERE, note="evenly spaced")
        return
    if target:
        require_taps_below(effective, target.num_hidden_layers, lowest=0)
    if isinstance(stated_depth, int) and not any(
        s.code == "tap-out-of-range" for s in effective.stops
    ):
        _require_taps_below_stated_depth(effective, stated_depth)
    if target and _BEFORE_EACH_LAYER.fullmatch(target.model_type or ""):
        _refuse_last_layer(effective, target)
    effective.source = "srt/models/qwen2.py"
    capture_in_layer_order(effective)


def _require_taps_below_stated_depth(effective: EffectiveConfig, depth: int) -> None:
    taps = effective.value("target_layer_ids")
    if depth == len(taps) and depth <= max(taps):
        effective.stop(
            code="num-target-layers-is-tap-count",
            message=f"checks the taps against num_target_layers, which is {depth}",
            fix="Set num_target_layers to the target's number of layers.",
        )
    else:
        require_taps_below(effective, depth, lowest=0)


def _refuse_last_layer(effective: EffectiveConfig, target: TargetFacts) -> None:
    if target.num_hidden_layers - 1 in effective.value("target_layer_ids"):
        effective.source = "srt/models/qwen3_5.py, qwen2.py and llama.py"
        effective.stop(
            code="tap-last-layer",
            message="marks the layer after each tap, and this target has none after its last",
            fix="Use another engine if the drafter was really trained on that layer.",
        )


def _read_mask(effective: EffectiveConfig, target: TargetFacts | None) -> None:
    effective.source = "srt/speculative/dflash_worker_v2.py"
    mask = effective.take_nested_first("mask_token_id")
    if mask is None:
        token = (
            effective.get("dflash_config.mask_token") or effective.get("mask_token") or "<|MASK|>"
        )
        note = f"the id of {token}, which is added to the tokenizer if unknown"
        effective.set("mask_token_id", NoValue.ELSEWHERE, note=note)
    elif mask < 0 or (target and mask >= target.vocab_size):
        effective.stop(
            code="mask-out-of-range",
            message=f"refuses mask id {mask}, which is outside the target's vocabulary",
            fix="Use the mask id that the drafter was trained with.",
        )


def _read_attention(effective: EffectiveConfig) -> None:
    effective.source = _MODEL
    layer_types = effective.value("layer_types")
    if layer_types != plain_layer_types(layer_types):
        effective.stop(
            code="layer-types-foreign",
            message="knows only full_attention and sliding_attention layers",
            fix="Use those two types.",
        )
    if effective.value("hidden_act") not in ("silu", "swigluoai", None):
        effective.stop(
            code="hidden-act-unusual",
            message=f"has no {effective.value('hidden_act')} activation for drafters",
            fix="Use another engine if the drafter was really trained with it.",
        )
    use_causality(effective, "is_causal")
    effective.source = _PARSER
    if (
        effective.value("sliding_window") is None
        and effective.get("dflash_config.use_swa")
        and "DFlashDraftModel" in (effective.get("architectures") or [])
    ):
        effective.take("sliding_window", "dflash_config.swa_window_size")
    require_window(effective)


def _read_rope(effective: EffectiveConfig) -> None:
    effective.source = _MODEL
    effective.take("rope_is_neox_style", "rope_is_neox_style", "is_neox_style", default=True)
    # Unlike vLLM, it does not look for the factor inside rope_parameters. The transformers that
    # it pins, 5.19.0, leaves a top-level factor in place; 5.25.0 and later move it.
    effective.take("partial_rotary_factor", "partial_rotary_factor", default=1.0)


def _is_nemotron_35(effective: EffectiveConfig) -> bool:
    """The one drafter whose own embedding it reads, known by a set of keys."""
    get, taps = effective.get, effective.value("target_layer_ids") or ()
    return bool(
        "DFlashDraftModel" in (get("architectures") or ())
        and get("has_embed_tokens")
        and not get("has_lm_head")
        and get("quantization_config.quant_algo") == "W4A16_NVFP4"
        and get("eagle_aux_hidden_state_layer_ids") == [tap + 1 for tap in taps]
        and get("dflash_config.sample_from_anchor", get("sample_from_anchor")) is False
    )


def _read_dflash2(effective: EffectiveConfig) -> None:
    require_dflash2_keys(effective, "dflash_config.")
    effective.take("output_multiplier", "dflash_config.output_multiplier", default=1.0)
    effective.take("final_logit_softcapping", "dflash_config.final_logit_softcapping")


VARIANTS = {
    "dflash": VariantSupport(("DFlashDraftModel",)),
    "dflash2": VariantSupport(
        ("DFlash2DraftModel", "DFlash2BeamDraftModel", "MiniMaxDFlash2DraftModel"), _read_dflash2
    ),
    "domino": domino.SUPPORT,
    "dspark": dspark.SUPPORT,
    "laguna": VariantSupport(("DFlashLagunaForCausalLM",)),
    "mimo": VariantSupport(),
    "muse_glimmer": VariantSupport(("MuseGlimmerAssistantModel",)),
}
