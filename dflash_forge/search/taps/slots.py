"""A drafter's `fc` as one matrix for each tap, whatever its variant and however it is stored."""

from __future__ import annotations

import torch
from torch import Tensor

from dflash_forge.checkpoint.linears import Linear, find_linear
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.registry import dissect, variant_named
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.formats.gguf_blocks import gguf_numbers
from dflash_forge.targets.formats.numbers import unpack
from dflash_forge.targets.formats.safetensors import gather_weights
from dflash_forge.targets.formats.weight import LayoutError, Reader
from dflash_forge.targets.quantization import IntegerGroup, Quantization

_MODULES = ("fc", "encoder.fc")


def read_slots(checkpoint: Checkpoint, target: TargetFacts) -> tuple[Tensor, ...]:
    """Each is [the drafter's hidden size, the target's]."""
    module, linear = _find_fc(checkpoint)
    try:
        weight = _decoded(checkpoint, module, linear)
    except LayoutError as cause:
        raise ForgeError(
            "dtype-unsupported",
            f"fc in {checkpoint.source} cannot be decoded: {cause}.",
            "Use the unquantized weights; their taps hold for these too.",
        ) from None
    if not weight.numel() or weight.shape[1] % target.hidden_size:
        raise ForgeError(
            "target-mismatch",
            f"fc in {checkpoint.source} takes {weight.shape[1]} values, which is no whole number "
            f"of the {target.hidden_size} in a hidden state of {target.name}.",
            "Pass the model that this drafter was trained for as --target.",
        )
    if not all(map(torch.isfinite, weight.aminmax())):
        raise ForgeError(
            "drafter-not-finite",
            f"fc in {checkpoint.source} holds NaN or infinite values.",
            "Use a checkpoint from before the training diverged.",
        )
    return weight.chunk(weight.shape[1] // target.hidden_size, dim=1)


def _find_fc(checkpoint: Checkpoint) -> tuple[str, Linear]:
    for module in _MODULES:
        if linear := find_linear(checkpoint.tensors, module):
            return module, linear
    title = variant_named(dissect(checkpoint).variant).title
    raise ForgeError(
        "variant-unsupported",
        f"{checkpoint.source} is {title}, and has no fc from which taps could be read.",
        "Give a drafter's weights here, and the model that it serves as --target.",
    )


def _decoded(checkpoint: Checkpoint, module: str, linear: Linear) -> Tensor:
    reader = Reader("cpu")
    if checkpoint.format == "gguf":
        return gguf_numbers(linear.tensor).read(reader, torch.float32)
    parts = {
        name.removeprefix(f"{module}."): tensor
        for name, tensor in checkpoint.tensors.items()
        if name.startswith(f"{module}.")
    }
    integers = []
    if linear.scheme in ("packed-int", "mlx"):
        shape = parts.get("weight_shape")
        inputs = int(reader.whole(shape)[-1]) if shape else _inputs_by_shapes(checkpoint)
        if not (bits := linear.bits_for(inputs)):
            raise LayoutError("nothing shows how many bits its integers have")
        integers.append(IntegerGroup(bits, None, ()))
        if linear.scheme == "mlx" and "biases" in parts:
            codes = unpack(reader.whole(linear.tensor).view(torch.int32), bits)
            scales, biases = (reader.whole(parts[name]).float() for name in ("scales", "biases"))
            groups = codes.view(*scales.shape, -1)
            return (groups * scales[..., None] + biases[..., None]).flatten(1)
    quantization = Quantization(linear.scheme or "", "", integers=tuple(integers))
    owner = linear.tensor.stored_name.rpartition(".")[0]
    weight = gather_weights(parts.values(), quantization)[f"{owner}.weight"]
    return weight.read(reader, torch.float32)


def _inputs_by_shapes(checkpoint: Checkpoint) -> int:
    geometry = dissect(checkpoint).geometry
    return geometry.num_taps * geometry.hidden_size if geometry else 0
