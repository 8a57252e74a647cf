"""One row of an engine's table of known faults, and what follows from a set of rows."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from dflash_forge.core.cure import Cure
from dflash_forge.engines.effective import EffectiveConfig
from dflash_forge.engines.setup import Flags, Setup

# stops: the engine raises. ruins: it runs, and next to nothing is accepted.
# weakens: it runs, and less is accepted. risks: it fails in some cases that we cannot see.
Effect = Literal["stops", "ruins", "weakens", "risks"]


@dataclass(frozen=True)
class Workaround:
    flags: Flags = field(default_factory=dict)
    keys: Mapping[str, Any] = field(default_factory=dict)  # for the top level of the config
    cost: str = ""  # a sentence on what the user gives up

    def __str__(self) -> str:
        parts = [f"{key}: {json.dumps(value)} in the config" for key, value in self.keys.items()]
        return " and ".join(filter(None, [*parts, shlex.join(as_arguments(self.flags))]))


@dataclass(frozen=True, kw_only=True)
class KnownFault:
    """A fault of the releases from `since` up to, but not including, `fixed`."""

    code: str
    since: str = "0"
    fixed: str | None = None  # None while the newest release has it
    until: str | None = None  # where it gives way to another fault before it is fixed
    effect: Effect
    does: str  # continues a sentence that starts with the release's name
    source: str  # the engine's file that shows it
    # Whether it bears on a setup; false where that cannot be told. A string gives particulars.
    holds: Callable[[Setup], object]
    fix: str = ""  # beyond the upgrade and the workaround
    workaround: Callable[[Setup], Workaround] | None = None
    # Some launch lines are free of it, so it is an error only where the line is known.
    depends_on_launch: bool = False
    # The workaround does later releases no harm, so a command for any release may carry it.
    portable: bool = False
    # Turns the newest release's reading of a config into that of these releases.
    reread: Callable[[EffectiveConfig], object] | None = None

    def is_in(self, version: str) -> bool:
        """What is no release number, such as a commit, has the faults that were never fixed."""
        numbers, end = version_numbers(version), self.until or self.fixed
        if not numbers:
            return end is None
        has_ended = end is not None and version_numbers(end) <= numbers
        return version_numbers(self.since) <= numbers and not has_ended

    def is_fatal(self, setup: Setup) -> bool:
        """Without the launch line, a fault that a flag cures may already be cured."""
        has_cure = self.depends_on_launch or (self.workaround and self.workaround(setup).flags)
        may_be_cured = has_cure and not setup.launch
        return self.effect in ("stops", "ruins") and not may_be_cured

    def cure(self, setup: Setup) -> Cure | None:
        if self.workaround is None:
            return None
        own = self.workaround(setup)
        return Cure(self.does, keys=own.keys, flags=own.flags, cost=own.cost)

    def describe(self, setup: Setup) -> str:
        particulars = self.holds(setup)
        return f"{self.does}: {particulars}" if isinstance(particulars, str) else self.does

    def advice(self, title: str, setup: Setup, needed: Requirement) -> str:
        """Every way out, as sentences. `title` is the engine's, and `needed` the setup's."""
        ways = []
        if self.fixed and version_numbers(self.fixed) < version_numbers(needed.version):
            ways.append(
                f"Upgrade to {title} {needed.version} or later: {self.fixed} mends this, "
                f"but {needed.reason}."
            )
        elif self.fixed:
            ways.append(f"Upgrade to {title} {self.fixed} or later.")
        if self.workaround:
            workaround = self.workaround(setup)
            ways.append(f"{'Or use' if ways else 'Use'} {workaround}.")
            ways.append(workaround.cost)
        return " ".join(filter(None, [*ways, self.fix]))


@dataclass(frozen=True)
class Requirement:
    """The oldest release that serves a setup."""

    version: str
    reason: str


def in_words(cure: Cure) -> str:
    return str(Workaround(cure.flags, cure.keys))


def version_numbers(version: str) -> tuple[int, ...]:
    """0.22, 0.22.0rc1 and 0.22.0+cu129 count as 0.22.0. Empty if it is no version."""
    from packaging.version import Version

    try:
        release = Version(version).release
    except ValueError:
        return ()
    return (*release, 0)[: max(3, len(release))] if len(release) > 1 else release


def as_arguments(flags: Flags) -> list[str]:
    return [word for flag, value in flags.items() for word in (flag, value) if word is not None]
