"""What can be had from a target's files without loading it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dflash_forge.checkpoint.download import local_copy
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.core import hub
from dflash_forge.core.progress import Progress, silent
from dflash_forge.targets.device_map import Footprint, footprint
from dflash_forge.targets.devices import Machine, Placement, Request
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.formats.weight import Reader
from dflash_forge.targets.gguf_files import cached_parts, is_gguf, part_names
from dflash_forge.targets.placement import Sizes, plan
from dflash_forge.targets.stored import StoredTarget, at_hand, open_stored
from dflash_forge.targets.target_tokenizer import load_tokenizer
from dflash_forge.targets.target_weights import TargetWeights
from dflash_forge.targets.tensors import FLOATS, read_elements

_FINGERPRINT_TENSORS, _FINGERPRINT_VALUES = 2048, 256


@dataclass(frozen=True)
class TargetFiles:
    stored: StoredTarget

    @classmethod
    def fetch(cls, facts: TargetFacts, progress: Progress = silent) -> TargetFiles:
        """Downloads what the hub cache lacks, once its headers show that it will run."""
        names = [facts.name, *([facts.adapter.base] if facts.adapter else [])]
        if any(isinstance(at_hand(name), hub.Repo) for name in names):
            planned_weights(facts)
        return cls(open_stored(facts, partial(_downloaded, progress=progress)))

    @property
    def facts(self) -> TargetFacts:
        return self.stored.facts

    @property
    def checkpoint(self) -> Checkpoint:
        return self.stored.checkpoint

    @property
    def folder(self) -> Path:
        """Where the weights lie; for an adapter, its base's."""
        return (self.checkpoint.index or self.checkpoint.files[0]).parent

    @cached_property
    def weights(self) -> TargetWeights:
        return TargetWeights(self.stored)

    def tokenizer(self) -> Any:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.stored)

    @cached_property
    def fingerprint(self) -> str:
        """Samples of the weights: fine-tunes differ, while re-sharded or widened copies agree."""
        digest = hashlib.sha256()
        for checkpoint in filter(None, (self.checkpoint, self.stored.adapter)):
            # Other formats keep their scales as floats; a GGUF file keeps them inside its blocks.
            every, tensors = checkpoint.format == "gguf", checkpoint.tensors
            names = sorted(name for name in tensors if every or tensors[name].dtype in FLOATS)
            for name in names[:: 1 + len(names) // _FINGERPRINT_TENSORS]:
                digest.update(_sample(tensors[name]))
        return digest.hexdigest()

    def vocabulary(self) -> tuple[Tensor, Tensor]:
        """The embedding and the output head, decoded. One tensor twice if they are tied."""
        weights, reader = self.weights, Reader("cpu")
        tables = {
            name: weights.by_name[name].read_or_map(reader, weights.stored_dtype)
            for name in {weights.embedding, weights.head}
        }
        return tables[weights.embedding], tables[weights.head]


def planned_weights(facts: TargetFacts) -> TargetWeights:
    """From headers alone. It refuses what cannot be run, and its values may not be at hand."""
    return TargetWeights(open_stored(facts))


def _downloaded(name: str, progress: Progress) -> Path:
    place = hub.locate(name)
    if isinstance(place, hub.Repo) and is_gguf(place):
        return cached_parts(place) or local_copy(name, progress, only=part_names(place.path))
    return local_copy(name, progress)


def _sample(stored: Stored) -> bytes:
    if stored.dtype not in FLOATS:
        middle = Reader("cpu").in_place(stored).flatten()[stored.nbytes // 2 :]
        return middle[:_FINGERPRINT_VALUES].numpy().tobytes()
    count = min(_FINGERPRINT_VALUES, stored.elements)
    return read_elements(stored, (stored.elements - count) // 2, count).float().numpy().tobytes()


def place(
    request: Request, facts: TargetFacts, drafters: Sequence[Checkpoint], *, target: bool = True
) -> Placement:
    """Plan from headers, before any download. `target=False` plans for the drafters alone."""
    weights = planned_weights(facts)

    @cache
    def sized(dtype: torch.dtype, packed: bool) -> Footprint:
        whole = footprint(weights.sized_model(dtype, packed=packed), dtype.itemsize)
        return whole if target else Footprint(whole.head)

    elements = sum(tensor.elements for each in drafters for tensor in each.tensors.values())
    sizes = Sizes(sized, elements, weights.stored_dtype, weights.quantized)
    return plan(request, sizes, Machine.here())
