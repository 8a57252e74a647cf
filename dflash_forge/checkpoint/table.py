"""A checkpoint as its headers describe it: names, types, shapes and where the bytes lie."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dflash_forge.core import files, limits
from dflash_forge.core.findings import Finding, ForgeError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MASK_FILE = "mask_embedding.pt"  # beside the weights; it replaces the mask token's row
MODELOPT_MODULE = "dflash_module."


@dataclass(frozen=True)
class Tensor:
    stored_name: str
    dtype: str  # safetensors spelling: BF16, F32, F8_E4M3, ...
    shape: tuple[int, ...]  # as torch lists it: [out, in]
    file: Path | None  # None for a checkpoint that is on the hub, or only in memory
    offset: int  # from the start of the file, or of what `gather` gives
    nbytes: int
    # Gives the bytes of a pickled or sliced tensor, which need not be one span of `file`.
    gather: Callable[[], NDArray[np.uint8]] | None = field(default=None, compare=False, repr=False)

    @property
    def elements(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    source: str  # as the user named it, for messages
    format: str  # "safetensors", "gguf" or "pytorch"; with "-distributed" if ranks saved slices
    tensors: dict[str, Tensor]  # by normalised name; by stored name, from the reader of one file
    size: int  # bytes, over all shards
    metadata: dict[str, Any] = field(default_factory=dict)
    files: tuple[Path, ...] = ()  # weight files, symlinks unresolved; empty for a hub id
    index: Path | None = None  # the shard index, if there is one
    findings: tuple[Finding, ...] = ()  # about where it was read from
    settings: dict[str, Any] = field(default_factory=dict)  # that a trainer saved, by file name
    # By table, where it was compared: whether it equals the target's. A copy may be left out.
    is_copy: dict[str, bool] = field(default_factory=dict)
    is_state_dict: bool = False  # a pickle of the weights alone, with nothing around them

    @property
    def is_training_format(self) -> bool:
        """An export writes these anew."""
        return self.format not in ("safetensors", "gguf")

    @property
    def is_inside_target(self) -> bool:
        """ModelOpt saves the target, with the drafter as one of its modules."""
        return any(MODELOPT_MODULE in tensor.stored_name for tensor in self.tensors.values())

    @property
    def folder(self) -> Path | None:
        """Where a config.json for these weights belongs."""
        return self.files[0].parent if self.files else None


def check_tensor_count(count: int, origin: object) -> None:
    if count > limits.TENSORS:
        raise files.past_limit(f"{origin} lists more than {limits.TENSORS:,} tensors.")


def damaged(origin: object, cause: str) -> ForgeError:
    message = f"{origin} is damaged: {cause}."
    return ForgeError("checkpoint-malformed", message, "Download, copy or save it again.")


def truncated(origin: object, cause: str) -> ForgeError:
    fix = "If it is still being written, wait. Otherwise resume the download, or copy it again."
    return ForgeError("checkpoint-truncated", f"{origin} is truncated: {cause}.", fix)
