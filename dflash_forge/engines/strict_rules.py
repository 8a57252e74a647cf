"""Rules of the loaders that index a config, or check it, where others fall back."""

from __future__ import annotations

from typing import Any

from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.core.findings import listed
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup


def require_key(effective: EffectiveConfig, path: str, code: str) -> Any:
    """Take a field from its one place. `code` is the fault that it is, if it is nowhere."""
    name = path.rpartition(".")[2]
    if effective.get(path) is not None:
        return effective.take(name, path)
    other = name if "." in path else f"dflash_config.{name}"
    if effective.get(other) is None:
        effective.stop(code=code, message=f"needs {path}", fix=f"Set {path}.")
    else:
        effective.stop(
            code="block-size-one-place" if name == "block_size" else "config-key-misplaced",
            message=f"needs {path}, and does not look at {other}",
            fix=f"Copy it to {path}, or write a folder with `dflash-forge export`.",
        )
    effective.set(name, NoValue.UNKNOWN)
    return None


def require_layer_types(effective: EffectiveConfig) -> None:
    kinds, layers = effective.value("layer_types") or [], effective.value("num_hidden_layers")
    if layers and len(kinds) != layers:
        effective.stop(
            code="layer-types-length",
            message=f"refuses {len(kinds)} layer_types for {layers} layers",
            fix="List one type per drafter layer.",
        )
    if foreign := sorted(set(kinds) - {FULL, SLIDING}):
        effective.stop(
            code="layer-types-foreign",
            message=f"refuses layers of type {foreign[0]}",
            fix="Use full_attention and sliding_attention only.",
        )


def require_increasing_taps(effective: EffectiveConfig) -> None:
    taps = effective.value("target_layer_ids") or []
    if taps != sorted(set(taps)):
        effective.stop(
            code="taps-duplicate" if len(set(taps)) < len(taps) else "taps-unsorted",
            message="refuses taps that do not increase",
            fix="List each tap once, lowest first, if that is the order from training.",
        )


def no_place_for(parts: set[str], *, source: str, skipped: str = "") -> KnownFault:
    """Beside training-only and unknown tensors, it raises on those with one of these in a name."""

    def homeless(setup: Setup) -> str | bool:
        if not (setup.weights and setup.anatomy):
            return False
        names = [
            name
            for name in setup.weights.checkpoint.tensors
            if (name in setup.anatomy.ignored or parts.intersection(name.split(".")))
            and skipped not in name.split(".")
        ]
        return listed(names) or any(f.code == "tensor-unknown" for f in setup.anatomy.findings)

    return KnownFault(
        code="engine-tensor-names",
        effect="stops",
        does="raises on tensors that its drafter class has no parameter for",
        source=source,
        holds=homeless,
        fix="Save the drafter without them if they are copies or unused; else use vLLM.",
    )
