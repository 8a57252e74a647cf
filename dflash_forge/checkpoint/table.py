"""A checkpoint as its headers describe it: names, types, shapes and where the bytes lie."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from dflash_forge.findings import Finding

MASK_FILE = "mask_embedding.pt"  # beside the weights; it replaces the mask token's row


@dataclass(frozen=True)
class Tensor:
    stored_name: str
    dtype: str  # safetensors spelling: BF16, F32, F8_E4M3, ...
    shape: tuple[int, ...]  # as torch lists it: [out, in]
    file: Path | None  # None for a checkpoint read from the hub
    offset: int  # from the start of the file
    nbytes: int

    @property
    def elements(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    source: str  # as the user named it, for messages
    format: str  # "safetensors" or "gguf"
    tensors: dict[str, Tensor]  # by normalised name
    size: int  # bytes, over all shards
    metadata: dict[str, Any] = field(default_factory=dict)
    files: tuple[Path, ...] = ()  # weight files, symlinks unresolved; empty for a hub id
    index: Path | None = None  # the shard index, if there is one
    findings: tuple[Finding, ...] = ()  # about where it was read from

    @property
    def folder(self) -> Path | None:
        """Where a config.json for these weights belongs."""
        return self.files[0].parent if self.files else None
