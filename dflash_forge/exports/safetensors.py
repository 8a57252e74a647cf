"""The weights of a z-lab or speculators folder: copied as they are, or else written anew."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dflash_forge.checkpoint.anatomy import FLOAT_DTYPES
from dflash_forge.checkpoint.folders import STANDARD_NAMES
from dflash_forge.checkpoint.safetensors import write_header
from dflash_forge.checkpoint.table import DTYPE_BITS, Checkpoint
from dflash_forge.core.findings import Finding, ForgeError, info, listed
from dflash_forge.core.jsontext import dump_json
from dflash_forge.core.redaction import publishable
from dflash_forge.exports.folder import Stage
from dflash_forge.exports.plan import Plan

# These need numpy, which an export that only copies can do without.
if TYPE_CHECKING:
    from dflash_forge.exports.tensors import Outgoing

_SINGLE, _INDEX = STANDARD_NAMES


def write_weights(plan: Plan, stage: Stage, *, copy: bool) -> list[Finding]:
    if changes := list(changes_needed(plan)):
        _rewrite(plan, stage)
    else:
        _copy(plan.reading.checkpoint, stage, copy=copy)
    return [info("weights-rewritten", change) for change in changes]


def changes_needed(plan: Plan) -> Iterator[str]:
    """Why the engine cannot be given the files as they are; nothing if it can."""
    checkpoint, serving = plan.reading.checkpoint, plan.engine.serving
    if checkpoint.format == "gguf":
        yield "The tensors were moved from GGUF to safetensors."
        return
    if checkpoint.is_training_format:
        yield "The weights alone were written, as one plain file."
        return
    ignored = plan.anatomy.ignored
    renamed = [
        f"{tensor.stored_name} to {name}"
        for name, tensor in checkpoint.tensors.items()
        if name not in ignored and not serving.reads_name(tensor.stored_name, name)
    ]
    if any(checkpoint.is_copy.values()):
        yield "The weights were written without those copies."
    if private := publishable(checkpoint.metadata)[1]:
        yield f"Left out of the metadata, as a secret or a local place: {listed(private, 8)}."
    if renamed:
        yield f"{len(renamed)} tensor(s) were renamed for this engine, as {renamed[0]}."
    if ignored and (renamed or not serving.skips_unknown_tensors):
        yield f"Training-only tensors were left out: {', '.join(ignored[:5])}."


def _copy(checkpoint: Checkpoint, stage: Stage, *, copy: bool) -> None:
    """The checkpoint's own files, under the names that engines look for."""
    count, names = len(checkpoint.files), {}
    for number, file in enumerate(checkpoint.files, 1):
        names[file] = _SINGLE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
        stage.place(file, names[file], copy=copy)
    if count > 1:
        tensors = checkpoint.tensors.values()
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors)}
        places = {tensor.stored_name: names[tensor.file] for tensor in tensors if tensor.file}
        stage.write(_INDEX, dump_json({"metadata": metadata, "weight_map": places}))


def _rewrite(plan: Plan, stage: Stage) -> None:
    """One file, streamed. The safetensors library would need every tensor in memory."""
    from dflash_forge.exports.tensors import unchanged, write_pieces

    checkpoint, metadata = plan.reading.checkpoint, {"format": "pt"}
    if checkpoint.format == "gguf":
        outgoing = _from_gguf(checkpoint, plan.target.vocab_size)
    else:
        kept = (name for name in checkpoint.tensors if name not in plan.anatomy.ignored)
        outgoing = [unchanged(name, checkpoint.tensors[name]) for name in kept]
        metadata = {**publishable(checkpoint.metadata)[0], **metadata}
    # The widest types go first, so that every tensor starts on a multiple of its own width.
    outgoing.sort(key=lambda each: (-list(DTYPE_BITS).index(each.dtype), each.name))
    with stage.new_file(_SINGLE).open("wb") as stream:
        write_header(stream, {each.name: (each.dtype, each.shape) for each in outgoing}, metadata)
        write_pieces(stream, outgoing, stage.progress)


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
