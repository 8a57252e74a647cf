"""What a release makes of a drafter, as Readings that can be replayed."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dflash_forge.config.model import causal_layers
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import FIELDS, TABLE
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.release import Release
from dflash_forge.engines.setup import Setup, Weights
from dflash_forge.rules.case import Case
from dflash_forge.rules.engine_view import setup_of, view_of

# The values that change a draft. The block's size is left to the launch line.
_FIELDS = [
    n for n in TABLE.fixed_by("training") if FIELDS[n].rating != "none" and n != "block_size"
]


class _CannotModelError(Exception):
    """Its text says why."""


def fault_readings(
    case: Case, reading: Reading, engine: Engine
) -> list[tuple[KnownFault, Reading]]:
    """Each fault of any release that changes this drafter in a known way, applied alone."""
    found = []
    for fault in engine.faults_for(_setup(case, engine)) if reading.is_dflash else ():
        with suppress(_CannotModelError):
            found.append((fault, _under(fault, _setup(case, engine), reading)))
    return [(fault, each) for fault, each in found if each.changes_from(reading)]


def as_read_by(case: Case, reading: Reading, release: Release) -> Reading:
    """With all that is modelled: its faults together, and what its engine reads otherwise."""
    if not reading.is_dflash:
        return reading
    view = view_of(release, case.with_config(case.config_used), _weights(case))
    for fault in release.faults_for(_setup(case, release.engine)):
        reading = reading.skipping(fault.skips) if fault.skips else reading
    values = {n: x.value for n, x in view.effective.items() if x.status in ("differs", "default")}
    if "layer_types" in values:
        values["is_causal"] = view.effective["is_causal"].value
    for name in _FIELDS:
        with suppress(_CannotModelError):
            reading = _with_values(reading, {name: values[name]} if name in values else {})
    return reading


def _weights(case: Case) -> Weights | None:
    """The files beside the weights count, wherever the config lies: the reading loads them."""
    checkpoint = case.drafter.require_weights()[0]
    return Weights.found(checkpoint, next(iter(checkpoint.files), None))


def _setup(case: Case, engine: Engine) -> Setup:
    return setup_of(engine, case.with_config(case.config_used), _weights(case))


def _under(fault: KnownFault, setup: Setup, reading: Reading) -> Reading:
    before = dict(setup.effective.values)
    fault.reread(setup)
    values = {n: x.value for n, x in setup.effective.values.items() if x is not before.get(n)}
    return _with_values(reading.skipping(fault.skips) if fault.skips else reading, values)


def _with_values(reading: Reading, values: Mapping[str, Any]) -> Reading:
    """`values` are spelled as an engine's: with lists, and a causality for each layer."""
    changes = {n: tuple(x) if isinstance(x, list) else x for n, x in values.items() if n in _FIELDS}
    if min(changes.get("target_layer_ids") or [0]) < 0:
        raise _CannotModelError("a trace does not hold what the first layer is fed")
    flags = changes.pop("is_causal", None)
    read = reading.changed(**changes)
    if missing := read.config.missing:
        raise _CannotModelError(f"its {missing[0]} is not known")
    if flags is not None and flags != read.config.causal:
        kinds = read.config.layer_types
        fitting = [each for each in (False, True, None) if causal_layers(kinds, each) == flags]
        if not fitting:
            raise _CannotModelError("no config has that mix of causal layers")
        read = read.changed(is_causal=fitting[0])
    # A server drafts as many tokens as it is asked for, whichever slot gives the first.
    fewer = reading.config.drafts_per_step - read.config.drafts_per_step
    return read.changed(block_size=read.config.block_size + fewer) if fewer else read
