"""vLLM, with `"method": "dflash"` (or `"dspark"` for that variant)."""

from __future__ import annotations

from collections.abc import Callable

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.model import SLIDING, causal_layers
from dflash_forge.engines import config_class
from dflash_forge.engines.effective import (
    Config,
    EffectiveConfig,
    NoValue,
    VariantSupport,
    capture_in_layer_order,
    plain_layer_types,
    read_variant_keys,
    require_architecture,
    require_dflash2_keys,
    require_taps_below,
    require_window,
    use_causality,
)
from dflash_forge.engines.vllm import dspark
from dflash_forge.targets.facts import TargetFacts

_MODEL = "model_executor/models/qwen3_dflash.py"
_CAUSALITY_FROM_WINDOW_KEY = ("dflash", "dflash2")
_SPECULATORS_KEYS = (
    "aux_hidden_state_layer_ids",
    "mask_token_id",
    "speculators_config.proposal_methods",
    "speculators_config.verifier.name_or_path",
    "transformer_layer_config",
)
_SPECULATORS_VARIANTS: dict[str, Callable[[EffectiveConfig], None]] = {
    "dflash2": lambda effective: require_dflash2_keys(effective, ""),
    "dspark": dspark.read_head,
}


def read(config: Config, target: TargetFacts | None) -> EffectiveConfig:
    effective = EffectiveConfig(config)
    if dialect_of(config) == "speculators":
        _read_speculators_layout(effective)
    else:
        _read_zlab_layout(effective, target)

    effective.source = _MODEL
    effective.set("block_size", NoValue.UNUSED, note="pass num_speculative_tokens at launch")
    effective.set("num_target_layers", NoValue.UNUSED)
    effective.take("draft_vocab_size", "draft_vocab_size", skip_null=True)
    effective.take("target_hidden_size", "target_hidden_size", skip_null=True)
    if target:
        require_taps_below(effective, target.num_hidden_layers, lowest=-1)
    effective.source = "model_executor/models/interfaces.py"
    capture_in_layer_order(effective)
    _check_mask(effective)
    _check_rope(effective)
    _check_activation(effective)
    return effective


def _read_zlab_layout(effective: EffectiveConfig, target: TargetFacts | None) -> None:
    effective.source = "model_executor/models/registry.py"
    variant = require_architecture(effective, VARIANTS)
    config_class.load_by_model_type(effective)
    _read_taps(effective, target)

    effective.source = _MODEL
    effective.take_nested_first("mask_token_id")
    effective.take("rope_is_neox_style", "is_neox_style", default=True)
    sink_keys = ("dflash_config.attention_sink_bias", "add_swa_attention_sink_bias")
    effective.take("attention_sink_bias", *sink_keys, default=False)
    effective.take("attention_value_scale", "dflash_config.attention_value_scale")
    _read_attention(effective)

    read_variant_keys(effective, VARIANTS, variant)
    if variant is None and "DSpark" in str(effective.get("architectures")):
        dspark.read_keys(effective)
    if "sample_from_anchor" not in effective.values:
        _read_anchor(effective)


def _read_dflash2(effective: EffectiveConfig) -> None:
    effective.source = "model_executor/models/qwen3_dflash2.py"
    require_dflash2_keys(effective, "dflash_config.")
    for name in ("input_embedding_scale", "output_multiplier"):
        effective.take(name, f"dflash_config.{name}", default=1.0)
    effective.take("final_logit_softcapping", "dflash_config.final_logit_softcapping")


def _read_laguna(effective: EffectiveConfig) -> None:
    if len(set(effective.value("layer_types"))) > 1:
        effective.source = "model_executor/models/laguna_dflash.py"
        effective.stop(
            code="engine-unsupported",
            message="needs every layer of a Laguna drafter to have the same type",
            fix="Check layer_types against the drafter's training config.",
        )


def _read_taps(effective: EffectiveConfig, target: TargetFacts | None) -> None:
    effective.source = "v1/worker/gpu/spec_decode/eagle/eagle3_utils.py"
    offsets = {
        "eagle_aux_hidden_state_layer_ids": 1,
        "dflash_config.target_layer_ids": 0,
        "dspark_target_layer_ids": 0,
        "target_layer_ids": 0,
    }
    for key, offset in offsets.items():
        if ids := effective.get(key):
            effective.set("target_layer_ids", [layer - offset for layer in ids], key=key)
            return
    depth = target.num_hidden_layers if target else None
    usual = [1, depth // 2 - 1, depth - 4] if depth else NoValue.ELSEWHERE
    effective.set("target_layer_ids", usual, note="the usual EAGLE-3 layers of a target")
    if effective.value("num_hidden_layers") != 3:
        effective.stop(
            code="taps-missing",
            message="sizes fc for one tap per drafter layer, then feeds it EAGLE-3's three",
            fix="Set dflash_config.target_layer_ids.",
        )


def _read_anchor(effective: EffectiveConfig) -> None:
    effective.source = "v1/worker/gpu/spec_decode/dflash/config.py"
    keys = ("dflash_config.sample_from_anchor", "sample_from_anchor")
    effective.take("sample_from_anchor", *keys, default=False, skip_null=True)
    if {effective.get(key) for key in keys} == {True, False}:
        effective.stop(
            code="config-conflict",
            message="refuses two different values of sample_from_anchor",
            fix="Keep one of them.",
        )


def _read_attention(effective: EffectiveConfig) -> None:
    # Causality follows the listed types, even where use_swa then makes every layer slide.
    use_causality(effective, "is_causal", "dflash_config.causal")
    listed = effective.value("layer_types")
    if effective.get("dflash_config.use_swa") and SLIDING not in listed:
        effective.set("layer_types", [SLIDING] * len(listed), key="dflash_config.use_swa")
    elif listed != plain_layer_types(listed):
        effective.revise("layer_types", plain_layer_types(listed))
    if effective.has("dflash_config.swa_window_size"):
        effective.take("sliding_window", "dflash_config.swa_window_size")
    require_window(effective)


def _read_speculators_layout(effective: EffectiveConfig) -> None:
    effective.source = "transformers_utils/configs/speculators/algos.py"
    for key in _SPECULATORS_KEYS:
        if not effective.has(key):
            effective.stop(
                code="config-key-missing",
                message=f"needs {key} in the speculators layout",
                fix="Write a whole config with `dflash-forge export`.",
            )
    variant = effective.take("variant", "speculators_model_type")
    if ids := effective.take("target_layer_ids", "aux_hidden_state_layer_ids"):
        effective.revise("target_layer_ids", [layer - 1 for layer in ids])
    effective.take("mask_token_id", "mask_token_id")
    effective.take("sample_from_anchor", "sample_from_anchor", default=False)
    if read_own_keys := _SPECULATORS_VARIANTS.get(variant):
        read_own_keys(effective)

    # The inner object is copied as it stands: no config class fills or clears anything.
    inner = "transformer_layer_config."
    defaults = dict.fromkeys(config_class.QWEN3_DEFAULTS) | {"attention_bias": False}
    config_class.load_as_written(effective, inner, defaults, theta=1_000_000.0)
    effective.take("rope_is_neox_style", f"{inner}is_neox_style", default=True)
    require_window(effective)
    use_causality(effective, f"{inner}is_causal")
    if variant in _CAUSALITY_FROM_WINDOW_KEY and effective.values["is_causal"].key is None:
        key = "sliding_window_non_causal"
        flags = list(causal_layers(effective.value("layer_types"), not effective.get(key, True)))
        note = f"{key} is applied to full layers too"
        effective.set("is_causal", flags, key=key if effective.has(key) else None, note=note)


def _check_mask(effective: EffectiveConfig) -> None:
    effective.source = "v1/worker/gpu/spec_decode/utils.py"
    if effective.value("mask_token_id") is None:
        effective.stop(
            code="mask-missing",
            message="refuses a drafter without a mask id",
            fix="Set mask_token_id.",
        )


def _check_rope(effective: EffectiveConfig) -> None:
    effective.source = "model_executor/layers/rotary_embedding/mrope.py"
    section, head_dim = effective.value("mrope_section"), effective.value("head_dim")
    pairs = int((head_dim or 0) * (effective.value("partial_rotary_factor") or 1)) // 2
    if section and head_dim and sum(section) != pairs:
        effective.stop(
            code="rope-mrope",
            message=f"needs mrope_section to add up to {pairs}, not {sum(section)}",
            fix="Remove mrope_section and mrope_interleaved.",
        )


def _check_activation(effective: EffectiveConfig) -> None:
    effective.source = "model_executor/models/qwen3.py"
    if effective.value("hidden_act") not in ("silu", None):
        effective.stop(
            code="hidden-act-unusual",
            message="has only the silu activation for drafters",
            fix="Use another engine if the drafter was really trained with it.",
        )


VARIANTS = {
    "dflash": VariantSupport(("DFlashDraftModel",)),
    "dflash2": VariantSupport(
        ("DFlash2DraftModel", "DFlash2BeamDraftModel", "DFlash2RicursiveDraftModel"), _read_dflash2
    ),
    # vLLM puts "DFlash" before a name that lacks it.
    "laguna": VariantSupport(("DFlashLagunaForCausalLM", "LagunaForCausalLM"), _read_laguna),
    "mimo": VariantSupport(),
    "muse_glimmer": VariantSupport(
        ("DFlashMuseGlimmerAssistantModel", "MuseGlimmerAssistantModel")
    ),
    "dspark": dspark.SUPPORT,
}
