"""vLLM, with `"method": "dflash"` (or `"dspark"` for that variant)."""

from __future__ import annotations

from dflash_forge.engines import config_class
from dflash_forge.engines.reading import (
    Blank,
    Config,
    Engine,
    Reading,
    capture_in_layer_order,
    plain_layer_types,
    require_architecture,
    require_dflash2_keys,
    require_taps_below,
    require_window,
    use_causality,
)
from dflash_forge.engines.vllm_history import KNOWN_FAULTS
from dflash_forge.spec.dialects import dialect_of
from dflash_forge.spec.model import DFLASH2_KEYS, SLIDING
from dflash_forge.target.facts import TargetFacts

_MODEL = "model_executor/models/qwen3_dflash.py"
_VARIANTS = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "DFlash2BeamDraftModel": "dflash2",
    "DFlash2RicursiveDraftModel": "dflash2",
    "DFlashLagunaForCausalLM": "laguna",
    "LagunaForCausalLM": "laguna",  # vLLM puts "DFlash" before a name that lacks it
    "DFlashMuseGlimmerAssistantModel": "dflash",
    "MuseGlimmerAssistantModel": "dflash",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
}
_SPECULATORS_KEYS = (
    "aux_hidden_state_layer_ids",
    "mask_token_id",
    "speculators_config.proposal_methods",
    "speculators_config.verifier.name_or_path",
    "transformer_layer_config",
)


def read(config: Config, target: TargetFacts | None) -> Reading:
    reading = Reading(config)
    if dialect_of(config) == "speculators":
        _read_speculators_layout(reading)
    else:
        _read_zlab_layout(reading, target)

    reading.source = _MODEL
    reading.use("block_size", Blank.UNUSED, note="pass num_speculative_tokens at launch")
    reading.use("num_target_layers", Blank.UNUSED)
    reading.take("draft_vocab_size", "draft_vocab_size", skip_null=True)
    reading.take("target_hidden_size", "target_hidden_size", skip_null=True)
    if target:
        require_taps_below(reading, target.num_hidden_layers, lowest=-1)
    reading.source = "model_executor/models/interfaces.py"
    capture_in_layer_order(reading)
    _check_mask(reading)
    _check_rope(reading)
    _check_activation(reading)
    return reading


def _read_zlab_layout(reading: Reading, target: TargetFacts | None) -> None:
    reading.source = "model_executor/models/registry.py"
    architecture = require_architecture(reading, _VARIANTS)
    variant = _VARIANTS[architecture] if architecture else Blank.UNKNOWN
    reading.use("variant", variant, key="architectures")
    config_class.load_by_model_type(reading)
    _read_taps(reading, target)
    _read_anchor(reading)

    reading.source = _MODEL
    reading.take_nested_first("mask_token_id")
    reading.take("rope_is_neox_style", "is_neox_style", default=True)
    sink_keys = ("dflash_config.attention_sink_bias", "add_swa_attention_sink_bias")
    reading.take("attention_sink_bias", *sink_keys, default=False)
    reading.take("attention_value_scale", "dflash_config.attention_value_scale")
    _read_attention(reading)

    if variant == "dflash2":
        reading.source = "model_executor/models/qwen3_dflash2.py"
        require_dflash2_keys(reading, "dflash_config.")
        for name in ("input_embedding_scale", "output_multiplier"):
            reading.take(name, f"dflash_config.{name}", default=1.0)
        reading.take("final_logit_softcapping", "dflash_config.final_logit_softcapping")
    if variant == "laguna" and len(set(reading.value("layer_types"))) > 1:
        reading.source = "model_executor/models/laguna_dflash.py"
        reading.stop(
            code="engine-unsupported",
            message="needs every layer of a Laguna drafter to have the same type",
            fix="Check layer_types against the drafter's training config.",
        )


def _read_taps(reading: Reading, target: TargetFacts | None) -> None:
    reading.source = "v1/worker/gpu/spec_decode/eagle/eagle3_utils.py"
    offsets = {
        "eagle_aux_hidden_state_layer_ids": 1,
        "dflash_config.target_layer_ids": 0,
        "dspark_target_layer_ids": 0,
        "target_layer_ids": 0,
    }
    for key, offset in offsets.items():
        if ids := reading.get(key):
            reading.use("target_layer_ids", [layer - offset for layer in ids], key=key)
            return
    depth = target.num_hidden_layers if target else None
    usual = [1, depth // 2 - 1, depth - 4] if depth else Blank.ELSEWHERE
    reading.use("target_layer_ids", usual, note="the usual EAGLE-3 layers of a target")
    if reading.value("num_hidden_layers") != 3:
        reading.stop(
            code="taps-missing",
            message="sizes fc for one tap per drafter layer, then feeds it EAGLE-3's three",
            fix="Set dflash_config.target_layer_ids.",
        )


def _read_anchor(reading: Reading) -> None:
    if reading.value("variant") == "dspark":
        reading.source = "v1/worker/gpu/spec_decode/dspark/config.py"
        reading.take("sample_from_anchor", "sample_from_anchor", default=True)
        return
    reading.source = "v1/worker/gpu/spec_decode/dflash/config.py"
    keys = ("dflash_config.sample_from_anchor", "sample_from_anchor")
    reading.take("sample_from_anchor", *keys, default=False, skip_null=True)
    if {reading.get(key) for key in keys} == {True, False}:
        reading.stop(
            code="config-conflict",
            message="refuses two different values of sample_from_anchor",
            fix="Keep one of them.",
        )


def _read_attention(reading: Reading) -> None:
    # Causality follows the listed types, even where use_swa then makes every layer slide.
    use_causality(reading, "is_causal", "dflash_config.causal", causal_by_default=[SLIDING])
    listed = reading.value("layer_types")
    if reading.get("dflash_config.use_swa") and SLIDING not in listed:
        reading.use("layer_types", [SLIDING] * len(listed), key="dflash_config.use_swa")
    elif listed != plain_layer_types(listed):
        reading.revise("layer_types", plain_layer_types(listed))
    if reading.has("dflash_config.swa_window_size"):
        reading.take("sliding_window", "dflash_config.swa_window_size")
    require_window(reading)


def _read_speculators_layout(reading: Reading) -> None:
    reading.source = "transformers_utils/configs/speculators/algos.py"
    for key in _SPECULATORS_KEYS:
        if not reading.has(key):
            reading.stop(
                code="config-key-missing",
                message=f"needs {key} in the speculators layout",
                fix="Write a whole config with `dflash-forge export`.",
            )
    variant = reading.take("variant", "speculators_model_type")
    if ids := reading.take("target_layer_ids", "aux_hidden_state_layer_ids"):
        reading.revise("target_layer_ids", [layer - 1 for layer in ids])
    reading.take("mask_token_id", "mask_token_id")
    reading.take("sample_from_anchor", "sample_from_anchor", default=False)
    if variant == "dflash2":
        require_dflash2_keys(reading, "")

    # The inner object is copied as it stands: no config class fills or clears anything.
    inner = "transformer_layer_config."
    defaults = dict.fromkeys(config_class.QWEN3_DEFAULTS) | {"attention_bias": False}
    config_class.load_as_written(reading, inner, defaults, theta=1_000_000.0)
    reading.take("rope_is_neox_style", f"{inner}is_neox_style", default=True)
    require_window(reading)
    use_causality(reading, f"{inner}is_causal", causal_by_default=[SLIDING])
    if variant != "dspark" and reading.uses["is_causal"].key is None:
        key = "sliding_window_non_causal"
        flags = [not reading.get(key, True)] * len(reading.value("layer_types"))
        note = f"{key} is applied to full layers too"
        reading.use("is_causal", flags, key=key if reading.has(key) else None, note=note)


def _check_mask(reading: Reading) -> None:
    reading.source = "v1/worker/gpu/spec_decode/utils.py"
    if reading.value("mask_token_id") is None:
        reading.stop(
            code="mask-missing",
            message="refuses a drafter without a mask id",
            fix="Set mask_token_id.",
        )


def _check_rope(reading: Reading) -> None:
    reading.source = "model_executor/layers/rotary_embedding/mrope.py"
    section, head_dim = reading.value("mrope_section"), reading.value("head_dim")
    pairs = int((head_dim or 0) * (reading.value("partial_rotary_factor") or 1)) // 2
    if section and head_dim and sum(section) != pairs:
        reading.stop(
            code="rope-mrope",
            message=f"needs mrope_section to add up to {pairs}, not {sum(section)}",
            fix="Remove mrope_section and mrope_interleaved.",
        )


def _check_activation(reading: Reading) -> None:
    reading.source = "model_executor/models/qwen3.py"
    if reading.value("hidden_act") not in ("silu", None):
        reading.stop(
            code="hidden-act-unusual",
            message="has only the silu activation for drafters",
            fix="Use another engine if the drafter was really trained with it.",
        )


ENGINE = Engine(
    name="vllm",
    title="vLLM",
    version="0.35.0",
    read=read,
    casts=frozenset(
        {
            *DFLASH2_KEYS,
            "final_logit_softcapping",
            "input_embedding_scale",
            "mask_token_id",
            "output_multiplier",
        }
    ),
    known_faults=KNOWN_FAULTS,
)
