"""One row of an engine's table of known faults."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from dflash_forge.core.cure import Cure
from dflash_forge.engines.conditions import PREDICATES, Condition, filled
from dflash_forge.engines.setup import Setup, as_arguments

# stops: the engine raises. ruins: it runs, and next to nothing is accepted.
# weakens: it runs, and less is accepted. risks: it fails in some cases that we cannot see.
Effect = Literal["stops", "ruins", "weakens", "risks"]


@dataclass(frozen=True)
class Requirement:
    """The oldest release that serves a setup."""

    version: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class KnownFault:
    """A fault of the releases from `since` up to, but not including, `fixed`."""

    id: str  # the engine's name and the row's, as in vllm/taps-early
    code: str
    since: str = "0"
    fixed: str | None = None  # None while the newest release has it
    until: str | None = None  # where it gives way to another fault before it is fixed
    effect: Effect
    does: str  # continues a sentence that starts with the release's name
    source: str  # the engine's file that shows it
    shown: bool = False  # by a real server of the last release that has it

    when: Sequence[Condition] = ()
    predicate: str | None = None  # must hold too; a string that it returns gives particulars
    given: Mapping[str, Any] = field(default_factory=dict)  # the predicate's arguments
    # Some launch lines are free of it, so it is an error only where the line is known.
    depends_on_launch: bool = False

    workaround: Mapping[str, Any] | None = None  # flags, keys and cost
    # The workaround does later releases no harm, so a command for any release may carry it.
    portable: bool = False
    fix: str = ""  # beyond the upgrade and the workaround

    reads: Mapping[str, Any] | str | None = None  # the values that these releases end up with
    note: str = "not read by this release"  # on each of those values
    voids: Sequence[str] = ()  # codes of refusals that these releases do not get as far as

    def is_in(self, version: str) -> bool:
        """What is no release number, such as a commit, has the faults that were never fixed."""
        numbers, end = version_numbers(version), self.until or self.fixed
        if not numbers:
            return end is None
        has_ended = end is not None and version_numbers(end) <= numbers
        return version_numbers(self.since) <= numbers and not has_ended

    def holds(self, setup: Setup) -> object:
        """Whether it bears on a setup; false where that cannot be told."""
        if not all(condition.holds(setup) for condition in self.when):
            return False
        return PREDICATES[self.predicate](setup, **self.given) if self.predicate else True

    def is_fatal(self, setup: Setup) -> bool:
        """Without the launch line, a fault that a flag cures may already be cured."""
        has_flags = "flags" in (self.workaround or ())
        may_be_cured = not setup.launch and (self.depends_on_launch or has_flags)
        return self.effect in ("stops", "ruins") and not may_be_cured

    def describe(self, setup: Setup) -> str:
        particulars = self.holds(setup)
        return f"{self.does}: {particulars}" if isinstance(particulars, str) else self.does

    def reread(self, setup: Setup) -> None:
        """Turn the newest release's reading of a config into that of these releases."""
        effective = setup.effective
        effective.source = self.source
        for name, value in filled(self.reads or {}, setup).items():
            effective.revise(name, value, self.note)
        effective.stops[:] = [stop for stop in effective.stops if stop.code not in self.voids]

    def cure(self, setup: Setup) -> Cure | None:
        """The workaround if there is one, or else the move to the release that mends it."""
        if not self.workaround:
            engine = self.id.partition("/")[0]
            return Cure(self.does, release=f"{engine}@{self.fixed}") if self.fixed else None
        changes = filled(self.workaround, setup)
        flags = changes.pop("flags", {}).items()
        spelled = {name: None if value is True else str(value) for name, value in flags}
        return Cure(self.does, flags=spelled, **changes)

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
        if self.workaround and (cure := self.cure(setup)):
            ways += [f"{'Or use' if ways else 'Use'} {in_words(cure)}.", cure.cost]
        return " ".join(filter(None, [*ways, self.fix]))


def in_words(workaround: Cure) -> str:
    keys = [f"{key}: {json.dumps(value)} in the config" for key, value in workaround.keys.items()]
    return " and ".join(filter(None, [*keys, shlex.join(as_arguments(workaround.flags))]))


@cache
def version_numbers(version: str) -> tuple[int, ...]:
    """0.22, 0.22.0rc1 and 0.22.0+cu129 count as 0.22.0. Empty if it is no version."""
    from packaging.version import Version

    try:
        release = Version(version).release
    except ValueError:
        return ()
    return (*release, 0)[: max(3, len(release))] if len(release) > 1 else release
