"""What every command reports: a stable code, what is wrong, and the cure, in words and as data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

from dflash_forge.core.redaction import without_secrets
from dflash_forge.core.typed_json import HIDDEN, JsonObject

Severity = Literal["error", "warning", "info"]
REMOVE = ...  # as the value of a key in a Cure: take the key out


@dataclass(frozen=True)
class Cure:
    """A change that mends a fault. It can be applied to a Case, which is then checked again."""

    reason: str = ""  # why this is the right change
    keys: Mapping[str, Any] = field(default_factory=dict)  # of the config, by dotted path
    flags: Mapping[str, str | None] = field(default_factory=dict)  # a switch has the value None
    release: str | None = None  # to move to, as in "vllm@0.29.0"
    command: str | None = None  # to run
    cost: str = ""  # a sentence on what the user gives up

    @classmethod
    def between(cls, old: dict[str, Any], new: dict[str, Any], reason: str) -> Cure:
        """What turns one config into another."""
        keys = {key: new.get(key, REMOVE) for key in old | new}
        return cls(
            reason, {key: value for key, value in keys.items() if old.get(key, REMOVE) != value}
        )

    def applied_to(self, config: dict[str, Any]) -> dict[str, Any]:
        """A copy of a config, in which every other key keeps its value and its position."""
        edited = deepcopy(config)
        for path, value in self.keys.items():
            *sections, key = path.split(".")
            home = edited
            for section in sections:
                if not isinstance(home.get(section), dict):
                    home[section] = {}
                home = home[section]
            if value is REMOVE:
                home.pop(key, None)
            else:
                home[key] = value
        return edited


@dataclass(frozen=True)
class Finding(JsonObject):
    """One diagnostic. Its code is stable, and listed in codes.json. A `cure` is certain."""

    code: str
    severity: Severity
    message: str
    fix: str
    cure: Cure | None = field(default=None, compare=False, repr=False, metadata=HIDDEN)

    def __post_init__(self) -> None:
        message, fix = without_secrets([self.message, self.fix])
        vars(self).update(message=message, fix=fix)


class ForgeError(Exception):
    """The input cannot be used. The CLI prints `finding` and exits with status 2."""

    def __init__(self, code: str, message: str, fix: str) -> None:
        self.finding = error(code, message, fix)
        super().__init__(code, self.finding.message, self.finding.fix)

    @classmethod
    def of(cls, found: Finding) -> ForgeError:
        return cls(found.code, found.message, found.fix)

    def __str__(self) -> str:
        return f"{self.finding.message} {self.finding.fix}"


def error(code: str, message: str, fix: str, cure: Cure | None = None) -> Finding:
    return Finding(code, "error", message, fix, cure)


def warning(code: str, message: str, fix: str, cure: Cure | None = None) -> Finding:
    return Finding(code, "warning", message, fix, cure)


def info(code: str, message: str, fix: str = "", cure: Cure | None = None) -> Finding:
    return Finding(code, "info", message, fix, cure)


def too_new(origin: object, kind: str, version: object, newest: int) -> ForgeError:
    message = f"{origin} holds a version {version} {kind}; this release reads up to {newest}."
    return ForgeError("format-too-new", message, "Upgrade dflash-forge.")


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def listed(names: Sequence[str], most: int = 4) -> str:
    """The first few, for a message that must stay short."""
    hidden = len(names) - most
    return ", ".join(names[:most]) + (f" and {hidden} more" if hidden > 0 else "")
