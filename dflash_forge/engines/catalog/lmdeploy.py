"""How LMDeploy's PyTorch engine reads a config, with `--speculative-algorithm dflash`."""

from __future__ import annotations

import re

from dflash_forge.config.model import SLIDING
from dflash_forge.engines import hf_config
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.setup import Setup


def read(effective: EffectiveConfig) -> None:
    effective.source = "pytorch/models/module_map.py"
    if effective.refuses_speculators_layout():
        return
    if other := re.search("DFlash2|DSpark|Domino", str(effective.architectures)):
        message = f"has no class for a {other[0]} drafter"
        effective.stop("engine-unsupported", message, "Serve it with SGLang.")
        return
    effective.require_architecture()
    hf_config.load_by_model_type(effective)
    effective.take_fields("parser")
    _read_taps(effective)
    _read_attention(effective)
    effective.take_fields("model")


def _read_taps(effective: EffectiveConfig) -> None:
    depth, target = effective.value("num_target_layers"), effective.target
    spaced = effective.spaced_taps(depth) or NoValue.UNKNOWN
    key = "dflash_config.target_layer_ids"
    effective.take("target_layer_ids", key, default=spaced, skip_null=True)
    effective.require_increasing_taps()
    if target and depth not in (None, target.num_hidden_layers):
        is_count = depth == len(effective.value("target_layer_ids") or ())
        effective.stop(
            "num-target-layers-is-tap-count" if is_count else "num-target-layers-mismatch",
            "refuses a num_target_layers that is not the target's",
            f"Set it to {target.num_hidden_layers}.",
        )
    elif depth:
        effective.require_taps_below(depth)


def _read_attention(effective: EffectiveConfig) -> None:
    def refuse(message: str) -> None:
        fix = "Use another engine if the drafter was trained so."
        effective.stop("engine-unsupported", message, fix)

    effective.require_layer_types()
    effective.require_window()
    effective.use_causality("dflash_config.causal", "causal")
    slides, get = [kind == SLIDING for kind in effective.value("layer_types")], effective.get
    window = get("use_sliding_window") and get("sliding_window")
    nested = get("dflash_config.swa_window_size", get("dflash_config.sliding_window"))
    if window and slides != effective.value("is_causal"):
        refuse("has, beside a window, only causal sliding layers and non-causal full ones")
    if get("dflash_config.use_swa", get("use_swa")) and not any(slides):
        refuse("refuses use_swa where layer_types lists no sliding layer")
    if nested and nested != window:
        refuse("refuses a window in dflash_config that is not the top-level one")
    if get("dflash_config.attention_sink_bias", get("add_swa_attention_sink_bias")):
        refuse("has no attention sinks in a drafter")


def unlisted_target_class(setup: Setup, classes: list[str]) -> str:
    names = setup.target.architectures if setup.target else ()
    return f"this one is {names[0]}" if names and set(classes).isdisjoint(names) else ""
