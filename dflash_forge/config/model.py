"""A config as its file states it, the same with every gap filled, and the way between them."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeVar

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.fields import CommonFields, Field, VariantKeys
from dflash_forge.config.rope import rope_faults
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.typed_json import jsonable

SLIDING = "sliding_attention"
FULL = "full_attention"

Origin = Literal["stated", "shape", "target", "default", "off"]
Taps = tuple[int, ...]
_Config = TypeVar("_Config", bound="_Values")
_GROUPS = ("shape", "target", "training", "saving")
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_REDUNDANT_WITH = {"draft_vocab_size": "vocab_size", "target_hidden_size": "hidden_size"}


def causal_layers(layer_types: Iterable[str], is_causal: bool | None) -> tuple[bool, ...]:
    """A stated value holds for every layer. Otherwise sliding layers are causal, and no others."""
    return tuple(kind == SLIDING if is_causal is None else is_causal for kind in layer_types)


def even_taps(depth: int, count: int, first: int = 1) -> Taps:
    """z-lab's rule: evenly from layer 1 to depth - 3. Ties round to even, as Python's do."""
    if count == 1:
        return (depth // 2,)
    return spread(first, depth - 3, count)


def spread(first: int, last: int, count: int) -> Taps:
    return tuple(round(first + i * (last - first) / (count - 1)) for i in range(count))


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


def value_faults(stated: StatedConfig) -> Iterator[tuple[str, str]]:
    """A field's name, and a sentence on what is wrong with it."""
    for name, value in stated.values.items():
        if bound := stated.table.fields[name].kind.broken_bound(value):
            yield name, f"{name} is {json.dumps(value)[:80]}; it must be {bound}"
            return  # the checks below compute with these values
    yield from rope_faults(stated)


def comparable(config: StatedConfig | ResolvedConfig) -> dict[str, Any]:
    """Every field as JSON, with switches that are off spelled out. None is "not stated"."""
    known = {**(config.variant_keys.defaults or {}), **config.values}
    if config.get("layer_types") and not config.overrides_causality:
        known["is_causal"] = None
    values = {name: one_spelling(config, name, known.get(name)) for name in config.table.fields}
    values["mrope_section"] = config.extras.get("rope_parameters", {}).get("mrope_section")
    return {"variant": config.variant and config.variant_keys.family, **values}


def one_spelling(config: StatedConfig | ResolvedConfig, name: str, value: Any) -> Any:
    value, field = jsonable(value), config.table.fields.get(name)
    if value is None or (name in _REDUNDANT_WITH and value == config.get(_REDUNDANT_WITH[name])):
        return field.off if field else None
    if name == "rope_scaling":
        return {key: item for key, item in value.items() if item != _YARN_DEFAULTS.get(key)}
    if name == "eos_token_id" and isinstance(value, list) and len(value) == 1:
        return value[0]
    return value


def same(a: Any, b: Any) -> bool:
    """Equal, up to the rounding of a float that was stored in 32 bits."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    numbers = all(isinstance(value, int | float) and abs(value) < 1e300 for value in (a, b))
    if numbers and (isinstance(a, float) or isinstance(b, float)):
        return math.isclose(a, b, rel_tol=1e-6)
    return bool(a == b)
