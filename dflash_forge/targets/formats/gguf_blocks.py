"""ggml's block types."""

from __future__ import annotations

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers.integrations.gguf import dequant

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats.numbers import Plain, unpack
from dflash_forge.targets.formats.weight import LayoutError, Reader, Weight
from dflash_forge.targets.tensors import FLOATS

# The gguf package lacks these. A block is a float16 scale, then 16 bytes of codes of this width.
_LOW_BITS = {"Q1_0": 1, "Q2_0": 2}


class _Blocks(Weight):
    """transformers decodes the common types on any device; the gguf package the rest, on a CPU."""

    quantized = True

    def __init__(self, stored: Stored) -> None:
        self.stored, self.parts, self.shape = stored, (stored,), stored.shape

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        octets = reader.rows(self.stored, rows)
        if bits := _LOW_BITS.get(self.stored.dtype):
            values = _low_bits(octets.view(-1, 18), bits)
        elif (kind := gguf.GGMLQuantizationType[self.stored.dtype]) in dequant.GGML_BLOCK:
            values = dequant.dequantize(octets.flatten(), int(kind))
        else:
            values = torch.from_numpy(gguf.dequantize(octets.cpu().numpy(), kind))
        return values.to(reader.device).view(len(rows), *self.shape[1:])


def _low_bits(blocks: Tensor, bits: int) -> Tensor:
    codes, scales = unpack(blocks[:, 2:], bits).float(), blocks[:, :2].view(torch.float16)
    return ((2 * codes if bits == 1 else codes) - 1) * scales


def gguf_numbers(stored: Stored) -> Weight:
    if stored.dtype in (*FLOATS, "F8_E4M3"):
        return Plain(stored)
    if stored.dtype not in _LOW_BITS:
        kind = gguf.GGMLQuantizationType[stored.dtype]
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            cause = f"the gguf package cannot decode {stored.stored_name}, of type {stored.dtype}"
            raise LayoutError(cause) from None
    return _Blocks(stored)
