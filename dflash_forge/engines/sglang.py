"""SGLang, with `--speculative-algorithm DFLASH`."""

from __future__ import annotations

from dflash_forge.engines import config_class
from dflash_forge.engines.reading import (
    Blank,
    Config,
    Engine,
    Reading,
    capture_in_layer_order,
    plain_layer_types,
    refuse_speculators_layout,
    require_architecture,
    require_dflash2_keys,
    require_taps_below,
    require_window,
    use_causality,
)
from dflash_forge.spec.dialects import dialect_of
from dflash_forge.spec.model import DFLASH2_KEYS, SLIDING
from dflash_forge.spec.taps import even_taps
from dflash_forge.target.facts import TargetFacts

_MODEL = "srt/models/dflash.py"
_PARSER = "srt/speculative/dflash_utils.py"
_VARIANTS = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "DFlash2BeamDraftModel": "dflash2",
    "MiniMaxDFlash2DraftModel": "dflash2",
    "DFlash2DominoDraftModel": "domino",
    "DFlashLagunaForCausalLM": "laguna",
    "MuseGlimmerAssistantModel": "dflash",
}


def read(config: Config, target: TargetFacts | None) -> Reading:
    reading = Reading(config, _MODEL)
    if any("DSpark" in name for name in config.get("architectures") or []):
        reading.caution(
            code="engine-not-verified",
            message="runs DSpark drafters under an algorithm whose rules are not recorded here",
            fix="Measure the server with `dflash-forge probe`.",
        )
        return reading
    if dialect_of(config) == "speculators":
        return refuse_speculators_layout(reading)
    architecture = require_architecture(reading, _VARIANTS)
    variant = _VARIANTS[architecture] if architecture else Blank.UNKNOWN
    if reading.get("dflash_config.projector_type") == "domino":
        variant = "domino"
    reading.use("variant", variant, key="architectures")
    config_class.load_by_model_type(reading)

    reading.source = _PARSER
    reading.take_nested_first("block_size", 16)
    reading.take("attention_sink_bias", "dflash_config.attention_sink_bias", default=False)
    reading.take("attention_value_scale", "dflash_config.attention_value_scale")
    if variant == "dflash2":
        require_dflash2_keys(reading, "dflash_config.")
        reading.take("output_multiplier", "dflash_config.output_multiplier", default=1.0)
        reading.take("final_logit_softcapping", "dflash_config.final_logit_softcapping")
    _read_taps(reading, target)
    _read_mask(reading, target)
    _read_attention(reading)
    _read_rope(reading)
    return reading


def _read_taps(reading: Reading, target: TargetFacts | None) -> None:
    stated_depth = reading.take_nested_first("num_target_layers", Blank.UNUSED)
    if reading.take_nested_first("target_layer_ids") is None:
        layers = reading.value("num_hidden_layers")
        spaced = list(even_taps(target.num_hidden_layers, layers)) if target and layers else None
        reading.use("target_layer_ids", spaced or Blank.ELSEWHERE, note="evenly spaced")
        return
    if target:
        require_taps_below(reading, target.num_hidden_layers, lowest=0)
    if isinstance(stated_depth, int) and not any(
        s.code == "tap-out-of-range" for s in reading.stops
    ):
        _require_taps_below_stated_depth(reading, stated_depth)
    if target and (target.model_type or "").startswith("qwen3_5"):
        _refuse_last_layer(reading, target)
    reading.source = "srt/models/qwen2.py"
    capture_in_layer_order(reading)


def _require_taps_below_stated_depth(reading: Reading, depth: int) -> None:
    taps = reading.value("target_layer_ids")
    if depth == len(taps) and depth <= max(taps):
        reading.stop(
            code="num-target-layers-is-tap-count",
            message=f"checks the taps against num_target_layers, which is {depth}",
            fix="Set num_target_layers to the target's number of layers.",
        )
    else:
        require_taps_below(reading, depth, lowest=0)


def _refuse_last_layer(reading: Reading, target: TargetFacts) -> None:
    if target.num_hidden_layers - 1 in reading.value("target_layer_ids"):
        reading.source = "srt/models/qwen3_5.py"
        reading.stop(
            code="tap-last-layer",
            message="marks the layer after each tap, and this target has none after its last",
            fix="Use another engine if the drafter was really trained on that layer.",
        )


def _read_mask(reading: Reading, target: TargetFacts | None) -> None:
    reading.source = "srt/speculative/dflash_worker_v2.py"
    mask = reading.take_nested_first("mask_token_id")
    if mask is None:
        token = reading.get("dflash_config.mask_token") or reading.get("mask_token") or "<|MASK|>"
        note = f"the id of {token}, which is added to the tokenizer if unknown"
        reading.use("mask_token_id", Blank.ELSEWHERE, note=note)
    elif mask < 0 or (target and mask >= target.vocab_size):
        reading.stop(
            code="mask-out-of-range",
            message=f"refuses mask id {mask}, which is outside the target's vocabulary",
            fix="Use the mask id that the drafter was trained with.",
        )


def _read_attention(reading: Reading) -> None:
    reading.source = _MODEL
    layer_types = reading.value("layer_types")
    if layer_types != plain_layer_types(layer_types):
        reading.stop(
            code="layer-types-foreign",
            message="knows only full_attention and sliding_attention layers",
            fix="Use those two types.",
        )
    if reading.value("hidden_act") not in ("silu", "swigluoai", None):
        reading.stop(
            code="hidden-act-unusual",
            message=f"has no {reading.value('hidden_act')} activation for drafters",
            fix="Use another engine if the drafter was really trained with it.",
        )
    use_causality(reading, "is_causal", causal_by_default=[SLIDING])
    reading.source = _PARSER
    if (
        reading.value("sliding_window") is None
        and reading.get("dflash_config.use_swa")
        and "DFlashDraftModel" in (reading.get("architectures") or [])
    ):
        reading.take("sliding_window", "dflash_config.swa_window_size")
    require_window(reading)


def _read_rope(reading: Reading) -> None:
    reading.source = _MODEL
    reading.take("rope_is_neox_style", "rope_is_neox_style", "is_neox_style", default=True)
    # Unlike vLLM, it does not look for the factor inside rope_parameters. The transformers that
    # it pins, 5.19.0, leaves a top-level factor in place; 5.25.0 and later move it.
    reading.take("partial_rotary_factor", "partial_rotary_factor", default=1.0)


ENGINE = Engine(
    name="sglang",
    title="SGLang",
    version="1.0.1",
    read=read,
    casts=frozenset(
        {
            *DFLASH2_KEYS,
            "block_size",
            "final_logit_softcapping",
            "num_target_layers",
            "output_multiplier",
            "partial_rotary_factor",
            "target_layer_ids",
        }
    ),
)
