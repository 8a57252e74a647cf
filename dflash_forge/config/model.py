"""A config as its file states it, and the same with every gap filled."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from dflash_forge.config.field import Field, VariantKeys
from dflash_forge.config.fields import CommonFields
from dflash_forge.core.findings import ForgeError

SLIDING = "sliding_attention"
FULL = "full_attention"

Origin = Literal["stated", "shape", "target", "default", "off"]
_Config = TypeVar("_Config", bound="_Values")
_GROUPS = ("shape", "target", "training", "saving")


def causal_layers(layer_types: Iterable[str], is_causal: bool | None) -> tuple[bool, ...]:
    """A stated value holds for every layer. Otherwise sliding layers are causal, and no others."""
    return tuple(kind == SLIDING if is_causal is None else is_causal for kind in layer_types)


class FieldTable:
    """The common fields and the variants' own. Of two variants that fit, the first wins."""

    def __init__(self, variants: Sequence[VariantKeys]) -> None:
        self.variants = variants
        entries = [each for each in vars(CommonFields).values() if isinstance(each, Field)]
        entries += [each for variant in variants for each in variant.fields]
        entries.sort(key=lambda each: _GROUPS.index(each.fixed_by))
        self.fields: dict[str, Field[Any]] = {each.name: each for each in entries}
        self.variant_fields = {each.name for variant in variants for each in variant.fields}

    def keys_of(self, variant: str | None) -> VariantKeys:
        name = variant or "dflash"
        return next((each for each in self.variants if each.name == name), VariantKeys(name=name))

    def fixed_by(self, group: str) -> tuple[str, ...]:
        return tuple(name for name, field in self.fields.items() if field.fixed_by == group)

    def stated(self, variant: str | None = None, **values: Any) -> StatedConfig:
        return StatedConfig(self, variant, {}, {}).replace(**values)


@dataclass(frozen=True)
class _Values(CommonFields):
    table: FieldTable
    variant: str | None
    values: dict[str, Any]  # by flat name
    # Keys that no field explains, nested as in the file, so that they survive a rewrite.
    extras: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name)

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def replace(self: _Config, **changes: Any) -> _Config:
        """A copy with another `variant`, `extras` or fields. None takes a field out."""
        own = {name: changes.pop(name) for name in ("variant", "extras") if name in changes}
        if unknown := changes.keys() - self.table.fields.keys():
            raise TypeError(f"not config fields: {sorted(unknown)}")
        return replace(self._with_values(changes), **own)

    def _with_values(self: _Config, changes: dict[str, Any]) -> _Config:
        merged = self.values | changes
        return replace(self, values={k: v for k, v in merged.items() if v is not None})

    @property
    def variant_keys(self) -> VariantKeys:
        return self.table.keys_of(self.variant)

    @property
    def slides(self) -> bool:
        return SLIDING in (self.get("layer_types") or ())

    @property
    def causal(self) -> tuple[bool, ...]:
        return causal_layers(self.get("layer_types") or (), self.get("is_causal"))

    @property
    def overrides_causality(self) -> bool:
        return self.causal != causal_layers(self.get("layer_types") or (), None)

    @property
    def is_headless(self) -> bool:
        key = self.variant_keys.head_size_key
        return key is not None and self.get(key) == 0

    @property
    def drafts_per_step(self) -> int:
        """A block begins with the anchor, a known token whose slot usually drafts nothing."""
        block: int = self["block_size"]
        return block - 1 + bool(self.sample_from_anchor and self.variant_keys.anchor_adds_draft)


@dataclass(frozen=True)
class StatedConfig(_Values):
    """What a file says, in any dialect. A field that it leaves out reads as None."""


@dataclass(frozen=True)
class ResolvedConfig(_Values):
    """What a config means. Reading a field that nothing could settle raises; see `missing`."""

    origins: dict[str, Origin]

    def __getitem__(self, name: str) -> Any:
        if name not in self.values or (self.values[name] is None and name in self.missing):
            raise ForgeError(
                "config-key-missing",
                f"The drafter's config does not give {name}, and there is no default for it.",
                "Add it, or write a whole config with `dflash-forge infer-config`.",
            )
        return self.values[name]

    def _with_values(self, changes: dict[str, Any]) -> ResolvedConfig:
        values, origins = dict(self.values), dict(self.origins)
        for name, value in changes.items():
            values[name] = self.table.fields[name].off if value is None else value
            origins[name] = "off" if value is None else "stated"
        return replace(self, values=values, origins=origins)

    @property
    def missing(self) -> tuple[str, ...]:
        own = {field.name for field in self.variant_keys.fields}
        return tuple(
            name
            for name, field in self.table.fields.items()
            if self.values.get(name) is None
            and (name in own or name not in self.table.variant_fields)
            and (self.slides if name == "sliding_window" else not (field.switch or field.optional))
        )

    @property
    def defaulted(self) -> dict[str, Any]:
        """The values that only an engine's default gives."""
        return {name: self.values[name] for name, at in self.origins.items() if at == "default"}

    def as_stated(self) -> StatedConfig:
        """A config that leaves nothing to an engine, but for features that are off."""
        values = {name: self.values[name] for name, at in self.origins.items() if at != "off"}
        return self.table.stated(self.variant, extras=self.extras, **values)
