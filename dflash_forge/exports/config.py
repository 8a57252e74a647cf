"""The config of an export: complete, checked, and fit to be read on another machine."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.dialects import write_speculators, write_zlab
from dflash_forge.config.fields import NESTED
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.config.provenance import NOTE_KEY, UNNAMED_TARGET, read_note
from dflash_forge.core.findings import Finding, ForgeError, info, listed
from dflash_forge.core.redaction import publishable
from dflash_forge.drafters.drafter import Drafter, defaults_used
from dflash_forge.drafters.new_config import for_publishing
from dflash_forge.drafters.own_tables import with_tables_compared
from dflash_forge.drafters.reading import Reading
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import check
from dflash_forge.targets.facts import TargetFacts, hub_name

# Rewriting settles these by picking one spelling, so only the original shows them.
_AMBIGUITIES = ("config-conflict", "sliding-window-off")
_OF_THE_ORIGINAL = ("target-not-recorded", "recovered-config-unused", "values-assumed")
# SGLang expects a table whose key is set.
_TABLE_KEYS = {"embed_tokens": "has_embed_tokens", "lm_head": "has_lm_head"}
_VLLM_TAPS = "eagle_aux_hidden_state_layer_ids"
_LOCAL_CLASS = re.compile(r"(\w{1,60})\.\w+")


def reading_to_export(case: Case) -> tuple[Reading, list[Finding]]:
    """The weights and the values to write. Raises if the weights or the target contradict them."""
    file, target = case.config_used, case.require_target()
    checkpoint, anatomy = case.drafter.require_weights()
    note = read_note(file.raw, file.origin)
    # Comments in the file are no matter, since another file is written.
    plain = replace(file, findings=(), notices=())
    drafter = Drafter(case.drafter.name, checkpoint, as_exported(anatomy, checkpoint), plain)
    case = replace(case, drafter=drafter, launch=None)
    _refuse_guesses(case)
    # vLLM has no default activation for the speculators layout.
    config = case.resolved.replace(hidden_act=case.resolved.hidden_act)
    findings = [*file.findings, *defaults_used(config, file.origin)]
    config = config.replace(extras=for_publishing(config.extras, note, checkpoint, target))
    config, private = _without_private_keys(config)
    if private:
        message = f"Left out of the config, as a secret or a local place: {listed(private, 8)}."
        lost_target = f"{NOTE_KEY}.target" in private
        fix = "Where a command needs the target, pass --target." if lost_target else ""
        findings.append(info("private-keys-left-out", message, fix))

    rewritten = _faults(case, write_zlab(config.as_stated()))
    findings += [found for found in rewritten if found.code not in _OF_THE_ORIGINAL]
    refuse_errors(findings)
    for found in _faults(case, file.raw):
        if found.code in _AMBIGUITIES:
            fix = "Check the value in the exported config."
            findings.append(replace(found, severity="warning", fix=fix))
        elif found.code in _OF_THE_ORIGINAL and (note.assumed or found.code != "values-assumed"):
            findings.append(replace(found, severity="warning"))
    reading, compared = _without_copies(Reading(checkpoint, config), case)
    return reading, findings + compared


def refuse_errors(findings: Sequence[Finding]) -> None:
    if errors := [found for found in findings if found.severity == "error"]:
        fixes = dict.fromkeys(found.fix for found in errors)
        raise ForgeError(errors[0].code, " ".join(e.message for e in errors), " ".join(fixes))


def as_exported(anatomy: Anatomy, checkpoint: Checkpoint) -> Anatomy:
    """GGUF's block types are no matter for a config: each tensor carries its own."""
    return replace(anatomy, quantization=None) if checkpoint.format == "gguf" else anatomy


def exported_config(
    layout: str, config: ResolvedConfig, original: dict[str, Any], target: TargetFacts
) -> dict[str, Any]:
    if layout == "speculators":
        name = hub_name(target) or UNNAMED_TARGET
        return write_speculators(config.as_stated(), name, target.architectures)
    raw = write_zlab(config.as_stated())
    if original.get(_VLLM_TAPS):  # early vLLM releases and some vendors' classes need it
        raw[_VLLM_TAPS] = [tap + 1 for tap in config.target_layer_ids]
    return raw


def with_modules(config: dict[str, Any], folder: Path | None) -> tuple[dict[str, Any], list[Path]]:
    """The files that `auto_map` names, to be copied and never run. Entries without one go."""
    entries = config.get("auto_map")
    kept, modules = {}, set()
    for kind, entry in entries.items() if isinstance(entries, dict) else ():
        classes = entry if isinstance(entry, list) else [entry]
        matches = filter(None, (_LOCAL_CLASS.fullmatch(str(name)) for name in classes))
        paths = {(folder or Path()) / f"{match[1]}.py" for match in matches}
        if all(folder and path.is_file() for path in paths):
            kept[kind] = entry
            modules |= paths
    others = {key: value for key, value in config.items() if key != "auto_map"}
    return (config | {"auto_map": kept} if kept else others), sorted(modules)


def _faults(case: Case, raw: dict[str, Any]) -> list[Finding]:
    """But for the engine's: it is given other files than these, and the Plan judges those."""
    file = replace(case.drafter.require_config(), raw=raw, from_gguf=False)
    diagnosis = check(replace(case, drafter=replace(case.drafter, config=file)))
    engines = [found for view in diagnosis.engines for found in view.findings]
    return [found for found in diagnosis.findings if found not in engines]


def _refuse_guesses(case: Case) -> None:
    """An export would turn a loader's default for these into a stated value."""
    (typed := case.require_config()).require_usable()
    config, origin = case.resolved, typed.origin
    unsafe = ["target_layer_ids", "mask_token_id", "block_size", "rope_theta"]
    if typed.stated.sliding_window:
        unsafe.append("layer_types")
    if case.geometry is None:
        unsafe += ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    if missing := [*config.missing, *(name for name in unsafe if name in config.defaulted)]:
        raise ForgeError(
            "config-key-missing",
            f"{origin} does not give {', '.join(missing)}, and the weights cannot show that.",
            "Add it, or write a whole config with `dflash-forge infer-config` or `recover`.",
        )
    if config.block_size < 2:
        message = (
            f"{origin} sets block_size to {config.block_size}, which leaves room for no draft."
        )
        raise ForgeError("config-value-invalid", message, "Use the block size from training.")


def _without_private_keys(config: ResolvedConfig) -> tuple[ResolvedConfig, list[str]]:
    """Also gives the keys that held a secret, or a place on this machine or its network."""
    stated = {"quantization_config": config.get("quantization_config")}
    kept, dropped = publishable({**config.extras, **stated})
    kept[NOTE_KEY] = {"target": None, **kept[NOTE_KEY]}
    return config.replace(quantization_config=kept.pop("quantization_config"), extras=kept), dropped


def _without_copies(reading: Reading, case: Case) -> tuple[Reading, list[Finding]]:
    """Every engine can share the target's tables, so a drafter's copies of them are left out."""
    checkpoint, config = reading.checkpoint, reading.config
    weights, target = case.drafter.require_weights(), case.require_target()
    anatomy, findings = with_tables_compared(*weights, target, case.progress)
    copies = [name for name, is_copy in anatomy.is_copy.items() if is_copy]
    findings = [found for found in findings if found.code != "table-copied"]
    tensors = dict(checkpoint.tensors)
    if saved := sum(tensors.pop(f"{name}.weight").nbytes for name in copies):
        message = f"Left out as copies of the target's: {' and '.join(copies)} ({saved:,} bytes)."
        findings.append(info("table-copied", message))
    if "lm_head" in copies:
        config = config.replace(has_own_lm_head=None)
    if stale := {_TABLE_KEYS[name] for name in copies}:
        extras = {key: value for key, value in config.extras.items() if key not in stale}
        if NESTED in extras:
            extras[NESTED] = {k: v for k, v in extras[NESTED].items() if k not in stale}
        config = config.replace(extras=extras)
    return Reading(replace(checkpoint, tensors=tensors, is_copy=anatomy.is_copy), config), findings
