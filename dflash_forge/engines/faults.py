"""An engine's known faults: the rows of its table, and those that follow from its class lists."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from typing import Any, Literal

from dflash_forge.core.findings import Cure
from dflash_forge.engines.setup import Setup, as_arguments

# stops: the engine raises. ruins: it runs, and next to nothing is accepted.
# weakens: it runs, and less is accepted. risks: it fails in some cases that we cannot see.
Effect = Literal["stops", "ruins", "weakens", "risks"]

# The marks in a class list.
ABSENT = "."  # the release has no class of this name
PRESENT = "o"  # it has one; if that is a target, it hands out no hidden states
CAPTURES = "H"  # a target that hands out hidden states
DSPARK_ONLY = "S"  # a target that hands them out only to a DSpark drafter
_HANDED_OUT = {PRESENT: "no hidden states", DSPARK_ONLY: "hidden states only to a DSpark drafter"}


@dataclass(frozen=True)
class Requirement:
    """The releases that serve a setup best."""

    version: str  # the oldest of them
    reason: str  # why no other will do
    last: str | None = None  # None if every later one that is known does too

    def __str__(self) -> str:
        if self.last is None:
            return f"{self.version} or later"
        return self.version if self.last == self.version else f"{self.version} to {self.last}"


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
    cites: Sequence[str] = ()  # the functions there, as Class.method; "FILE::name" for another file
    shown: bool = False  # by a real server of the last release that has it

    # What `when` and `predicate` can name beside the setup's attributes.
    functions: Mapping[str, Callable[..., object]] = field(default_factory=dict, repr=False)
    when: Sequence[tuple[str, str, Any]] = ()  # a fact, a comparison, and the value to compare with
    predicate: str | None = None  # must hold too; a string that it returns gives particulars
    given: Mapping[str, Any] = field(default_factory=dict)  # the predicate's arguments
    # Some launch lines are free of it, so it is an error only where the line is known.
    depends_on_launch: bool = False

    workaround: Mapping[str, Any] | None = None  # flags, keys and cost
    # The workaround does later releases no harm, so a command for any release may carry it.
    portable: bool = False
    fix: str = ""  # beyond the upgrade and the workaround

    reads: Mapping[str, Any] | str | None = None  # the values that these releases end up with
    skips: str = ""  # a regex of the tensors, or the mask's file, that these releases do not load
    unmodelled: str = ""  # why no replay can predict a silent fault that has neither of those
    note: str = "not read by this release"  # on each of those values
    voids: Sequence[str] = ()  # codes of refusals that these releases do not get as far as

    def is_in(self, version: str) -> bool:
        numbers, end = version_numbers(version), self.until or self.fixed
        if not numbers:  # a commit has the faults that were never fixed
            return end is None
        has_ended = end is not None and version_numbers(end) <= numbers
        return version_numbers(self.since) <= numbers and not has_ended

    def holds(self, setup: Setup) -> object:
        """Whether it bears on a setup; false where that cannot be told."""
        for name, comparison, value in self.when:
            if not _COMPARISONS[comparison](self.fact(setup, name), value):
                return False
        return self.functions[self.predicate](setup, **self.given) if self.predicate else True

    def fact(self, setup: Setup, name: str) -> Any:
        """One of `functions`, or a path of the setup's attributes. A method takes the rest."""
        if name in self.functions:
            return self.functions[name](setup)
        found: Any = setup
        while name and found is not None:
            attribute, _, name = name.partition(".")
            found = getattr(found, attribute)
            if callable(found):
                return found(name)
        return found

    def _filled(self, template: Any, setup: Setup) -> Any:
        """With the fact in place of each "{fact}"."""
        if isinstance(template, Mapping):
            return {key: self._filled(value, setup) for key, value in template.items()}
        is_fact = isinstance(template, str) and template.startswith("{")
        return self.fact(setup, template[1:-1]) if is_fact else template

    def is_fatal(self, setup: Setup) -> bool:
        """Without the launch line, a fault that a flag cures may already be cured."""
        has_flags = "flags" in (self.workaround or ())
        may_be_cured = not setup.launch and (self.depends_on_launch or has_flags)
        return self.effect in ("stops", "ruins") and not may_be_cured

    def describe(self, setup: Setup) -> str:
        particulars = self.holds(setup)
        return f"{self.does}: {particulars}" if isinstance(particulars, str) else self.does

    def values_read(self, setup: Setup) -> dict[str, Any]:
        """What these releases end up with, in place of the newest one's values."""
        return dict(self._filled(self.reads or {}, setup))

    def reread(self, setup: Setup) -> None:
        """Turn the newest release's reading of a config into that of these releases."""
        effective = setup.effective
        effective.source = self.source
        for name, value in self.values_read(setup).items():
            effective.set(name, value, key=setup.key_of(name), note=self.note)
        effective.stops[:] = [stop for stop in effective.stops if stop.code not in self.voids]

    def skipped(self, setup: Setup) -> str:
        """`skips`, for this drafter."""
        return str(self._filled(self.skips, setup))

    def cure(self, setup: Setup, upgrade: Cure | None = None) -> Cure | None:
        """The workaround if there is one, or else the move to a release that mends it."""
        if not self.workaround:
            return upgrade
        changes = self._filled(self.workaround, setup)
        flags = changes.pop("flags", {}).items()
        spelled = {name: None if value is True else str(value) for name, value in flags}
        cure = Cure(self.does, flags=spelled, alternative=upgrade, **changes)
        return replace(cure, advice=f"Use {in_words(cure)}. {cure.cost}".strip())


def _is(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, bool):
        return bool(found) == wanted
    return found in (wanted if isinstance(wanted, list) else [wanted])


def _matches(found: Any, pattern: str) -> bool:
    texts = [found] if isinstance(found, str) else found or ()
    return any(re.search(pattern, text) for text in texts)


_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "is": _is,
    "not": lambda found, wanted: not _is(found, wanted),
    "other_than": lambda found, wanted: found not in (None, wanted),
    "is_set": lambda found, wanted: (found is not None) == wanted,
    "above": lambda found, bound: (found or 0) > bound,
    "has": lambda found, item: item in (found or ()),
    "matches": _matches,
    "lacks": lambda found, pattern: not _matches(found, pattern),
}


def conditions(table: Mapping[str, Any], *path: str) -> Iterator[tuple[str, str, Any]]:
    """From a row's `when`. TOML makes nested tables of the dots in `number.--pp-size.above = 1`."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from conditions(value, *path, key)
        elif key in _COMPARISONS:
            yield ".".join(path), key, value
        else:
            yield ".".join((*path, key)), "is", value


def in_words(workaround: Cure) -> str:
    keys = [f"{key}: {json.dumps(value)} in the config" for key, value in workaround.keys.items()]
    return " and ".join(filter(None, [*keys, shlex.join(as_arguments(workaround.flags))]))


@cache
def version_numbers(version: str) -> tuple[int, ...]:
    """To sort by. 0.22, 0.22.0rc1 and 0.22.0+cu129 count as 0.22.0. Empty if it is no version."""
    from packaging.version import Version

    try:
        parsed = Version(version.removeprefix("b"))  # as in llama.cpp's b9222
    except ValueError:
        return ()
    numbers = (*parsed.release, 0) if len(parsed.release) == 2 else parsed.release
    return (*numbers, parsed.post) if parsed.post else numbers


@dataclass(frozen=True)
class ModelClasses:
    """Which classes each release has, from the file that scripts/add_engine_release.py writes."""

    engine: str
    source: str  # the engine's file that lists its classes
    capture_source: str  # its file that asks a target for hidden states
    lists: Mapping[str, Any]  # "releases"; and by name, a mark for each in "targets" and "drafters"

    @property
    def drafters(self) -> list[str]:
        """The block drafters' architecture names in the newest release."""
        return [name for name, row in self.lists["drafters"].items() if row[-1] != ABSENT]

    def target_marks(self, architectures: Sequence[str]) -> dict[str, str]:
        return self._marks("targets", architectures)

    def _marks(self, kind: str, architectures: Sequence[str]) -> dict[str, str]:
        """By release. An engine takes the first listed name that it has a class for."""
        rows = [self.lists[kind][name] for name in architectures if name in self.lists[kind]]
        return {
            release: next((row[at] for row in rows if row[at] != ABSENT), ABSENT)
            for at, release in enumerate(self.lists["releases"])
        }

    def drafter_faults(self, setup: Setup) -> Iterator[KnownFault]:
        """One for each run of releases that lacks the drafter's class."""
        listed = setup.effective.architectures
        # vLLM puts "DFlash" before a name that lacks it.
        marks = self._marks("drafters", [*listed, *(f"DFlash{name}" for name in listed)])
        newest = self.lists["releases"][-1]
        goes_by_class = setup.key_of("variant") == "architectures" or not setup.effective.values
        if goes_by_class and marks[newest] != ABSENT:
            for releases in _runs(marks, ABSENT, PRESENT):
                yield KnownFault(
                    id=f"{self.engine}/no-drafter-class",
                    code="engine-too-old",
                    effect="stops",
                    does=f"has no drafter class for {' or '.join(listed)}",
                    source=self.source,
                    **releases,
                )

    def target_faults(self, setup: Setup) -> Iterator[KnownFault]:
        """One for each run of releases that cannot tap the target, or has no class for it."""
        if not setup.target or not setup.target.architectures:
            return
        listed = setup.effective.architectures
        names = " or ".join(setup.target.architectures)
        marks = self.target_marks(setup.target.architectures)
        if setup.effective.value("markov_rank") or any("DSpark" in name for name in listed):
            marks = {each: mark.replace(DSPARK_ONLY, CAPTURES) for each, mark in marks.items()}
        for mark, handed in _HANDED_OUT.items():
            for releases in _runs(marks, mark, CAPTURES):
                yield KnownFault(
                    id=f"{self.engine}/target-class-untapped",
                    code="engine-target-unsupported",
                    effect="stops",
                    does=f"cannot tap this target, because its {names} hands out {handed}",
                    source=self.capture_source,
                    fix="Another engine may be able to tap it.",
                    **releases,
                )
        for releases in _runs(marks, ABSENT, CAPTURES):
            yield KnownFault(
                id=f"{self.engine}/no-target-class",
                code="engine-target-unknown",
                effect="risks",
                does=f"has no class of its own for {names}, so whether it can tap it is not known",
                source=self.source,
                fix="A plugin or a fallback may serve it; the server's log at start says so.",
                **releases,
            )


def _runs(marks: dict[str, str], faulty: str, sound: str) -> Iterator[dict[str, Any]]:
    """The bounds of each run of `faulty` marks. It ends where the mark changes."""
    runs = [(mark, next(run)) for mark, run in groupby(marks, marks.__getitem__)]
    for at, (mark, since) in enumerate(runs):
        if mark == faulty:
            later = runs[at + 1 :]
            fixed = next((release for other, release in later if other == sound), None)
            yield {"since": since, "fixed": fixed, "until": later[0][1] if later else None}
