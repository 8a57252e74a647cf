"""Faults of earlier vLLM releases. Each bound was checked in the released wheels around it."""

from __future__ import annotations

from dflash_forge.engines.reading import KnownFault, Reading
from dflash_forge.spec.model import FULL, SLIDING

_MODEL = "model_executor/models/qwen3_dflash.py"


def _no_dflash(reading: Reading) -> None:
    reading.source = "model_executor/models/registry.py"
    reading.stop(
        code="engine-too-old",
        message="has no DFlash support; it came in 0.20.0",
        fix="Upgrade vLLM.",
    )


def _taps_one_early(reading: Reading) -> None:
    """Ids that are stored as taps + 1 were always read correctly."""
    taps = reading.value("target_layer_ids")
    if not taps or reading.uses["target_layer_ids"].key != "dflash_config.target_layer_ids":
        return
    reading.source = "v1/worker/gpu_model_runner.py"
    reading.revise("target_layer_ids", [tap - 1 for tap in taps], "read one layer early")
    reading.caution(
        code="engine-taps-early",
        message="reads every tap one layer early (PR 40727, fixed in 0.22.0)",
        fix="Upgrade vLLM, or add eagle_aux_hidden_state_layer_ids: "
        f"{[tap + 1 for tap in taps]} at the top level.",
    )


def _sliding_ignored(reading: Reading) -> None:
    layer_types = reading.value("layer_types") or []
    if SLIDING not in layer_types:
        return
    reading.source = _MODEL
    reading.revise("layer_types", [FULL] * len(layer_types), "sliding layers are ignored")
    reading.revise("sliding_window", None, "sliding layers are ignored")
    reading.revise("is_causal", [False] * len(layer_types), "sliding layers are ignored")
    reading.stops[:] = [stop for stop in reading.stops if not stop.code.startswith("sliding-")]
    reading.caution(
        code="engine-sliding-ignored",
        message="runs sliding layers as full attention (PR 40898; 0.25.0 honours all-sliding "
        "drafters, 0.26.0 mixed ones too)",
        fix="Upgrade vLLM to 0.26.0 or later.",
    )


def _mixed_layers_refused(reading: Reading) -> None:
    if len(set(reading.value("layer_types") or [])) > 1:
        reading.source = _MODEL
        reading.stop(
            code="engine-too-old",
            message="refuses a mix of sliding and full layers (PR 40898; accepted from 0.26.0)",
            fix="Upgrade vLLM to 0.26.0 or later.",
        )


def _no_dflash2(reading: Reading) -> None:
    if reading.value("variant") == "dflash2":
        reading.source = "model_executor/models/registry.py"
        reading.stop(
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
