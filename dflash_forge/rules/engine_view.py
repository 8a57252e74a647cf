"""The effective config: what an engine will use, set against what the file says."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from dflash_forge.config.compare import comparable, one_spelling, same
from dflash_forge.config.model import FULL, causal_layers
from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.core.typed_json import JsonObject
from dflash_forge.drafters.registry import FIELDS, TABLE, variant_named
from dflash_forge.engines.config_class import TYPED_KEYS
from dflash_forge.engines.effective import EffectiveConfig, EffectiveValue, EngineIssue, NoValue
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.registry import ENGINES, Release
from dflash_forge.engines.setup import Launch, Setup, Weights
from dflash_forge.rules.inputs import CheckInputs

Status = Literal["stated", "differs", "default", "unused", "unknown"]

_OFF = {"mrope_section": None} | {name: f.off for name, f in FIELDS.items() if f.switch}
# Whether a head is used is settled by each engine's rules on tensors.
_ROWS = [name for name, f in FIELDS.items() if f.fixed_by != "saving" and name != "has_own_lm_head"]


@dataclass(frozen=True)
class Setting:
    value: Any  # None also where the status is `unused` or `unknown`
    stated: Any
    status: Status
    key: str | None
    source: str
    note: str


@dataclass(frozen=True)
class EngineView(JsonObject):
    """One engine's view of a config. `effective` is empty if it cannot read the layout."""

    name: str
    title: str
    version: str
    rules_version: str
    effective: dict[str, Setting]
    stops: tuple[EngineIssue, ...]
    cautions: tuple[EngineIssue, ...]

    @property
    def differing(self) -> dict[str, Setting]:
        return {name: row for name, row in self.effective.items() if row.status == "differs"}


def setup_of(
    engine: Engine,
    inputs: CheckInputs,
    weights: Weights | None = None,
    launch: Launch | None = None,
) -> Setup:
    effective = engine.read(inputs.config, inputs.target)
    _accept_registered_class(engine, effective)
    return Setup(effective, inputs.spec, inputs.anatomy, weights, inputs.target, launch)


def _accept_registered_class(engine: Engine, effective: EffectiveConfig) -> None:
    """The engine has more drafter classes than we have rules for."""
    foreign = [stop for stop in effective.stops if stop.code == "architectures-foreign"]
    registered = engine.classes.drafters if engine.classes and foreign else ()
    listed = effective.get("architectures") or ()
    known = [name for name in listed if name in registered]
    others = [
        e.title for e in ENGINES if e.classes and any(n in e.classes.drafters for n in listed)
    ]
    if foreign and others and not known:  # another name would lose whatever that class adds
        fix = f"Serve it with {' or '.join(others)}, which has that class."
        effective.stops[effective.stops.index(foreign[0])] = replace(foreign[0], fix=fix)
    if known:
        effective.stops.remove(foreign[0])
        effective.source = foreign[0].source
        effective.caution(
            code="engine-not-verified",
            message=f"has a class for {known[0]}, but only the rules that it shares with DFlash "
            "were checked",
            fix="Measure the running server with `dflash-forge probe`.",
        )


def view_of(
    release: Release,
    inputs: CheckInputs,
    weights: Weights | None = None,
    launch: Launch | None = None,
) -> EngineView:
    engine = release.engine
    if inputs.layout == "gguf" and not engine.reads_gguf:
        effective = EffectiveConfig(inputs.config, "its loader")
        effective.caution(
            code="engine-not-verified",
            message="has no rules here for a drafter in a GGUF file",
            fix="Validate the safetensors checkpoint that the file was made from.",
        )
    else:
        setup = setup_of(engine, inputs, weights, launch)
        effective = setup.effective
        _refuse_miswritten(effective, release, inputs)
        _refuse_other_tap_count(effective, inputs)
        _apply_known_faults(release, setup)
    return EngineView(
        engine.name,
        engine.title,
        release.version,
        engine.version,
        _settings(effective, inputs) if effective.values else {},
        tuple(dict.fromkeys(effective.stops)),
        tuple(effective.cautions),
    )


def _apply_known_faults(release: Release, setup: Setup) -> None:
    """Turn the newest release's reading into that of `release`, and say what it does wrong."""
    effective, faults = setup.effective, release.faults_for(setup)
    engine = release.engine
    # An upgrade must not lead into another fault, unless a harmless flag cures that one.
    certain = [f for f in engine.faults_for(setup) if f.effect != "risks" and not f.portable]
    for fault in faults:
        advice = fault.advice(engine.title, setup, engine.oldest_release(certain))
        issue = EngineIssue(fault.code, fault.describe(setup), advice, fault.source)
        (effective.stops if fault.is_fatal(setup) else effective.cautions).append(issue)
    for fault in faults:
        if fault.reread:
            effective.source = fault.source
            fault.reread(effective)
    if release.is_newer:
        effective.source = "its source was not read"
        effective.caution(
            code="engine-not-verified",
            message=f"is newer than {release.engine.version}, the last release that this tool "
            "knows, and was taken to behave the same",
            fix="Measure the running server with `dflash-forge probe`.",
        )
    elif release.is_unread and not any(fault.code == "engine-too-old" for fault in faults):
        effective.source = "its source was not read"
        effective.caution(
            code="engine-not-verified",
            message=f"may lack DFlash or a part of it: the rules are those of "
            f"{release.engine.version}",
            fix=f"Use {release.engine.title} {release.engine.version} or later.",
        )


def _refuse_miswritten(effective: EffectiveConfig, release: Release, inputs: CheckInputs) -> None:
    """The rules saw the retyped config; the engine gets the file as it is."""
    fatal = {use.key: use.source for use in effective.values.values() if use.key}
    for name in release.engine.casts & effective.values.keys():
        fatal.pop(effective.values[name].key or "", None)
    if "hidden_size" in effective.values and release.engine.strictly_typed:
        checked_in = effective.values["hidden_size"].source
        fatal |= {inputs.place(key): checked_in for key in TYPED_KEYS}
    for edit in inputs.typed.retyped:
        if edit.path in fatal:
            message = f"cannot use {edit.path} as it is written"
            fix = f"Write it as {json.dumps(edit.value)}."
            effective.stops.append(EngineIssue("config-value-type", message, fix, fatal[edit.path]))
            return


def _refuse_other_tap_count(effective: EffectiveConfig, inputs: CheckInputs) -> None:
    """The taps that an engine ends up with, its own defaults included, have to fill fc."""
    taps, geometry = effective.value("target_layer_ids"), inputs.geometry
    if not taps or not geometry or len(taps) == geometry.num_taps or effective.stops:
        return
    if not variant_named(inputs.spec.variant).flexible_fc:
        effective.source = effective.values["target_layer_ids"].source
        effective.stop(
            code="tap-count-mismatch" if inputs.spec.target_layer_ids else "taps-missing",
            message=f"ends up with {len(taps)} taps for an fc that takes {geometry.num_taps}",
            fix="List the taps from training, or use another engine.",
        )


def _settings(effective: EffectiveConfig, inputs: CheckInputs) -> dict[str, Setting]:
    said = comparable(inputs.spec)
    layer_types = said["layer_types"] or [FULL] * len(effective.value("layer_types") or ())
    said["is_causal"] = list(causal_layers(layer_types, said["is_causal"]))
    settings = {}
    for name in ("variant", *_ROWS, "mrope_section"):
        use = effective.values.get(
            name, EffectiveValue(None, None, effective.values["variant"].source, "not read")
        )
        value = use.value
        if not isinstance(value, NoValue):
            value = one_spelling(inputs.spec, name, value)
        switched_off = said[name] == _OFF.get(name) and value in (said[name], NoValue.UNUSED)
        if switched_off and (name in _OFF or name in TABLE.variant_fields):
            continue
        status = _status(name, value, said[name], use)
        shown = None if isinstance(value, NoValue) else value
        note = use.note
        if status in ("differs", "default") and not use.key and said[name] != _OFF.get(name):
            note = "; ".join(filter(None, [note, _readers(name, said[name], inputs)]))
        settings[name] = Setting(shown, said[name], status, use.key, use.source, note)
    return settings


def _readers(name: str, stated: Any, inputs: CheckInputs) -> str:
    """Which engines do take this value from the file, in their newest releases."""
    titles = []
    for engine in ENGINES:
        use = engine.read(inputs.config, inputs.target).values.get(name)
        if use and use.key and same(use.value, stated):
            titles.append(engine.title)
    return f"it is read by {', '.join(titles)}" if titles else ""


def _status(name: str, value: Any, stated: Any, use: EffectiveValue) -> Status:
    if value is NoValue.UNUSED:
        return "unused"
    if value is NoValue.UNKNOWN:
        return "unknown"
    if same(value, stated):
        return "stated"
    if stated is None and name not in _OFF:
        return "default"
    return "default" if use.key is None and stated == _OFF.get(name) else "differs"


def with_named_engine(findings: Sequence[Finding], view: EngineView) -> list[Finding]:
    """Whatever stops the engine becomes an error, under the code of the fault behind it."""
    merged = list(findings)
    for stop in view.stops:
        sentence = _sentence(view, stop)
        index = next((i for i, found in enumerate(findings) if found.code == stop.code), None)
        if index is None:
            merged.append(error(stop.code, sentence, stop.fix))
        else:
            message = f"{merged[index].message} {sentence}"
            merged[index] = replace(merged[index], severity="error", message=message)
    merged += [warning(note.code, _sentence(view, note), note.fix) for note in view.cautions]
    for name, row in view.effective.items():
        changed = row.status == "differs" or (row.status == "default" and name in _OFF)
        if changed and not _is_explained(row, view):
            merged.append(_differs(view, name, row))
    is_said = any(note.code == "engine-not-verified" for note in view.cautions)
    if view.version != view.rules_version and not is_said:
        merged.append(
            info(
                "engine-not-verified",
                f"The rules were read from {view.title} {view.rules_version}. Beyond the known "
                f"faults reported here, the behaviour of {view.version} is not verified.",
            )
        )
    return merged


def with_all_engines(findings: Sequence[Finding], views: Sequence[EngineView]) -> list[Finding]:
    """No engine was named, so none can make an error; each fault says which ones it stops."""
    merged = []
    for finding in findings:
        stopped = [v.title for v in views if any(stop.code == finding.code for stop in v.stops)]
        suffix = f" This stops {', '.join(stopped)}." if stopped else ""
        merged.append(replace(finding, message=finding.message + suffix))
    return merged


def _is_explained(row: Setting, view: EngineView) -> bool:
    """A fault that changed the value left a note on it, and has said so already."""
    return bool(row.note) and any(note.source == row.source for note in view.cautions)


def _sentence(view: EngineView, remark: EngineIssue) -> str:
    return f"{view.title} {view.version} {remark.message} ({remark.source})."


def _differs(view: EngineView, name: str, row: Setting) -> Finding:
    used = "no value from the file" if row.value is None else json.dumps(row.value)[:200]
    note = f": {row.note}" if row.note else ""
    return warning(
        "engine-differs",
        f"For {name}, {view.title} {view.version} uses {used} where the config means "
        f"{json.dumps(row.stated)[:200]}{note} ({row.source}).",
        f"Try `dflash-forge export --for {view.name}`, and measure with `dflash-forge probe`.",
    )
