"""LMDeploy, with `--speculative-algorithm dflash`."""

from __future__ import annotations

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.model import SLIDING
from dflash_forge.config.taps import even_taps
from dflash_forge.engines import config_class
from dflash_forge.engines.effective import (
    Config,
    EffectiveConfig,
    NoValue,
    VariantSupport,
    refuse_speculators_layout,
    require_architecture,
    require_taps_below,
    require_window,
    use_causality,
)
from dflash_forge.engines.strict_rules import (
    require_increasing_taps,
    require_key,
    require_layer_types,
)
from dflash_forge.targets.facts import TargetFacts

MODEL = "pytorch/models/qwen3_dflash.py"
_PARSER = "pytorch/spec_decode/dflash_utils.py"

VARIANTS = {"dflash": VariantSupport(("DFlashDraftModel",))}


def read(config: Config, target: TargetFacts | None) -> EffectiveConfig:
    effective = EffectiveConfig(config, "pytorch/models/module_map.py")
    if dialect_of(config) == "speculators":
        return refuse_speculators_layout(effective)
    if "DFlash2DraftModel" in (effective.get("architectures") or ()):
        effective.stop(code="engine-unsupported", message="has no DFlash 2", fix="Use vLLM.")
        return effective
    require_architecture(effective, VARIANTS)
    config_class.load_by_model_type(effective)

    effective.source = _PARSER
    require_key(effective, "dflash_config.block_size", "block-size-missing")
    require_key(effective, "dflash_config.mask_token_id", "mask-missing")
    _read_taps(effective, target)
    _read_attention(effective)

    effective.source = MODEL
    effective.set("hidden_act", "silu")
    effective.take("target_hidden_size", "target_hidden_size")
    return effective


def _read_taps(effective: EffectiveConfig, target: TargetFacts | None) -> None:
    depth = require_key(effective, "num_target_layers", "num-target-layers-missing")
    layers = effective.value("num_hidden_layers")
    spaced = list(even_taps(depth, layers)) if depth and layers else NoValue.UNKNOWN
    key = "dflash_config.target_layer_ids"
    effective.take("target_layer_ids", key, default=spaced, skip_null=True)
    require_increasing_taps(effective)
    if target and depth not in (None, target.num_hidden_layers):
        is_count = depth == len(effective.value("target_layer_ids") or ())
        effective.stop(
            code="num-target-layers-is-tap-count" if is_count else "num-target-layers-mismatch",
            message="refuses a num_target_layers that is not the target's",
            fix=f"Set it to {target.num_hidden_layers}.",
        )
    elif depth:
        require_taps_below(effective, depth, lowest=0)


def _read_attention(effective: EffectiveConfig) -> None:
    require_layer_types(effective)
    require_window(effective)
    use_causality(effective, "dflash_config.causal", "causal")
    kinds, get = effective.value("layer_types"), effective.get
    window = get("dflash_config.swa_window_size", get("dflash_config.sliding_window"))
    own_window = get("use_sliding_window") and get("sliding_window")
    layers = zip(kinds, effective.value("is_causal"), strict=True)
    for is_refused, what in (
        (
            own_window and any((kind == SLIDING) != causal for kind, causal in layers),
            "has, beside a window, only causal sliding layers and non-causal full ones",
        ),
        (
            get("dflash_config.use_swa", get("use_swa")) and SLIDING not in kinds,
            "refuses use_swa where layer_types lists no sliding layer",
        ),
        (
            window and window != own_window,
            "refuses a window in dflash_config that is not the top-level one",
        ),
        (
            get("dflash_config.attention_sink_bias", get("add_swa_attention_sink_bias")),
            "has no attention sinks in a drafter",
        ),
    ):
        if is_refused:
            fix = "Use another engine if the drafter was trained so."
            effective.stop(code="engine-unsupported", message=what, fix=fix)
