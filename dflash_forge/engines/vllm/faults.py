"""Faults of earlier vLLM releases. Each bound was checked in the released wheels around it."""

from __future__ import annotations

from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.engines.effective import EffectiveConfig
from dflash_forge.engines.engine import KnownFault
from dflash_forge.variants.dflash2 import DFLASH2_KEYS

_MODEL = "model_executor/models/qwen3_dflash.py"


def _no_dflash(effective: EffectiveConfig) -> None:
    effective.source = "model_executor/models/registry.py"
    effective.stop(
        code="engine-too-old",
        message="has no DFlash support; it came in 0.20.0",
        fix="Upgrade vLLM.",
    )


def _taps_one_early(effective: EffectiveConfig) -> None:
    """Ids that are stored as taps + 1 were always read correctly."""
    taps = effective.value("target_layer_ids")
    if not taps or effective.values["target_layer_ids"].key != "dflash_config.target_layer_ids":
        return
    effective.source = "v1/worker/gpu_model_runner.py"
    effective.revise("target_layer_ids", [tap - 1 for tap in taps], "read one layer early")
    effective.caution(
        code="engine-taps-early",
        message="reads every tap one layer early (PR 40727, fixed in 0.22.0)",
        fix="Upgrade vLLM, or add eagle_aux_hidden_state_layer_ids: "
        f"{[tap + 1 for tap in taps]} at the top level.",
    )


def _sliding_ignored(effective: EffectiveConfig) -> None:
    layer_types = effective.value("layer_types") or []
    if SLIDING not in layer_types:
        return
    effective.source = _MODEL
    effective.revise("layer_types", [FULL] * len(layer_types), "sliding layers are ignored")
    effective.revise("sliding_window", None, "sliding layers are ignored")
    effective.revise("is_causal", [False] * len(layer_types), "sliding layers are ignored")
    moot = ("sliding-window-off", "sliding-window-missing")
    effective.stops[:] = [stop for stop in effective.stops if stop.code not in moot]
    effective.caution(
        code="engine-sliding-ignored",
        message="runs sliding layers as full attention (PR 40898; 0.25.0 honours all-sliding "
        "drafters, 0.26.0 mixed ones too)",
        fix="Upgrade vLLM to 0.26.0 or later.",
    )


def _mixed_layers_refused(effective: EffectiveConfig) -> None:
    if len(set(effective.value("layer_types") or [])) > 1:
        effective.source = _MODEL
        effective.stop(
            code="engine-too-old",
            message="refuses a mix of sliding and full layers (PR 40898; accepted from 0.26.0)",
            fix="Upgrade vLLM to 0.26.0 or later.",
        )


def _no_dflash2(effective: EffectiveConfig) -> None:
    if effective.values.keys() >= set(DFLASH2_KEYS):
        effective.source = "model_executor/models/registry.py"
        effective.stop(
            code="engine-too-old",
            message="has no DFlash 2 support; it came in 0.28.0",
            fix="Upgrade vLLM to 0.28.0 or later.",
        )


KNOWN_FAULTS = (
    KnownFault("0", "0.20.0", _no_dflash),
    KnownFault("0.20.0", "0.22.0", _taps_one_early),
    KnownFault("0.20.0", "0.25.0", _sliding_ignored),
    KnownFault("0.25.0", "0.26.0", _mixed_layers_refused),
    KnownFault("0.20.0", "0.28.0", _no_dflash2),
)
