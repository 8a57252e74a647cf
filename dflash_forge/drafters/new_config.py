"""Turning sourced fields into a checked config.json, and putting it where engines look."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.folders import PICKLE_SUFFIXES, STANDARD_NAMES, WEIGHT_SUFFIXES
from dflash_forge.checkpoint.table import Checkpoint, trainer_names
from dflash_forge.config.dialects import write_zlab
from dflash_forge.config.model import StatedConfig, value_faults
from dflash_forge.config.provenance import NOTE_KEY, Note, Sourced, note_if_readable
from dflash_forge.core import files, jsontext
from dflash_forge.core.advice import NextSteps, shell_path
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.core.typed_json import jsonable
from dflash_forge.core.writing import FileKind, Output
from dflash_forge.drafters.drafter import (
    CONFIG_NAME,
    ConfigFile,
    config_in,
    gguf_ignores,
    has_drafter_keys,
    open_drafter,
)
from dflash_forge.drafters.inference import infer_fields
from dflash_forge.drafters.reference import matching
from dflash_forge.drafters.registry import dissect
from dflash_forge.targets.facts import TargetFacts, public_name

_REMOTE_MODULE = "dflash"
_EXPORT_RENAMES = "`dflash-forge export` writes a folder with the usual names."


def assumed_names(fields: Mapping[str, Sourced]) -> tuple[str, ...]:
    return tuple(name for name, field in fields.items() if field.source == "assumed")


def build_config(
    stated: StatedConfig,
    fields: Mapping[str, Sourced],
    checkpoint: Checkpoint,
    target: TargetFacts,
    *,
    home_trained: bool = False,
    searched: bool | None = None,
) -> dict[str, Any]:
    """The portable config, with its note of the target and of where its values came from.

    `searched` is for recover, which says whether it searched every field to the end.
    """
    for name, fault in value_faults(stated):
        command = NextSteps(checkpoint.source, target.name).infer_config("--set", f"{name}=VALUE")
        message = f"The config for {checkpoint.source} would be invalid: {fault}."
        raise ForgeError("config-value-invalid", message, f"Give a sound VALUE: `{command}`")
    extras = {"tie_word_embeddings": False, **stated.extras}
    measured = {name: jsonable(f.value) for name, f in fields.items() if f.source == "measured"}
    earlier = note_if_readable(extras)
    preferred = {
        name: value
        for name, value in (earlier.preferred or {}).items()
        if name not in measured and value == jsonable(stated.get(name))
    }
    preferred |= {name: jsonable(f.value) for name, f in fields.items() if f.source == "read"}
    note = Note(
        assumed=assumed_names(fields),
        measured=measured if measured or searched is not None else None,
        searched=searched,
        preferred=preferred or None,
    )
    if (
        home_trained
        or any(field.source == "trainer" for field in fields.values())
        or earlier.home_trained
        or _has_own_taps(fields, checkpoint, target)
    ):
        note = replace(note, weights="home-trained")
    elif any(field.source == "reference" for field in fields.values()):
        note = replace(note, weights="published")
    if _has_module(checkpoint, _REMOTE_MODULE) and not stated.variant_keys.projector_type:
        model_class = stated.variant_keys.architecture
        extras.setdefault("auto_map", {"AutoModel": f"{_REMOTE_MODULE}.{model_class}"})
    return write_zlab(stated.replace(extras=for_publishing(extras, note, checkpoint, target)))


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


def without_disproved(
    fields: Mapping[str, Sourced], checkpoint: Checkpoint, target: TargetFacts
) -> dict[str, Sourced]:
    """If the taps show these to be other weights, a published drafter's values are guesses."""
    is_other = _has_own_taps(fields, checkpoint, target)
    reason = "a published drafter's, but these weights have other taps"
    return {
        name: replace(f, source="assumed", reason=reason)
        if is_other and f.source == "reference"
        else f
        for name, f in fields.items()
    }


def _has_own_taps(
    fields: Mapping[str, Sourced], checkpoint: Checkpoint, target: TargetFacts
) -> bool:
    """Whether the recovered taps rule out every published drafter that the shapes allow."""
    if not (taps := fields.get("target_layer_ids")) or taps.source not in ("measured", "read"):
        return False
    published = [r.values["target_layer_ids"] for r in matching(dissect(checkpoint), target).exact]
    return bool(published) and tuple(taps.value) not in published


def inferred_config(checkpoint: Checkpoint, anatomy: Anatomy, target: TargetFacts) -> ConfigFile:
    """For a command that needs a config and was given bare weights."""
    inference = infer_fields(anatomy, target, checkpoint.source)
    steps = NextSteps(checkpoint.source, target.name)
    message = f"{checkpoint.source} has no config.json, so one was inferred, and not saved."
    if names := assumed_names(inference.fields):
        message += f" Assumed, not known: {', '.join(names)}."
    if names := tuple(n for n, field in inference.fields.items() if field.source == "reference"):
        message += " Right only if these are the published weights, which shapes cannot show: "
        message += f"{', '.join(names)}."
    fix = f"Name another config, or write it: `{steps.infer_config()}`"
    notice = warning("config-inferred", message, fix)
    raw = build_config(inference.stated, inference.fields, checkpoint, target)
    return ConfigFile("the inferred config", raw, findings=(*inference.findings, notice))


def config_path(output: files.PathLike | None, checkpoint: Checkpoint) -> Path:
    """By default beside the weights."""
    if output is None and checkpoint.opening:
        message = f"{checkpoint.source} has no folder to write a config in."
        raise ForgeError("option-invalid", message, "Name an `output`, or use the report's config.")
    path = (checkpoint.folder or Path()) if output is None else files.as_path(output)
    is_folder = os.path.isdir(path) or str(output).endswith("/")  # noqa: PTH112  never raises
    return config_in(path) if is_folder else path


def _is_drafter_config(path: Path) -> bool:
    """By its keys, or else by the weights that an engine would load with it."""
    try:
        config = jsontext.read_json_object(path).value
    except ForgeError:
        config = {}
    if has_drafter_keys(config):
        return True
    if path.name != CONFIG_NAME or config_in(path.parent) != path:
        return False
    weights = [each for each in path.parent.iterdir() if each.name.endswith(WEIGHT_SUFFIXES)]
    # Beside other weights, a pickle is training state.
    weights = [each for each in weights if each.suffix not in PICKLE_SUFFIXES] or weights
    standard = [each for each in weights if each.name in STANDARD_NAMES]
    # Another model's config is the drafter's own only where it was copied in to serve as that.
    owners = standard if config else standard or weights
    anatomies = (open_drafter(each, read_config=False).anatomy for each in owners)
    return bool(owners) and all(anatomy and anatomy.geometry for anatomy in anatomies)


# What --force may replace with a config.
CONFIG = FileKind("a drafter's config", _is_drafter_config, backed_up=True)


def config_output(
    path: Path, checkpoint: Checkpoint, target: TargetFacts, *, force: bool
) -> Output:
    inputs = [*checkpoint.files, *([checkpoint.index] if checkpoint.index else [])]
    if target.origin == "local":
        inputs += [Path(target.name), Path(target.name, CONFIG_NAME)]
    return Output(path, CONFIG, force=force, inputs=inputs)


def loading_advice(checkpoint: Checkpoint, config_file: Path | None) -> Iterator[Finding]:
    """What still keeps an engine from loading these weights with a config at that path."""
    if checkpoint.format == "gguf":
        yield gguf_ignores(checkpoint, "a config")
        return
    if not checkpoint.opening and (checkpoint.is_training_format or checkpoint.is_inside_target):
        message = f"{checkpoint.source} is in a trainer's format, which not every engine loads."
        fix = "`dflash-forge export` writes the weights alone, in a folder that an engine loads."
        yield warning("weights-not-discoverable", message, fix)
        return
    tensors = checkpoint.tensors
    prefixed = [t.stored_name for name, t in tensors.items() if not t.stored_name.startswith(name)]
    if names := trainer_names(tensors):
        message = f"The weights have a trainer's {', '.join(names)}, which engines do not know."
        yield warning("weights-renamed", message, _EXPORT_RENAMES)
    elif prefixed:
        message = f"Tensor names carry a prefix ({prefixed[0]}), which not every engine strips."
        yield warning("weights-renamed", message, _EXPORT_RENAMES)
    if checkpoint.folder and (how := _how_to_link(checkpoint, config_file)):
        message = (
            f"Engines look for {STANDARD_NAMES[0]} beside config.json, and will not find "
            f"{(checkpoint.index or checkpoint.files[0]).name} by themselves."
        )
        yield warning("weights-not-discoverable", message, how)


def _how_to_link(checkpoint: Checkpoint, config_file: Path | None) -> str | None:
    weights = checkpoint.index or checkpoint.files[0]
    link = (config_file or weights).parent / STANDARD_NAMES[checkpoint.index is not None]
    if link.resolve() == weights.resolve():
        return None
    beside = link.parent.resolve() == weights.parent.resolve()
    if files.occupied(link) or (len(checkpoint.files) > 1 and not (beside and checkpoint.index)):
        return "Gather both in a new folder with `dflash-forge export`."
    source = Path(weights.name) if beside else weights.absolute()
    return f"Link it: {shlex.join(['ln', '-s', shell_path(source), shell_path(link)])}"
