"""Turning sourced fields into a checked config.json, and putting it where engines look."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.open import STANDARD_NAMES
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.inputs import CONFIG_NAME, ConfigFile
from dflash_forge.commands.replaceable import CONFIG
from dflash_forge.config.model import StatedConfig
from dflash_forge.config.provenance import NOTE_KEY, Note, Sourced
from dflash_forge.config.schema import schema_problems
from dflash_forge.config.zlab import write_zlab
from dflash_forge.findings import Finding, ForgeError, warning
from dflash_forge.infer.fields import infer_fields
from dflash_forge.io import files
from dflash_forge.io.writing import Output
from dflash_forge.targets.facts import TargetFacts

_REMOTE_MODULE = "dflash"


def assumed_names(fields: Mapping[str, Sourced]) -> tuple[str, ...]:
    return tuple(name for name, field in fields.items() if field.source == "assumed")


def build_config(
    spec: StatedConfig, fields: Mapping[str, Sourced], checkpoint: Checkpoint, target: TargetFacts
) -> dict[str, Any]:
    """The portable config with its note of target and assumptions, checked against the schema."""
    extras = {"tie_word_embeddings": False, **spec.extras}
    if checkpoint.folder and files.occupied(checkpoint.folder / f"{_REMOTE_MODULE}.py"):
        model_class = spec.variant_keys.architecture
        extras.setdefault("auto_map", {"AutoModel": f"{_REMOTE_MODULE}.{model_class}"})
    extras[NOTE_KEY] = Note(target.name, assumed_names(fields)).to_json()
    config = write_zlab(spec.replace(extras=extras))
    if problems := schema_problems(config):
        raise ForgeError(
            "config-not-written",
            f"The config for {checkpoint.source} would be invalid: {'; '.join(problems)}.",
            "Correct the value with --set KEY=VALUE.",
        )
    return config


def inferred_config(checkpoint: Checkpoint, anatomy: Anatomy, target: TargetFacts) -> ConfigFile:
    """For a command that needs a config and was given bare weights."""
    inference = infer_fields(anatomy, target, checkpoint.source)
    notice = warning(
        "config-inferred",
        f"{checkpoint.source} has no config.json, so one was inferred, and not saved beside it. "
        f"Assumed: {', '.join(assumed_names(inference.fields)) or 'nothing'}.",
        "Write it with `dflash-forge infer-config`, or name another with --config.",
    )
    raw = build_config(inference.spec, inference.fields, checkpoint, target)
    return ConfigFile("the inferred config", raw, findings=(*inference.findings, notice))


def config_path(output: files.PathLike | None, checkpoint: Checkpoint) -> Path:
    """By default beside the weights."""
    path = (checkpoint.folder or Path()) if output is None else files.as_path(output)
    is_folder = os.path.isdir(path) or str(output).endswith("/")  # noqa: PTH112  never raises
    return path / CONFIG_NAME if is_folder else path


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
    if renamed:
        findings.append(
            warning(
                "weights-prefixed",
                f"Tensor names carry a prefix ({renamed[0]}), which not every engine strips.",
                "`dflash-forge export` writes a folder with plain names.",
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


def shell_path(path: files.PathLike) -> str:
    """A path that no command takes for an option."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text
