"""A safetensors checkpoint's tensors, gathered into the weights that they encode."""

from __future__ import annotations

from collections.abc import Iterable

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats.bitsandbytes import take_bitsandbytes
from dflash_forge.targets.formats.gptq import take_gptq
from dflash_forge.targets.formats.numbers import Plain
from dflash_forge.targets.formats.scaled import take_scaled
from dflash_forge.targets.formats.weight import Weight
from dflash_forge.targets.quantization import Quantization


def gather_weights(tensors: Iterable[Stored], quantization: Quantization) -> dict[str, Weight]:
    """Read from the tensors, not from the config's lists of modules, whose names may be stale."""
    stored = {tensor.stored_name: tensor for tensor in tensors}
    weights: dict[str, Weight] = {}
    for name in list(stored):
        for take in (take_gptq, take_bitsandbytes, take_scaled):
            if name in stored and (found := take(name, stored, quantization)):
                weights[found[0]] = found[1]
    return {name: Plain(tensor) for name, tensor in stored.items()} | weights
