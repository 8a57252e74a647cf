"""What every command reports: a stable code, what is wrong, and the cure, in words and as data."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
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
    advice: str = ""  # the part of its finding's fix that offers it; by default all of that
    alternative: Cure | None = None  # offered before it, as an upgrade is before a workaround

    @property
    def ways(self) -> list[Cure]:
        """In the order in which they are offered."""
        return [
            *(self.alternative.ways if self.alternative else ()),
            replace(self, alternative=None),
        ]

    def followed_by(self, other: Cure) -> Cure:
        """Both as one. A move to a release makes an earlier move needless."""
        is_only_a_move = self.release and not (self.keys or self.flags)
        also = f"{self.advice} {_continued('Also', other.advice)}"
        return replace(
            self,
            keys={**self.keys, **other.keys},
            flags={**self.flags, **other.flags},
            release=other.release or self.release,
            advice=other.advice if is_only_a_move and other.release else also,
        )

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


def offer(ways: Sequence[Cure]) -> str:
    """As sentences, for the user to choose among."""
    return " ".join(_continued("Or", w.advice) if at else w.advice for at, w in enumerate(ways))


def _continued(word: str, sentence: str) -> str:
    return f"{word} {sentence[:1].lower()}{sentence[1:]}"


@dataclass(frozen=True)
class Quote:
    """A line of one of the user's files."""

    source: str
    line: int | None  # counting from 1; None where the source has no lines, as a server has none
    text: str


@dataclass(frozen=True)
class Finding(JsonObject):
    """One diagnostic. Its code is stable, and listed in codes.json. A `cure` is certain."""

    code: str
    severity: Severity
    message: str
    fix: str
    cure: Cure | None = field(default=None, compare=False, repr=False, metadata=HIDDEN)
    evidence: tuple[Quote, ...] = field(default=(), compare=False, repr=False, metadata=HIDDEN)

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


def spelled(values: Mapping[str, Any]) -> str:
    """Each name with its value, as a config writes that."""
    return ", ".join(f"{name} {json.dumps(value)}" for name, value in values.items())


def listed(names: Sequence[str], most: int = 4) -> str:
    """The first few, for a message that must stay short."""
    hidden = len(names) - most
    return ", ".join(names[:most]) + (f" and {hidden} more" if hidden > 0 else "")
