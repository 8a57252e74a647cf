"""Whether a drafter's own embed_tokens and lm_head are copies of its target's."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from dflash_forge.checkpoint.anatomy import FLOAT_DTYPES, Anatomy
from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.progress import Progress, silent
from dflash_forge.targets.facts import TargetFacts

if TYPE_CHECKING:
    from dflash_forge.targets.stored import StoredTarget

# A table's name in a drafter, and a pattern for its name in a target.
_TABLES = {
    "embed_tokens": r"(embed_tokens|token_embd|embeddings|wte)\.weight$",
    "lm_head": r"(lm_head|^output)\.weight$",
}


class _CannotTellError(Exception):
    pass


def with_tables_compared(
    checkpoint: Checkpoint, anatomy: Anatomy, target: TargetFacts, progress: Progress = silent
) -> tuple[Anatomy, list[Finding]]:
    """Sets `is_copy` for each table that could be compared. Nothing is downloaded."""
    # A head with a map of its own is no stand-in for the target's, and engines always read it.
    held = anatomy.has_embedding, anatomy.has_lm_head and "d2t" not in checkpoint.tensors
    is_copy, findings = {}, []
    for name in (name for name, is_held in zip(_TABLES, held, strict=True) if is_held):
        try:
            own, theirs = _pair(name, checkpoint, target)
        except _CannotTellError as cause:
            message = f"Cannot tell whether the drafter's {name} is the target's: {cause}."
            fix = "To compare them, have both on this machine with their tables unquantized."
            findings.append(info("table-not-compared", message, fix))
            continue
        from dflash_forge.drafters.statistics import differing_rows  # it loads numpy

        rows = differing_rows(own, theirs, progress)
        is_copy[name] = not rows
        findings.append(_outcome(name, own, rows))
    return replace(anatomy, is_copy=is_copy), findings


def embedding_of(target: TargetFacts) -> Tensor | None:
    """Where it can be read without a download."""
    with suppress(_CannotTellError):
        table = _target_table("embed_tokens", _local_weights(target))
        return table if table and table.shape[1:] == (target.hidden_size,) else None
    return None


def _outcome(name: str, own: Tensor, rows: list[int]) -> Finding:
    if not rows:
        message = f"The drafter's {name} ({own.nbytes:,} bytes) is a copy of the target's."
        return info("table-copied", message, "`dflash-forge export` leaves it out.")
    which = f"row {rows[0]} alone" if len(rows) == 1 else f"{len(rows):,} of {own.shape[0]:,} rows"
    return info(
        "table-trained",
        f"The drafter's {name} differs from the target's in {which}: it was trained, or copied "
        "from another model.",
        "Keep it, and serve with an engine that reads it; `validate --engine` tells.",
    )


def _pair(name: str, checkpoint: Checkpoint, target: TargetFacts) -> tuple[Tensor, Tensor]:
    own = checkpoint.tensors.get(f"{name}.weight")
    if own is None or own.dtype not in FLOAT_DTYPES:
        raise _CannotTellError("it is quantized")
    if not (own.file or own.gather):
        raise _CannotTellError("the drafter's values are not on this machine")
    theirs = _target_table(name, _local_weights(target))
    if theirs is None or theirs.dtype not in FLOAT_DTYPES:
        raise _CannotTellError(f"no unquantized one was found in {target.name}")
    if own.shape != theirs.shape:
        raise _CannotTellError(f"its shape is {list(own.shape)}, the other {list(theirs.shape)}")
    return own, theirs


def _local_weights(target: TargetFacts) -> StoredTarget:
    from dflash_forge.targets.stored import is_here, open_stored

    if target.adapter:
        raise _CannotTellError("the target is an adapter, which may change it")
    if not is_here(target):
        raise _CannotTellError(f"the weights of {target.name} are not on this machine")
    try:
        return open_stored(target)
    except ForgeError:
        raise _CannotTellError(f"{target.name} has no weights that can be read") from None


def _target_table(name: str, stored: StoredTarget) -> Tensor | None:
    found = [
        tensor
        for tensor in stored.checkpoint.tensors.values()
        if tensor.shape[:1] == (stored.facts.vocab_size,)
        and re.search(_TABLES[name], tensor.stored_name)
    ]
    if found:  # a longer name is a second copy, such as an MTP head's
        return min(found, key=lambda tensor: len(tensor.stored_name))
    # A missing head alone does not show that it is tied: it may be packed, or go by another name.
    sections = (stored.config, stored.config.get("text_config") or {})
    has_head = any("lm_head." in key for key in stored.checkpoint.tensors)
    is_tied = not has_head and all(each.get("tie_word_embeddings", True) for each in sections)
    return _target_table("embed_tokens", stored) if name == "lm_head" and is_tied else None
