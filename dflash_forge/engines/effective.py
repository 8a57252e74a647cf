"""The config as one engine ends up with it, and the steps by which engines read one."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from dflash_forge.config.dialects import LAYERS, dialect_of
from dflash_forge.config.model import FULL, SLIDING, causal_layers, even_taps
from dflash_forge.drafters.dflash2 import DFLASH2_KEYS
from dflash_forge.drafters.registry import variant_named
from dflash_forge.targets.facts import TargetFacts

Config = dict[str, Any]

_MLX_SCALINGS = ("default", "mrope", "linear", "llama3", "yarn", "longrope", "proportional")
_NOT_SCALING = {"rope_theta", "partial_rotary_factor", "type", "mrope_section", "mrope_interleaved"}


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


@dataclass(frozen=True)
class VariantSupport:
    """An engine's entry for one variant."""

    architectures: Sequence[str] = ()  # its class names there, if it has its own
    method: str | None = None  # its name on the launch line, where that is not DFlash's


@dataclass
class EffectiveConfig:
    """What one engine makes of one config. Rules fill it in, in the engine's own order."""

    config: Config
    source: str = ""  # the file that the next rules were read from
    target: TargetFacts | None = None
    variants: Mapping[str, VariantSupport] = field(default_factory=dict)
    fields: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the engine's tables
    values: dict[str, EffectiveValue] = field(default_factory=dict)
    stops: list[EngineIssue] = field(default_factory=list)
    cautions: list[EngineIssue] = field(default_factory=list)

    def get(self, path: str, default: Any = None) -> Any:
        return lookup(self.config, path, default)

    def has(self, path: str) -> bool:
        return self.get(path, NoValue.ABSENT) is not NoValue.ABSENT

    @property
    def architectures(self) -> list[str]:
        return self.get("architectures") or []

    def take(self, name: str, *paths: str, default: Any = None, skip_null: bool = False) -> Any:
        """Use the first of `paths` that is present; as with `dict.get`, a null one counts."""
        for path in paths:
            if self.get(path) is not None or (self.has(path) and not skip_null):
                return self.set(name, self.get(path), key=path)
        return self.set(name, default)

    def take_nested_first(self, name: str, default: Any = None) -> Any:
        return self.take(name, f"dflash_config.{name}", name, default=default)

    def take_fields(self, table: str) -> None:
        """Follow one of the [fields] tables of the engine's file."""
        entries = dict(self.fields[table])
        self.source = entries.pop("source")
        for name, entry in entries.items():
            default = NoValue.UNUSED if entry.get("unused") else entry.get("default")
            if "required" in entry:
                if self.take(name, path := entry["keys"][0]) is None:
                    self.stop_without(name, path, entry["required"])
            elif "keys" in entry:
                skip_null = entry.get("skip_null", False)
                self.take(name, *entry["keys"], default=default, skip_null=skip_null)
            else:
                self.set(name, default, note=entry.get("note", ""))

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

    def stop(self, code: str, message: str, fix: str) -> None:
        self.stops.append(EngineIssue(code, message, fix, self.source))

    def caution(self, code: str, message: str, fix: str) -> None:
        self.cautions.append(EngineIssue(code, message, fix, self.source))

    # Steps that several engines take.

    @property
    def is_speculators_layout(self) -> bool:
        return dialect_of(self.config) == "speculators"

    def refuses_speculators_layout(self) -> bool:
        """For an engine that does not read it: stops if the config has that layout."""
        if self.is_speculators_layout:
            message = "does not read the speculators layout of a DFlash drafter"
            self.stop("engine-layout", message, "Convert it with `dflash-forge export`.")
        return self.is_speculators_layout

    @contextmanager
    def flattened(self) -> Iterator[None]:
        """Rules see the speculators layout flat. Afterwards values name the file's own keys."""
        written = self.config
        self.config = (written.get(LAYERS) or {}) | written
        yield
        self.config = written
        for name, use in self.values.items():
            if use.key and not self.has(use.key):
                self.values[name] = replace(use, key=f"{LAYERS}.{use.key}")

    @property
    def variant_of_class(self) -> str | None:
        """The variant of the first listed architecture that the engine has a class for."""
        variants = self.variants.items()
        classes = {name: variant for variant, entry in variants for name in entry.architectures}
        return next((classes[name] for name in self.architectures if name in classes), None)

    def require_architecture(self) -> str | None:
        known = self.variant_of_class
        family = variant_named(known).family if known else NoValue.UNKNOWN
        self.set("variant", family, key="architectures")
        if known is None:
            fix = (
                'Set architectures to ["DFlashDraftModel"], or ["DFlash2DraftModel"] for DFlash 2.'
            )
            if self.get("dflash_config.projector_type") or self.get("markov_rank"):
                fix = "Use an engine that serves this variant: DFlash's class would lose its head."
            self.stop_without_class(fix)
        return known

    def stop_without_class(self, fix: str = "Use the code that came with it.") -> None:
        """The stop is lifted later if the engine's class list has one of the names."""
        message = f"has no drafter class for architectures {self.get('architectures')}"
        self.stop("architectures-foreign", message, fix)

    def is_vendors_dspark(self, *others: str) -> bool:
        """It has its own layers and keys, also under a class name that is shared.

        `others` are further classes that the engine builds from Qwen3's layers.
        """
        known = {*self.variants["dspark"].architectures, *others}
        is_plain = known & {*self.architectures} and self.get("model_type") in ("qwen3", None)
        return any("DSpark" in name for name in self.architectures) and not is_plain

    def require_dflash2_keys(self, *prefixes: str) -> None:
        for name in DFLASH2_KEYS:
            if self.take(name, *(prefix + name for prefix in prefixes)) is None:
                fix = f"Add {name} to dflash_config."
                self.stop("dflash2-key-missing", f"needs {prefixes[0]}{name}", fix)

    def stop_without(self, name: str, path: str = "", code: str = "config-key-missing") -> None:
        """For a field that the engine reads only at `path`, by default the top level."""
        path = path or name
        other = name if "." in path else f"dflash_config.{name}"
        self.set(name, NoValue.UNKNOWN)
        if self.get(other) is None:
            self.stop(code, f"needs {path}", f"Set {path}.")
        else:
            fix = f"Copy it to {path}, or write a folder with `dflash-forge export`."
            self.stop("config-key-misplaced", f"needs {path}, and does not look at {other}", fix)

    def require_mask_in_target(self, message: str) -> None:
        mask = self.value("mask_token_id")
        if mask < 0 or (self.target and mask >= self.target.vocab_size):
            fix = "Use the mask id that the drafter was trained with."
            self.stop("mask-out-of-range", message, fix)

    def spaced_taps(self, depth: int | None) -> list[int] | None:
        layers = self.value("num_hidden_layers")
        return list(even_taps(depth, layers)) if depth and layers else None

    def take_speculators_taps(self) -> None:
        if ids := self.take("target_layer_ids", "aux_hidden_state_layer_ids"):
            self.revise("target_layer_ids", [layer - 1 for layer in ids])

    def require_taps_in_target(self, *, lowest: int) -> None:
        if self.target:
            self.require_taps_below(self.target.num_hidden_layers, lowest=lowest)

    def require_taps_below(self, depth: int, *, lowest: int = 0) -> None:
        taps = self.value("target_layer_ids") or []
        if outside := [tap for tap in taps if not lowest <= tap < depth]:
            message = f"cannot read taps {outside} from {depth} target layers"
            self.stop("tap-out-of-range", message, f"Use layers from 0 to {depth - 1}.")

    def require_increasing_taps(self) -> None:
        taps = self.value("target_layer_ids") or []
        if taps != sorted(set(taps)):
            self.stop(
                "taps-duplicate" if len(set(taps)) < len(taps) else "taps-unsorted",
                "refuses taps that do not increase",
                "List each tap once, lowest first, if that is the order from training.",
            )

    def capture_in_layer_order(self) -> None:
        """Servers collect hidden states as the target runs: once per layer, lowest first."""
        taps = self.value("target_layer_ids") or []
        if taps != sorted(taps):
            self.revise("target_layer_ids", sorted(taps), "captured in layer order")
        if len(set(taps)) < len(taps):
            message = "captures a layer only once, so fc gets too few inputs"
            self.stop("taps-duplicate", message, "List each tap once.")

    @property
    def plain_layer_types(self) -> list[str]:
        """Any layer that does not slide attends in full."""
        return [SLIDING if kind == SLIDING else FULL for kind in self.value("layer_types")]

    def use_plain_layer_types(self) -> None:
        if (plain := self.plain_layer_types) != self.value("layer_types"):
            self.revise("layer_types", plain)

    def require_layer_types(self) -> None:
        if self.value("num_hidden_layers"):
            self.require_layer_count()
        if foreign := sorted(set(self.value("layer_types")) - {FULL, SLIDING}):
            fix = "Use full_attention and sliding_attention only."
            self.stop("layer-types-foreign", f"refuses layers of type {foreign[0]}", fix)

    def require_window(self) -> None:
        """Sliding layers without a window stop the engine. Without them the window is moot."""
        if SLIDING not in (self.value("layer_types") or []):
            self.set("sliding_window", None)
        elif self.values["sliding_window"].value is None and self.get("sliding_window"):
            message = "fails on sliding layers whose window Qwen3Config has cleared"
            self.stop("sliding-window-off", message, "Set use_sliding_window to true.")
        elif self.values["sliding_window"].value is None:
            fix = "Set sliding_window, and use_sliding_window to true."
            self.stop("sliding-window-missing", "fails on sliding layers without a window", fix)

    def use_causality(self, *paths: str, default: bool | None = None) -> None:
        """One flag per layer. `default` stands in where no path has a value."""
        stated = self.take("is_causal", *paths, default=default, skip_null=True)
        self.revise("is_causal", list(causal_layers(self.value("layer_types") or (), stated)))

    def use_mlx_scaling(self, group: str, also: Collection[str] = ()) -> None:
        """`group` is the key of the object that mlx-lm is given; `also` are its further types."""
        kind = self.get(f"{group}.type") or self.get(f"{group}.rope_type", "default")
        self.take_scaling(group, kind)
        if kind not in (*_MLX_SCALINGS, *also):
            self.stop("engine-unsupported", f"has no RoPE of type {kind}", "Use another engine.")

    def take_layer_types(self, prefix: str = "") -> None:
        all_full = [FULL] * (self.value("num_hidden_layers") or 0)
        self.take("layer_types", f"{prefix}layer_types", default=all_full, skip_null=True)

    def take_scaling(self, group: str, kind: str) -> None:
        if kind in ("default", "mrope"):
            self.set("rope_scaling", None)
        else:
            scaling = {key: v for key, v in self.get(group).items() if key not in _NOT_SCALING}
            self.set("rope_scaling", scaling | {"rope_type": kind}, key=group)

    def require_layer_count(self) -> None:
        listed, layers = len(self.value("layer_types")), self.value("num_hidden_layers")
        if listed != layers:
            self.stop(
                "layer-types-length",
                f"refuses {listed} layer_types for {layers} layers",
                "List one type per drafter layer.",
            )
