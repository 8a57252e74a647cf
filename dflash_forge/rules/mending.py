"""Changing a few values of a config and nothing else, and the command that does so."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dflash_forge.config.dialects import write_speculators, write_zlab
from dflash_forge.config.model import ResolvedConfig, comparable, same
from dflash_forge.config.provenance import NOTE_KEY, UNNAMED_TARGET, Note, Sourced
from dflash_forge.core import files, hub
from dflash_forge.core.advice import free_folder, shell_path
from dflash_forge.core.findings import Cure, Finding, ForgeError
from dflash_forge.core.typed_json import jsonable
from dflash_forge.drafters.drafter import CONFIG_NAME
from dflash_forge.drafters.new_config import config_path
from dflash_forge.drafters.overrides import apply_overrides, assignment, window_refusal
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import findings_alone
from dflash_forge.rules.cure_trials import new_errors
from dflash_forge.rules.provenance import given_fields
from dflash_forge.rules.typed_config import VLLM_TAPS, TypedConfig


class Mended(NamedTuple):
    config: dict[str, Any]
    fields: dict[str, Sourced]
    findings: list[Finding]  # on values that are unusual


def mended(case: Case, overrides: Mapping[str, Any], *, by_smoke: bool = False) -> Mended:
    """The config in use, with these values. Raises ForgeError unless that can run."""
    case = case.with_config(case.config_used)
    config, anatomy = case.require_config(), case.drafter.require_weights()[1]
    before = given_fields(case)
    fields = dict(before)
    findings = apply_overrides(fields, overrides, anatomy, case.require_target())
    named = [name for name, field in fields.items() if field is not before.get(name)]
    values = {name: fields[name].value for name in named}
    if {"layer_types", "sliding_window"} & values.keys():
        values |= _layout(case.resolved.replace(**values), values)
    raw = _with_values(config, values)
    if by_smoke or NOTE_KEY in raw:
        raw[NOTE_KEY] = _note_after(config.note, before, values, by_smoke=by_smoke).to_json()
    after = case.with_config(raw)
    after.reading()
    given = {} if by_smoke else {name: fields[name] for name in named}
    return Mended(raw, given_fields(after) | given, [] if by_smoke else findings)


def _layout(config: ResolvedConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """The layer types and the window are only right together."""
    window = config.get("sliding_window") if config.slides else values.get("sliding_window")
    if config.slides != (window is not None):
        raise window_refusal(slides=config.slides)
    return {"layer_types": config.layer_types, "sliding_window": window}


def _with_values(config: TypedConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """In the file's own spelling, unless that cannot say it, as `use_swa` cannot say a mix."""
    wanted = config.stated.replace(**values)
    raw = config.setting(values).applied_to(config.file.raw)
    edited = TypedConfig(replace(config.file, raw=raw))
    if same(edited.values, comparable(wanted)):
        return raw
    if config.layout == "speculators" and not wanted.is_causal:
        written = write_speculators(wanted, UNNAMED_TARGET)
        return written | {key: raw[key] for key in ("speculators_config",) if key in raw}
    return write_zlab(wanted) | {key: raw[key] for key in (VLLM_TAPS,) if key in raw}


def _note_after(
    note: Note, before: Mapping[str, Sourced], values: Mapping[str, Any], *, by_smoke: bool
) -> Note:
    """What smoke prefers is better than the old value, and still not known to be the true one."""

    def others(recorded: dict[str, Any] | None) -> dict[str, Any]:
        return {name: value for name, value in (recorded or {}).items() if name not in values}

    assumed = [name for name in note.assumed if name not in values]
    preferred = others(note.preferred)
    if by_smoke:
        assumed, preferred = [*assumed, *values], preferred | jsonable(values)
        published = [name for name, field in before.items() if field.source == "reference"]
        if any(before[name].value != values[name] for name in published if name in values):
            assumed, note = [*assumed, *published], replace(note, weights="home-trained")
    return replace(
        note,
        assumed=tuple(dict.fromkeys(assumed)),
        measured=note.measured and others(note.measured),
        preferred=preferred or None,
    )


def mending(case: Case, values: Mapping[str, Any]) -> tuple[str, Cure | None]:
    """A finding's fix and its cure, for values that smoke found better, by flat name."""
    # A value from training is right whatever an engine makes of it.
    case = replace(case, release=None, launch=None, server=None)
    as_used = case.with_config(case.config_used)
    try:
        old, new = case.config_used.raw, mended(case, values, by_smoke=True).config
    except ForgeError as failure:
        return _no_mending(case, failure.finding), None
    cure = Cure.between(old, new, "smoke found these values better")
    if faults := new_errors(findings_alone(as_used), findings_alone(as_used.cured(cure))):
        return _no_mending(case, faults[0]), None

    options = ["--config", _config_name(case)] if case.drafter.config else []
    for name, value in values.items():
        options += ["--set", assignment(name, value)]
    options.append("--by-smoke")
    steps = replace(case.next_steps, config=None)
    if any(map(files.is_in_memory, (steps.weights, *options))):
        command = f"{steps.infer_config(*options)}.config"
        return f"{_in_training(values)} `{command}`", replace(cure, command=command)
    output = _destination(case)
    options += ["-o", shell_path(output), *(["--force"] if output.exists() else [])]
    fix = f"Mend it: `{(command := steps.infer_config(*options))}`"
    if case.drafter.require_weights()[0].format == "gguf":
        export = replace(steps, config=output).export("llama.cpp")
        fix += f"; then put that into a new GGUF file: `{export}`"
    return fix, replace(cure, command=command)


def _in_training(values: Mapping[str, Any]) -> str:
    """Nothing here shows which of the two is as it was meant."""
    what = ", ".join(values)
    if "target_layer_ids" in values:
        what += " (the output of layer i is hidden_states[i + 1])"
    return (
        f"If the config is what you meant to train, check what the trainer uses for {what}. "
        "To keep these weights, take this config:"
    )


def _no_mending(case: Case, fault: Finding) -> str:
    search = f"Search for the true config: `{case.next_steps.recover()}`"
    return f"That change alone would leave an error ({fault.code}). {search}"


def _config_name(case: Case) -> str:
    """As `--config` takes it."""
    file = case.drafter.require_config()
    if file.path or file.from_gguf or files.is_in_memory(file.origin):
        return shell_path(file.origin)
    name = case.drafter.name
    own = f"{name}." if files.is_in_memory(name) else f"{hub.locate(name)}/"
    return name if file.origin.startswith(own) else file.origin.removesuffix(f"/{CONFIG_NAME}")


def _destination(case: Case) -> Path:
    """The config's own place, unless that is on the hub, in a GGUF file or read-only."""
    drafter = case.drafter
    path = drafter.config and drafter.config.path
    if drafter.config is None and isinstance(hub.locate(drafter.name), Path):
        path = config_path(None, drafter.require_weights()[0])
    is_writable = path and os.access(path.parent, os.W_OK)
    return path if path and is_writable else free_folder("config-mended", ".json")
