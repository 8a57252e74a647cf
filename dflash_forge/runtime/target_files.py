"""What can be had from a target's files without loading it."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from dflash_forge.checkpoint.download import cached_folder, local_copy
from dflash_forge.checkpoint.open import STANDARD_NAMES, open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.findings import ForgeError
from dflash_forge.io import hub
from dflash_forge.progress import Progress, silent
from dflash_forge.runtime.devices import Machine, Placement, Request, Sizes, plan
from dflash_forge.runtime.tensors import FLOATS, read_elements, read_tensor
from dflash_forge.targets.facts import TargetFacts

_EMBEDDINGS = ("embed_tokens", "embeddings", "tok_embeddings", "word_embeddings", "embed_in", "wte")
_HEADS = ("lm_head", "embed_out", "output")
_FINGERPRINT_TENSORS, _FINGERPRINT_VALUES = 2048, 256


@dataclass(frozen=True)
class TargetFiles:
    facts: TargetFacts
    folder: Path
    checkpoint: Checkpoint

    @classmethod
    def fetch(cls, facts: TargetFacts, progress: Progress = silent) -> TargetFiles:
        """Downloads a hub target that the cache does not hold yet."""
        folder = _folder(local_copy(facts.name, progress))
        return cls(facts, folder, _open_weights(folder))

    @cached_property
    def fingerprint(self) -> str:
        """Samples of the weights: fine-tunes differ, while re-sharded or widened copies agree."""
        tensors = self.checkpoint.tensors
        names = sorted(name for name, stored in tensors.items() if stored.dtype in FLOATS)
        digest = hashlib.sha256()
        for name in names[:: 1 + len(names) // _FINGERPRINT_TENSORS]:
            count = min(_FINGERPRINT_VALUES, tensors[name].elements)
            values = read_elements(tensors[name], (tensors[name].elements - count) // 2, count)
            digest.update(values.float().numpy().tobytes())
        return digest.hexdigest()

    def vocabulary(self) -> tuple[Tensor, Tensor]:
        """The embedding and the output head, as stored. One tensor twice if they are tied."""
        embedding, head = self._find(_EMBEDDINGS), self._find(_HEADS)
        if embedding is None or any(x and x.dtype not in FLOATS for x in (embedding, head)):
            raise ForgeError(
                "target-unsupported",
                f"No unquantized embedding and output head were found in {self.facts.name}.",
                "Use the unquantized target.",
            )
        rows = read_tensor(embedding)
        return rows, read_tensor(head) if head else rows

    def _find(self, modules: Sequence[str]) -> Stored | None:
        found = [
            name
            for name, stored in self.checkpoint.tensors.items()
            if name.removesuffix(".weight").rpartition(".")[2] in modules
            and stored.shape[:1] == (self.facts.vocab_size,)
            and "mtp" not in name
        ]
        return self.checkpoint.tensors[min(found, key=len)] if found else None


def place(
    request: Request, facts: TargetFacts, drafters: Sequence[Checkpoint], *, target: bool = True
) -> Placement:
    """Plan from headers, before any download. `target=False` plans for the drafters alone."""
    stored = _headers(facts.name).tensors.values()
    floats: Counter[str] = Counter()
    for tensor in stored:
        floats[tensor.dtype] += tensor.elements if tensor.dtype in FLOATS else 0
    drafter = sum(tensor.elements for each in drafters for tensor in each.tensors.values())
    sizes = Sizes(
        target=floats.total() if target else 0,
        drafter=drafter + facts.vocab_size * facts.hidden_size,  # with a copy of the head
        stored_dtype=FLOATS.get(max(floats, key=floats.__getitem__, default=""), torch.bfloat16),
        packed_bytes=sum(each.nbytes for each in stored if target and each.dtype not in FLOATS),
    )
    return plan(request, sizes, Machine.here())


def _headers(name: str) -> Checkpoint:
    where = hub.locate(name)
    if isinstance(where, Path):
        return _open_weights(_folder(where))
    if cached := cached_folder(where):
        with suppress(ForgeError):  # a download that was cut short
            return _open_weights(cached)
    return open_checkpoint(name)


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _open_weights(folder: Path) -> Checkpoint:
    if not any((folder / name).exists() for name in STANDARD_NAMES):
        raise ForgeError(
            "target-weights-missing",
            f"{folder} has no {STANDARD_NAMES[0]} or shard index, and measuring runs the target.",
            "Pass its hub id or its full folder as --target; convert .bin weights to safetensors.",
        )
    return open_checkpoint(folder)
