"""The config as one engine ends up with it, and the rules that engines share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from dflash_forge.config.model import FULL, SLIDING, causal_layers
from dflash_forge.drafters.dflash2 import DFLASH2_KEYS
from dflash_forge.drafters.registry import variant_named

Config = dict[str, Any]


class NoValue(Enum):
    """Stands where an engine has no value to show."""

    ABSENT = "absent"  # the key is not in the file
    UNUSED = "unused"  # the engine has no need of the field
    ELSEWHERE = "elsewhere"  # the engine takes it from the target, which is not at hand
    UNKNOWN = "unknown"  # the rules cannot tell


def lookup(config: Config, path: str, default: Any = None) -> Any:
    """The value at a dotted path."""
    value: Any = config
    for key in path.split("."):
        if not isinstance(value, dict) or key not in value:
            return default
        value = value[key]
    return value


@dataclass(frozen=True)
class EffectiveValue:
    """The value that an engine ends up with for one field."""

    value: Any
    key: str | None  # dotted path of the key it came from; None if the engine supplied it
    source: str
    note: str = ""


@dataclass(frozen=True)
class EngineIssue:
    """Something an engine does. `code` is that of the config fault behind it, if there is one."""

    code: str
    message: str  # continues a sentence that starts with the engine's name
    fix: str
    source: str


@dataclass
class EffectiveConfig:
    """What one engine makes of one config. Rules fill it in, in the engine's own order."""

    config: Config
    source: str = ""  # the file that the next rules were read from
    values: dict[str, EffectiveValue] = field(default_factory=dict)
    stops: list[EngineIssue] = field(default_factory=list)
    cautions: list[EngineIssue] = field(default_factory=list)

    def get(self, path: str, default: Any = None) -> Any:
        return lookup(self.config, path, default)

    def has(self, path: str) -> bool:
        return self.get(path, NoValue.ABSENT) is not NoValue.ABSENT

    def take(self, name: str, *paths: str, default: Any = None, skip_null: bool = False) -> Any:
        """Use the first of `paths` that is present; as with `dict.get`, a null one counts."""
        for path in paths:
            if self.get(path) is not None or (self.has(path) and not skip_null):
                return self.set(name, self.get(path), key=path)
        return self.set(name, default)

    def take_nested_first(self, name: str, default: Any = None) -> Any:
        return self.take(name, f"dflash_config.{name}", name, default=default)

    def set(self, name: str, value: Any, *, key: str | None = None, note: str = "") -> Any:
        self.values[name] = EffectiveValue(value, key, self.source, note)
        return value

    def revise(self, name: str, value: Any, note: str = "") -> Any:
        """Change a value, but remember the key that it came from."""
        return self.set(name, value, key=self.values[name].key, note=note)

    def value(self, name: str) -> Any:
        """The value so far; None if there is none to compute with."""
        use = self.values.get(name)
        return None if use is None or isinstance(use.value, NoValue) else use.value

    def defaults(self) -> dict[str, Any]:
        """What the engine supplies for keys that the file leaves out."""
        supplied = {name: self.value(name) for name, each in self.values.items() if not each.key}
        supplied.pop("is_causal", None)  # one flag per layer, which follows from layer_types
        return {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in supplied.items()
            if value is not None
        }

    def stop(self, *, code: str, message: str, fix: str) -> None:
        self.stops.append(EngineIssue(code, message, fix, self.source))

    def caution(self, *, code: str, message: str, fix: str) -> None:
        self.cautions.append(EngineIssue(code, message, fix, self.source))


@dataclass(frozen=True)
class VariantSupport:
    """An engine's entry for one variant."""

    architectures: tuple[str, ...] = ()  # its class names there, if it has its own
    read_keys: Callable[[EffectiveConfig], None] | None = None  # the rules for its own keys
    exported: bool = True
    method: str | None = None  # its name on the launch line, where that is not DFlash's


def plain_layer_types(layer_types: Iterable[str]) -> list[str]:
    return [SLIDING if kind == SLIDING else FULL for kind in layer_types]


def use_causality(effective: EffectiveConfig, *paths: str, default: bool | None = None) -> None:
    """One flag per layer. `default` stands in where no path has a value."""
    stated = effective.take("is_causal", *paths, default=default, skip_null=True)
    effective.revise("is_causal", list(causal_layers(effective.value("layer_types") or (), stated)))


def variant_of_class(
    effective: EffectiveConfig, variants: Mapping[str, VariantSupport]
) -> str | None:
    """The variant of the first listed architecture that the engine has a class for."""
    listed = effective.get("architectures") or []
    classes = {name: variant for variant, entry in variants.items() for name in entry.architectures}
    return next((classes[name] for name in listed if name in classes), None)


def require_architecture(
    effective: EffectiveConfig, variants: Mapping[str, VariantSupport]
) -> str | None:
    known = variant_of_class(effective, variants)
    effective.set(
        "variant", variant_named(known).family if known else NoValue.UNKNOWN, key="architectures"
    )
    if known is None:
        effective.stop(
            code="architectures-foreign",
            message=f"has no drafter class for architectures {effective.get('architectures')}",
            fix='Set architectures to ["DFlashDraftModel"], or ["DFlash2DraftModel"] for DFlash 2.',
        )
    return known


def read_variant_keys(
    effective: EffectiveConfig, variants: Mapping[str, VariantSupport], variant: str | None
) -> None:
    if variant and variant in variants and (read_keys := variants[variant].read_keys):
        read_keys(effective)


def require_dflash2_keys(effective: EffectiveConfig, *prefixes: str) -> None:
    for name in DFLASH2_KEYS:
        if effective.take(name, *(prefix + name for prefix in prefixes)) is None:
            effective.stop(
                code="dflash2-key-missing",
                message=f"needs {prefixes[0]}{name}",
                fix=f"Add {name} to dflash_config.",
            )


def require_window(effective: EffectiveConfig) -> None:
    """Sliding layers without a window stop the engine. Without them the window is moot."""
    if SLIDING not in (effective.value("layer_types") or []):
        effective.set("sliding_window", None)
    elif effective.values["sliding_window"].value is None and effective.get("sliding_window"):
        effective.stop(
            code="sliding-window-off",
            message="fails on sliding layers whose window Qwen3Config has cleared",
            fix="Set use_sliding_window to true.",
        )
    elif effective.values["sliding_window"].value is None:
        effective.stop(
            code="sliding-window-missing",
            message="fails on sliding layers without a window",
            fix="Set sliding_window, and use_sliding_window to true.",
        )


def require_taps_below(effective: EffectiveConfig, depth: int, *, lowest: int) -> None:
    outside = [
        tap for tap in effective.value("target_layer_ids") or [] if not lowest <= tap < depth
    ]
    if outside:
        effective.stop(
            code="tap-out-of-range",
            message=f"cannot read taps {outside} from {depth} target layers",
            fix=f"Use layers from 0 to {depth - 1}.",
        )


def capture_in_layer_order(effective: EffectiveConfig) -> None:
    """Servers collect hidden states as the target runs: once per layer, lowest first."""
    taps = effective.value("target_layer_ids")
    if not taps:
        return
    if taps != sorted(taps):
        effective.revise("target_layer_ids", sorted(taps), "captured in layer order")
    if len(set(taps)) < len(taps):
        effective.stop(
            code="taps-duplicate",
            message="captures a layer only once, so fc gets too few inputs",
            fix="List each tap once.",
        )


def refuse_speculators_layout(effective: EffectiveConfig) -> EffectiveConfig:
    effective.stop(
        code="engine-layout",
        message="does not read the speculators layout of a DFlash drafter",
        fix="Convert it with `dflash-forge export`.",
    )
    return effective
