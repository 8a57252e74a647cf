"""The config as one engine ends up with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from dflash_forge.targets.facts import TargetFacts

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
            self._take_field(name, **entry)

    def _take_field(
        self,
        name: str,
        keys: Sequence[str] = (),
        default: Any = None,
        unused: bool = False,
        skip_null: bool = False,
        required: str = "",
        note: str = "",
    ) -> None:
        default = NoValue.UNUSED if unused else default
        if required:
            self._require(name, keys[0], required)
        elif keys:
            self.take(name, *keys, default=default, skip_null=skip_null)
        else:
            self.set(name, default, note=note)

    def _require(self, name: str, path: str, code: str) -> None:
        """Take a field from its one place. `code` is the fault that it is, if it is nowhere."""
        if self.take(name, path) is not None:
            return
        self.set(name, NoValue.UNKNOWN)
        other = name if "." in path else f"dflash_config.{name}"
        if self.get(other) is None:
            self.stop(code, f"needs {path}", f"Set {path}.")
        else:
            self.stop(
                "config-key-misplaced",
                f"needs {path}, and does not look at {other}",
                f"Copy it to {path}, or write a folder with `dflash-forge export`.",
            )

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
