"""Turning sourced fields into a checked config.json, and putting it where engines look."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.folders import STANDARD_NAMES
from dflash_forge.checkpoint.names import trainer_names
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.dialects import write_zlab
from dflash_forge.config.model import StatedConfig, value_faults
from dflash_forge.config.provenance import NOTE_KEY, Note, Sourced, note_if_readable
from dflash_forge.core import files
from dflash_forge.core.advice import NextSteps, shell_path
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.core.typed_json import jsonable
from dflash_forge.core.writing import Output
from dflash_forge.drafters.config_file import CONFIG, CONFIG_NAME, ConfigFile, config_in
from dflash_forge.drafters.inference import infer_fields
from dflash_forge.drafters.reference import matching
from dflash_forge.drafters.registry import dissect
from dflash_forge.targets.facts import TargetFacts, public_name

_REMOTE_MODULE = "dflash"
_EXPORT_RENAMES = "`dflash-forge export` writes a folder with the usual names."


def assumed_names(fields: Mapping[str, Sourced]) -> tuple[str, ...]:
    return tuple(name for name, field in fields.items() if field.source == "assumed")


def what_is_assumed(fields: Mapping[str, Sourced]) -> str:
    sentences = []
    if names := assumed_names(fields):
        sentences.append(f"Assumed, not known: {', '.join(names)}.")
    if names := tuple(name for name, field in fields.items() if field.source == "reference"):
        sentences.append(
            f"Right only if these are the published weights, which shapes cannot show: "
            f"{', '.join(names)}."
        )
    return (
        " ".join(sentences) or "Every value comes from the shapes, the target, the trainer or you."
    )


def build_config(
    spec: StatedConfig,
    fields: Mapping[str, Sourced],
    checkpoint: Checkpoint,
    target: TargetFacts,
    *,
    home_trained: bool = False,
    recovered: bool = False,
) -> dict[str, Any]:
    """The portable config, with its note of the target and of where its values came from."""
    for name, fault in value_faults(spec):
        raise ForgeError(
            "config-value-invalid",
            f"The config for {checkpoint.source} would be invalid: {fault}.",
            "Give a sound VALUE: "
            f"`{NextSteps(checkpoint.source, target.name).infer_config('--set', f'{name}=VALUE')}`",
        )
    extras = {"tie_word_embeddings": False, **spec.extras}
    measured = {name: jsonable(f.value) for name, f in fields.items() if f.source == "measured"}
    note = Note(assumed=assumed_names(fields), measured=measured if measured or recovered else None)
    if (
        home_trained
        or any(field.source == "trainer" for field in fields.values())
        or note_if_readable(extras).home_trained
        or _has_own_taps(measured, checkpoint, target)
    ):
        note = replace(note, weights="home-trained")
    elif any(field.source == "reference" for field in fields.values()):
        note = replace(note, weights="published")
    if _has_module(checkpoint, _REMOTE_MODULE) and not spec.variant_keys.projector_type:
        model_class = spec.variant_keys.architecture
        extras.setdefault("auto_map", {"AutoModel": f"{_REMOTE_MODULE}.{model_class}"})
    return write_zlab(spec.replace(extras=for_publishing(extras, note, checkpoint, target)))


def for_publishing(
    extras: Mapping[str, Any], note: Note, checkpoint: Checkpoint, target: TargetFacts
) -> dict[str, Any]:
    """A config's other keys with this note, and without what holds only on this machine."""
    kept = {key: value for key, value in extras.items() if key != "_name_or_path"}
    # A reference into another repo is written "org/name--module.Class".
    modules = re.findall(r"'(\w+)\.\w+'", str(kept.get("auto_map")))
    if not all(_has_module(checkpoint, module) for module in modules):
        del kept["auto_map"]
    return kept | {NOTE_KEY: replace(note, target=public_name(target)).to_json()}


def _has_module(checkpoint: Checkpoint, module: str) -> bool:
    return checkpoint.folder is not None and files.occupied(checkpoint.folder / f"{module}.py")


def _has_own_taps(measured: Mapping[str, Any], checkpoint: Checkpoint, target: TargetFacts) -> bool:
    """Whether the measured taps rule out every published drafter that the shapes allow."""
    if "target_layer_ids" not in measured:
        return False
    published = [r.values["target_layer_ids"] for r in matching(dissect(checkpoint), target).exact]
    return bool(published) and tuple(measured["target_layer_ids"]) not in published


def inferred_config(checkpoint: Checkpoint, anatomy: Anatomy, target: TargetFacts) -> ConfigFile:
    """For a command that needs a config and was given bare weights."""
    inference = infer_fields(anatomy, target, checkpoint.source)
    steps = NextSteps(checkpoint.source, target.name)
    notice = warning(
        "config-inferred",
        f"{checkpoint.source} has no config.json, so one was inferred, and not saved beside it. "
        f"{what_is_assumed(inference.fields)}",
        f"Name another config, or write it: `{steps.infer_config()}`",
    )
    raw = build_config(inference.spec, inference.fields, checkpoint, target)
    return ConfigFile("the inferred config", raw, findings=(*inference.findings, notice))


def config_path(output: files.PathLike | None, checkpoint: Checkpoint) -> Path:
    """By default beside the weights."""
    path = (checkpoint.folder or Path()) if output is None else files.as_path(output)
    is_folder = os.path.isdir(path) or str(output).endswith("/")  # noqa: PTH112  never raises
    return config_in(path) if is_folder else path


def config_output(
    path: Path, checkpoint: Checkpoint, target: TargetFacts, *, force: bool
) -> Output:
    inputs = [*checkpoint.files, *([checkpoint.index] if checkpoint.index else [])]
    if target.origin == "local":
        inputs += [Path(target.name), Path(target.name, CONFIG_NAME)]
    return Output(path, CONFIG, force=force, inputs=inputs)


def loading_advice(checkpoint: Checkpoint, config_file: Path | None) -> list[Finding]:
    """What still keeps an engine from loading these weights with a config at that path."""
    findings = []
    renamed = [
        tensor.stored_name
        for name, tensor in checkpoint.tensors.items()
        if not tensor.stored_name.startswith(name)
    ]
    if checkpoint.format == "gguf":
        return [
            warning(
                "gguf-has-own-config",
                f"{checkpoint.source} is a GGUF file; llama.cpp reads its metadata, not a config.",
                "Check that metadata with `dflash-forge validate`.",
            )
        ]
    if checkpoint.is_training_format or checkpoint.is_inside_target:
        message = f"{checkpoint.source} is a trainer's checkpoint, which no engine loads as it is."
        fix = "`dflash-forge export` writes the weights alone, in a folder that an engine loads."
        return [warning("weights-not-discoverable", message, fix)]
    if names := trainer_names(checkpoint.tensors):
        message = f"The weights have a trainer's {', '.join(names)}, which engines do not know."
        findings.append(warning("weights-renamed", message, _EXPORT_RENAMES))
    elif renamed:
        findings.append(
            warning(
                "weights-renamed",
                f"Tensor names carry a prefix ({renamed[0]}), which not every engine strips.",
                _EXPORT_RENAMES,
            )
        )
    if checkpoint.folder and (command := _link_command(checkpoint, config_file)):
        findings.append(
            warning(
                "weights-not-discoverable",
                f"Engines look for {STANDARD_NAMES[0]} beside config.json, and will not find "
                f"{(checkpoint.index or checkpoint.files[0]).name} by themselves.",
                command,
            )
        )
    return findings


def _link_command(checkpoint: Checkpoint, config_file: Path | None) -> str | None:
    weights = checkpoint.index or checkpoint.files[0]
    link = (config_file or weights).parent / STANDARD_NAMES[checkpoint.index is not None]
    if link.resolve() == weights.resolve():
        return None
    beside = link.parent.resolve() == weights.parent.resolve()
    if files.occupied(link) or (len(checkpoint.files) > 1 and not (beside and checkpoint.index)):
        return "Gather both in a new folder with `dflash-forge export`."
    source = Path(weights.name) if beside else weights.absolute()
    return f"Link it: {shlex.join(['ln', '-s', shell_path(source), shell_path(link)])}"
