"""bitsandbytes: NF4 and FP4 codebooks, and 8-bit rows. QLoRA adapters name such a base."""

from __future__ import annotations

import json
from copy import copy
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats.numbers import Plain, look_up, scalar
from dflash_forge.targets.formats.rearranged import Rearranged
from dflash_forge.targets.formats.scaled import Scaled
from dflash_forge.targets.formats.weight import LayoutError, Reader, Shape, Weight
from dflash_forge.targets.quantization import Quantization

_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


class _Codebook(Weight):
    """Stored flat, two codes to a byte, the first in the high half. Scales may be coded too."""

    quantized = True

    def __init__(self, codes: Stored, state: Stored, tables: dict[str, Stored]) -> None:
        self.codes, self.state, self.tables = codes, state, tables
        self.parts, self.shape = (codes, *tables.values()), (codes.nbytes * 2,)

    def fitted(self, shape: Shape) -> Weight:
        if len(shape) != 2 or prod(shape) != prod(self.shape) or shape[1] % 2:
            return self
        matrix = copy(self)
        matrix.shape = shape
        return matrix

    @cached_property
    def _settings(self) -> Any:
        return json.loads(Reader("cpu").whole(self.state).numpy().tobytes())

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        stored = reader.in_place(self.codes).flatten().view(torch.uint8).view(self.shape[0], -1)
        octets = stored[rows.to(stored.device)].to(reader.device)
        table = {name: reader.whole(part) for name, part in self.tables.items()}
        values = look_up(table["quant_map"], torch.stack([octets >> 4, octets & 15], dim=-1))
        pairs = torch.arange(0, self.shape[1], 2, device=reader.device)
        blocks = (rows[:, None] * self.shape[1] + pairs) // self._settings["blocksize"]
        scales = table["absmax"][blocks]
        if "nested_absmax" in table:
            outer = table["nested_absmax"][blocks // self._settings["nested_blocksize"]]
            scales = look_up(table["nested_quant_map"], scales) * outer
            scales += self._settings["nested_offset"]
        return (values * scales[..., None]).flatten(1)


def take_bitsandbytes(
    name: str, stored: dict[str, Stored], quantization: Quantization
) -> tuple[str, Weight] | None:
    module, _, leaf = name.rpartition(".")
    if leaf == "weight" and f"{module}.SCB" in stored:
        stored.pop(f"{module}.weight_format", None)
        largest = Rearranged(scalar(stored.pop(f"{module}.SCB"), 2), change=lambda x: x / 127)
        return name, Scaled(Plain(stored.pop(name)), largest)
    for kind in ("nf4", "fp4"):
        if state := stored.pop(f"{name}.quant_state.bitsandbytes__{kind}", None):
            present = [part for part in _PARTS if f"{name}.{part}" in stored]
            tables = {part: stored.pop(f"{name}.{part}") for part in present}
            if present not in (list(_PARTS), list(_PARTS[:2])):
                raise LayoutError(f"{name} lacks its absmax or its quant_map")
            return name, _Codebook(stored.pop(name), state, tables)
    return None
