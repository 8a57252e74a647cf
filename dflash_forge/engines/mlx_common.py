"""What the two MLX loaders share: raw JSON, mlx-lm's RoPE, and strict loading of weights."""

from __future__ import annotations

from typing import Any

from dflash_forge.engines import common_faults as common
from dflash_forge.engines import loading
from dflash_forge.engines.effective import EffectiveConfig
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup
from dflash_forge.findings import listed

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

    def homeless(setup: Setup) -> str:
        if not (setup.weights and setup.anatomy):
            return ""
        unknown = {*setup.anatomy.ignored, *setup.anatomy.unknown}
        parts = {"embed_tokens", "lm_head", "d2t", "t2d", "bias", "attention_sink_bias"}
        extra = parts.difference(optional)
        tensors = setup.weights.checkpoint.tensors
        return listed([name for name in tensors if name in unknown or extra & {*name.split(".")}])

    return (
        *loading.globbed_files(source=source)[:2],
        KnownFault(
            code="engine-tensor-names",
            effect="stops",
            does="raises on tensors that its drafter class has no parameter for",
            source=source,
            holds=homeless,
            fix="Save the drafter without them if they are copies or unused; else use vLLM.",
        ),
        common.mask_file_ignored(source=source),
    )
