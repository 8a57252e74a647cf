"""What a release makes of a drafter, as Readings that can be replayed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dflash_forge.config.model import causal_layers, one_spelling
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import FIELDS, TABLE
from dflash_forge.engines.effective import EngineIssue
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.release import UNVERIFIED, Release
from dflash_forge.engines.setup import Launch, Setup, Weights
from dflash_forge.rules.case import Case
from dflash_forge.rules.engine_view import EngineView, setup_of, view_of

# The values that change a draft. How many drafts there are is left to the launch line.
_DRAFTING = [
    name
    for name in TABLE.fixed_by("training")
    if FIELDS[name].rating != "none" and name != "block_size"
]
_LAYOUT = ("layer_types", "sliding_window", "is_causal")  # they make sense only together
_NO_CHANGE = "what that changes in this drafter is not modelled"


@dataclass(frozen=True)
class Departure:
    """One way in which a release runs a drafter otherwise than its config means."""

    name: str  # a fault's id, or a field's flat name
    does: str  # continues a sentence that starts with the release
    reading: Reading | None  # with this alone
    unmodelled: str = ""  # why there is no such reading
    fault: KnownFault | None = None


def fault_readings(
    case: Case, reading: Reading, engine: Engine
) -> list[tuple[KnownFault, Reading]]:
    """Each fault of any release that changes this drafter in a known way, applied alone."""
    if not reading.is_dflash:
        return []
    setup = setup_of(engine, *_handed_over(case))
    alone = ((fault, _under(fault, setup, reading).reading) for fault in engine.faults_for(setup))
    return [(fault, each) for fault, each in alone if each]


def as_read_by(case: Case, reading: Reading, release: Release) -> Reading:
    """With all that is modelled: its faults together, and what its engine reads otherwise."""
    return ReleaseReading(case, reading, release).whole if reading.is_dflash else reading


@dataclass(frozen=True)
class ReleaseReading:
    """How a release reads a DFlash drafter, whole and in parts."""

    case: Case
    written: Reading
    release: Release

    @cached_property
    def whole(self) -> Reading:
        """Where a release is a range, only what all of the range does."""
        reading = self.written
        for fault in filter(self.release.has, self._faults):
            with suppress(_CannotModelError):
                reading = _skipping(reading, fault.skipped(self._setup))
        for values in self._differing.values():
            with suppress(_CannotModelError):
                reading = _with_values(reading, values)
        return _with_drafts_of(self.written, reading)

    @cached_property
    def departures(self) -> list[Departure]:
        of_faults = [_under(fault, self._setup, self.written) for fault in self._faults]
        revised = {name for fault in self._faults for name in fault.values_read(self._setup)}
        unverified = [
            Departure(UNVERIFIED, each.message, None, "no rule says what it computes")
            for each in self.view.cautions
            if each.code == UNVERIFIED
        ]
        return [*of_faults, *self._of_values(revised), *unverified]

    @property
    def stop(self) -> EngineIssue | None:
        """Why it does not start. Some faults are errors too, though the server runs."""
        stops = self.view.stops
        return next((x for x in stops if not any(f.does in x.message for f in self._faults)), None)

    @cached_property
    def view(self) -> EngineView:
        return view_of(self.release, *_handed_over(self.case))

    @cached_property
    def _setup(self) -> Setup:
        return setup_of(self.release.engine, *_handed_over(self.case))

    @cached_property
    def _faults(self) -> list[KnownFault]:
        if not self.view.effective:  # no rule is about such a file
            return []
        silent = {fault.id for fault in self.release.silent_faults}
        return [fault for fault in self.release.faults_for(self._setup) if fault.id in silent]

    @cached_property
    def _differing(self) -> dict[str, dict[str, Any]]:
        """The values that it ends up with, each group under the first name that differs."""
        rows, found = self.view.effective, {}
        for group in (_LAYOUT, *((name,) for name in _DRAFTING if name not in _LAYOUT)):
            known = [n for n in group if n in rows and rows[n].status not in ("unused", "unknown")]
            if first := next((name for name in known if rows[name].status != "stated"), None):
                found[first] = {name: rows[name].value for name in known}
        return found

    def _of_values(self, revised: set[str]) -> Iterator[Departure]:
        """What every release of the engine reads otherwise. `revised` are a fault's doing."""
        built, rows = self.whole.config, self.view.effective
        ours = {name: built.get(name) for name in TABLE.fixed_by("shape")}
        # A head that it does not build has no values.
        others = TABLE.variant_fields - {field.name for field in built.variant_keys.fields}
        for name, value in {"variant": built.variant_keys.family, **ours}.items():
            row = None if name in revised | others else rows.get(name)
            if row and row.status == "differs" and row.value != one_spelling(built, name, value):
                why = "no such model is built here from these weights"
                yield Departure(name, f"does not use the config's {name}", None, why)
                return
        for name in (name for name in _DRAFTING if name in rows.keys() - revised - others):
            if rows[name].status == "unknown":
                why = "its own value is not known"
                yield Departure(name, f"may not use the config's {name}", None, why)
            elif values := self._differing.get(name):
                found = _departure(name, f"does not use the config's {name}", self.written, values)
                if found.unmodelled != _NO_CHANGE:  # its default may be the value that is meant
                    yield found


class _CannotModelError(Exception):
    """Its text says why."""


def _handed_over(case: Case) -> tuple[Case, Weights | None, Launch | None]:
    """What an engine gets. The files beside the weights count, wherever the config lies."""
    checkpoint = case.drafter.require_weights()[0]
    weights = Weights.found(checkpoint, next(iter(checkpoint.files), None))
    return case.with_config(case.config_used), weights, case.launch.launch if case.launch else None


def _under(fault: KnownFault, setup: Setup, reading: Reading) -> Departure:
    values, skipped = fault.values_read(setup), fault.skipped(setup)
    alone = _departure(fault.id, fault.does, reading, values, skipped)
    why = "" if alone.reading else fault.unmodelled or alone.unmodelled
    return Departure(fault.id, fault.does, alone.reading, why, fault)


def _departure(
    name: str, does: str, reading: Reading, values: Mapping[str, Any], skipped: str = ""
) -> Departure:
    try:
        read = _with_drafts_of(reading, _with_values(_skipping(reading, skipped), values))
    except _CannotModelError as cause:
        return Departure(name, does, None, str(cause))
    if not read.changes_from(reading):
        return Departure(name, does, None, _NO_CHANGE)
    return Departure(name, does, read)


def _skipping(reading: Reading, pattern: str) -> Reading:
    try:
        return reading.skipping(pattern) if pattern else reading
    except ForgeError:
        raise _CannotModelError("the tensors that it loads do not make a drafter") from None


def _with_values(reading: Reading, values: Mapping[str, Any]) -> Reading:
    """`values` are spelled as an engine's: with lists, and a causality for each layer."""
    changes = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in values.items()
        if name in _DRAFTING
    }
    if min(changes.get("target_layer_ids") or [0]) < 0:
        raise _CannotModelError("a trace does not hold what the target's first layer is fed")
    flags = changes.pop("is_causal", None)
    read = reading.changed(**changes)
    if missing := read.config.missing:
        raise _CannotModelError(f"its own {missing[0]} is not known")
    if flags in (None, read.config.causal):
        return read
    for is_causal in (False, True, None):
        if causal_layers(read.config.layer_types, is_causal) == flags:
            return read.changed(is_causal=is_causal)
    raise _CannotModelError("no config has that mix of causal layers")


def _with_drafts_of(written: Reading, read: Reading) -> Reading:
    """A server drafts as many tokens as it is asked for, whichever slot gives the first."""
    fewer = written.config.drafts_per_step - read.config.drafts_per_step
    return read.changed(block_size=read.config.block_size + fewer) if fewer else read
