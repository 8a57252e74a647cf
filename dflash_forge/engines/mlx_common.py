"""What the two MLX loaders share: raw JSON, mlx-lm's RoPE, and strict loading of weights."""

from __future__ import annotations

from typing import Any

from dflash_forge.engines import common_faults as common
from dflash_forge.engines import loading
from dflash_forge.engines.effective import EffectiveConfig
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.strict_rules import no_place_for

_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "type", "mrope_section", "mrope_interleaved")
_SCALINGS = ("linear", "llama3", "yarn", "longrope", "proportional")


def use_rope_scaling(effective: EffectiveConfig, group: str, *, also: tuple[str, ...] = ()) -> None:
    """`group` is the key of the object that MLX is given; `also` names further types it has."""
    parameters: dict[str, Any] = effective.get(group) or {}
    kind = parameters.get("type") or parameters.get("rope_type", "default")
    if kind in ("default", "mrope"):
        effective.set("rope_scaling", None)
        return
    scaling = {key: value for key, value in parameters.items() if key not in _NOT_SCALING}
    effective.set("rope_scaling", scaling | {"rope_type": kind}, key=group)
    if kind not in (*_SCALINGS, *also):
        message = f"has no RoPE of type {kind}"
        effective.stop(code="engine-unsupported", message=message, fix="Use another engine.")


def strict_loading(*, source: str, optional: tuple[str, ...] = ()) -> tuple[KnownFault, ...]:
    """`optional` names the parts of tensor names that this loader has a place for."""

    parts = {"embed_tokens", "lm_head", "d2t", "t2d", "bias", "attention_sink_bias"}
    return (
        *loading.globbed_files(source=source)[:2],
        no_place_for(parts.difference(optional), source=source),
        common.mask_file_ignored(source=source),
    )
