"""A z-lab or speculators folder. Its weights are copied as they are, or else written anew."""

from __future__ import annotations

from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dflash_forge.checkpoint.anatomy import FLOAT_DTYPES, Anatomy
from dflash_forge.checkpoint.folders import STANDARD_NAMES
from dflash_forge.checkpoint.safetensors import write_header
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core.findings import Finding, ForgeError, info, listed
from dflash_forge.core.jsontext import dump_json
from dflash_forge.core.progress import Progress
from dflash_forge.core.redaction import publishable
from dflash_forge.drafters.config_file import CONFIG_NAME
from dflash_forge.engines.serving import Serving
from dflash_forge.exports.folder import FileOrigin, place
from dflash_forge.exports.plan import Plan

# These need numpy, which an export that only copies can do without.
if TYPE_CHECKING:
    from dflash_forge.exports.tensors import Outgoing


_SINGLE, _INDEX = STANDARD_NAMES


def write_safetensors(
    plan: Plan,
    config: dict[str, Any],
    modules: list[Path],
    folder: Path,
    progress: Progress,
    copy: bool,
) -> tuple[dict[str, FileOrigin], list[Finding]]:
    """The weights, the config, and the files that travel with them."""
    checkpoint, anatomy = plan.reading.checkpoint, plan.deployment.anatomy
    if changes := _changes_needed(checkpoint, anatomy, plan.release.engine.serving):
        vocab_size = plan.case.require_target().vocab_size
        placed = _write_weights(checkpoint, anatomy, vocab_size, folder, progress)
    else:
        placed = _copy_weights(checkpoint, folder, progress, copy=copy)
    (folder / CONFIG_NAME).write_text(dump_json(config), encoding="utf-8")
    placed[CONFIG_NAME] = "written"
    for file in filter(None, [plan.deployment.mask_embedding, *modules]):
        placed[file.name] = place(file, folder / file.name, copy=True)
    return placed, changes


def _changes_needed(checkpoint: Checkpoint, anatomy: Anatomy, serving: Serving) -> list[Finding]:
    """Why the engine cannot be given the files as they are; nothing if it can."""
    if checkpoint.format == "gguf":
        return [info("weights-rewritten", "The tensors were moved from GGUF to safetensors.")]
    if checkpoint.is_training_format:
        return [info("weights-rewritten", "The weights alone were written, as one plain file.")]
    renamed = [
        f"{tensor.stored_name} to {name}"
        for name, tensor in checkpoint.tensors.items()
        if name not in anatomy.ignored and not serving.reads_name(tensor.stored_name, name)
    ]
    changes = []
    if any(checkpoint.is_copy.values()):
        changes.append(info("weights-rewritten", "The weights were written without those copies."))
    if private := publishable(checkpoint.metadata)[1]:
        message = f"Left out of the metadata, as a secret or a local place: {listed(private, 8)}."
        changes.append(info("weights-rewritten", message))
    if renamed:
        message = f"{len(renamed)} tensor(s) were renamed for this engine, as {renamed[0]}."
        changes.append(info("weights-rewritten", message))
    if anatomy.ignored and (renamed or not serving.skips_unknown_tensors):
        message = f"Training-only tensors were left out: {', '.join(anatomy.ignored[:5])}."
        changes.append(info("weights-rewritten", message))
    return changes


def _copy_weights(
    checkpoint: Checkpoint, folder: Path, progress: Progress, *, copy: bool
) -> dict[str, FileOrigin]:
    """The checkpoint's own files, under the names that engines look for."""
    count = len(checkpoint.files)
    if count == 1:
        return {_SINGLE: place(checkpoint.files[0], folder / _SINGLE, copy=copy, progress=progress)}
    names = {
        file: f"model-{number:05}-of-{count:05}.safetensors"
        for number, file in enumerate(checkpoint.files, 1)
    }
    tensors = checkpoint.tensors.values()
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors)},
        "weight_map": {tensor.stored_name: names[tensor.file] for tensor in tensors if tensor.file},
    }
    (folder / _INDEX).write_text(dump_json(index), encoding="utf-8")
    placed = {
        name: place(file, folder / name, copy=copy, progress=progress)
        for file, name in names.items()
    }
    return {**placed, _INDEX: "written"}


def _write_weights(
    checkpoint: Checkpoint, anatomy: Anatomy, vocab_size: int, folder: Path, progress: Progress
) -> dict[str, FileOrigin]:
    """One file, streamed. The safetensors library would need every tensor in memory."""
    from dflash_forge.exports.tensors import unchanged, write_pieces

    metadata = {"format": "pt"}
    if checkpoint.format == "gguf":
        outgoing = _from_gguf(checkpoint, vocab_size)
    else:
        kept = (name for name in checkpoint.tensors if name not in anatomy.ignored)
        outgoing = [unchanged(name, checkpoint.tensors[name]) for name in kept]
        metadata = {**publishable(checkpoint.metadata)[0], **metadata}
    # The widest types go first, so that every tensor starts on a multiple of its own width.
    outgoing.sort(key=lambda each: (-each.nbytes // max(prod(each.shape), 1), each.name))
    with (folder / _SINGLE).open("wb") as stream:
        write_header(stream, {each.name: (each.dtype, each.shape) for each in outgoing}, metadata)
        write_pieces(stream, outgoing, progress)
    return {_SINGLE: "written"}


def _from_gguf(checkpoint: Checkpoint, vocab_size: int) -> list[Outgoing]:
    """Undo what GGUF asked for: norms return to the matrices' type where no bit is lost."""
    from dflash_forge.exports import tensors

    dtype, outgoing = checkpoint.tensors["fc.weight"].dtype, []
    is_half = dtype in ("BF16", "F16")
    for name, tensor in checkpoint.tensors.items():
        if name == "d2t":
            outgoing.append(tensors.vocabulary_map(tensor, vocab_size, was_ids=True, as_ids=False))
        elif not {tensor.dtype, dtype} <= FLOAT_DTYPES.keys():
            raise ForgeError(
                "dtype-unsupported",
                f"{checkpoint.source} is quantized in llama.cpp's own way, which safetensors "
                "cannot hold.",
                "Export the unquantized checkpoint.",
            )
        elif tensor.dtype == "F32" and is_half and tensors.fits_exactly(tensor, dtype):
            outgoing.append(tensors.converted(name, tensor, dtype))
        else:
            outgoing.append(tensors.unchanged(name, tensor))
    return outgoing
