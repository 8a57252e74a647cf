"""The one way from what a config states to what it means."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.model import Origin, ResolvedConfig, StatedConfig


class TargetSizes(Protocol):
    @property
    def vocab_size(self) -> int: ...
    @property
    def num_hidden_layers(self) -> int: ...


def resolve(
    stated: StatedConfig,
    weights: Anatomy | None = None,
    target: TargetSizes | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> ResolvedConfig:
    """A stated value is never changed. A gap takes the first of the others that knows it.

    `defaults` are what one engine uses for the keys that this config leaves out.
    """
    from_target = target and {
        "vocab_size": target.vocab_size,
        "num_target_layers": target.num_hidden_layers,
    }
    sources: dict[Origin, Mapping[str, Any]] = {
        "stated": stated.values,
        "shape": weights.config_values if weights else {},
        "target": from_target or {},
        "default": {**(stated.variant_keys.defaults or {}), **(defaults or {})},
    }
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    for name, field in stated.table.fields.items():
        origin: Origin = next((at for at, known in sources.items() if name in known), "off")
        value = sources.get(origin, {}).get(name)
        if value is None or (origin == "default" and value == field.off):
            value, origin = field.off, "off"
        values[name], origins[name] = value, origin
    variant = stated.variant
    if weights and variant in (None, stated.table.keys_of(weights.variant).base):
        # Where a relative has a class name of its own, the file's name for it is kept.
        named = variant and stated.table.keys_of(weights.variant).architecture_part
        variant = variant if named else weights.variant
    if weights and stated.is_headless and weights.variant == stated.table.keys_of(None).name:
        # Of the variant only the anchor's slot is left, and that is a field of DFlash's too.
        variant = weights.variant
        for own in stated.variant_keys.fields:
            values[own.name], origins[own.name] = own.off, "off"
    return ResolvedConfig(stated.table, variant, values, stated.extras, origins)
