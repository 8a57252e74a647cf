"""The llama.cpp half of `export`. It needs numpy and gguf, so it is imported late."""

from __future__ import annotations

from pathlib import Path

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core import hub
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress
from dflash_forge.core.run_extra import require_run_extra
from dflash_forge.engines.serving import Deployment
from dflash_forge.export.gguf_file import (
    borrowed_scale,
    gguf_metadata,
    gguf_tensors,
    write_gguf,
)
from dflash_forge.export.tensors import FLOAT_BYTES, Outgoing, with_row
from dflash_forge.export.vocabulary import tokenizer_metadata
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.names import hub_name

_EMBEDDING = "token_embd.weight"


def export_gguf(
    path: Path,
    checkpoint: Checkpoint,
    deployment: Deployment,
    target: TargetFacts,
    progress: Progress,
) -> list[Finding]:
    spec = deployment.spec
    outgoing = gguf_tensors(checkpoint, deployment.anatomy, spec)
    tokenizer, findings = tokenizer_metadata(target)
    if spec.origins["input_embedding_scale"] == "off" and (scale := borrowed_scale(target)):
        message = (
            f"The config gives no input_embedding_scale, so {scale:g} was written, "
            "as llama.cpp's converter does for a Gemma target."
        )
        findings.append(warning("config-fallback", message, "State it if training used another."))
    if mask_file := deployment.mask_embedding:
        outgoing = [each for each in outgoing if each.name != _EMBEDDING]
        outgoing.append(_embedding_with_mask(mask_file, checkpoint, spec, target))
        message = f"{mask_file.name} became the mask's row in a copy of the embedding table."
        findings.append(info("mask-embedding-baked", message))
    known = hub_name(target)
    name = {"general.name": f"DFlash drafter for {known}" if known else "DFlash drafter"}
    write_gguf(path, {**name, **gguf_metadata(spec, target), **tokenizer}, outgoing, progress)
    return findings


def _embedding_with_mask(
    mask_file: Path, checkpoint: Checkpoint, spec: ResolvedConfig, target: TargetFacts
) -> Outgoing:
    """llama.cpp has no separate mask vector, so the drafter gets a table of its own."""
    table = checkpoint.tensors.get("embed_tokens.weight") or _target_embedding(target)
    if table is None or table.dtype not in FLOAT_BYTES:
        raise ForgeError(
            "target-weights-missing",
            f"llama.cpp needs {mask_file.name} inside the target's embedding table, and no "
            f"unquantized table of {target.name} is on this machine.",
            "Pass the folder with the target's weights as --target.",
        )
    require_run_extra()  # the file is a pickle, and only torch reads one safely
    from dflash_forge.drafters.loader import read_mask_row

    row = read_mask_row(mask_file, spec).float().numpy()
    return with_row(_EMBEDDING, table, spec.mask_token_id, row)


def _target_embedding(target: TargetFacts) -> Tensor | None:
    from dflash_forge.checkpoint.download import cached_folder

    place = hub.locate(target.name)
    folder = cached_folder(place) if isinstance(place, hub.Repo) else place
    try:
        weights = open_checkpoint(folder if folder.is_dir() else folder.parent) if folder else None
    except ForgeError:
        return None
    tables = {
        name: tensor
        for name, tensor in (weights.tensors if weights else {}).items()
        if name.endswith("embed_tokens.weight")
        and tensor.shape == (target.vocab_size, target.hidden_size)
    }
    return tables[min(tables, key=len)] if tables else None
