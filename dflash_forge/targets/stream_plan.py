"""Where a streamed pass runs and in what type, and how long work on a target will take."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from functools import cache

import psutil
import torch

from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.resumable import in_bytes
from dflash_forge.drafters.layers.widening import has_native_bfloat16
from dflash_forge.targets.devices import CPU_SHARE, DTYPES, Machine, Request
from dflash_forge.targets.model import Target
from dflash_forge.targets.streamed import BATCH_POSITIONS, LOGIT_VALUES
from dflash_forge.targets.target_weights import TargetWeights

ACTIVATIONS = 24  # float32 hidden states a position, at the peak of a linear-attention layer
READ_RATE = 2e9  # bytes a second, assumed: a fast disk, or a busy bus to a GPU


@dataclass(frozen=True)
class TargetSize:
    """In values."""

    dtype: torch.dtype  # as stored
    hidden: int
    whole: int
    layer: int  # the largest, without its experts, which are read one at a time
    per_token: int  # those of all layers that one token is multiplied by
    head: int

    @classmethod
    def of(cls, weights: TargetWeights) -> TargetSize:
        target = Target(weights.empty_model(weights.stored_dtype))
        picked = getattr(target.decoder.config, "num_experts_per_tok", None) or 1
        dense, experts = [0] * target.depth, 0
        for index, layer in enumerate(target.layers):
            for name, weight in layer.named_parameters():
                if weight.ndim == 3 and "experts" in name:
                    experts += weight[0].numel() * picked
                else:
                    dense[index] += weight.numel()
        head = target.model.get_output_embeddings().weight.numel()
        whole = sum(weight.numel() for weight in target.decoder.parameters()) + head
        per_token = sum(dense) + experts
        return cls(weights.stored_dtype, target.hidden_size, whole, max(dense), per_token, head)

    @property
    def is_small(self) -> bool:
        """Whether this machine could hold it in float32, as a live run on its CPU would."""
        return self.whole * 4 <= int(psutil.virtual_memory().total) * CPU_SHARE


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype  # of the computation
    kept_dtype: torch.dtype  # of the states in a trace
    spare: int  # bytes for caches
    findings: tuple[Finding, ...] = ()


def stream_setting(request: Request, size: TargetSize, longest: int, machine: Machine) -> Setting:
    """On the emptiest GPU if it has room for one layer and one batch, and else on the CPU."""
    dtype = DTYPES.get(request.dtype or "", size.dtype)
    if request.device in (None, "cuda") and machine.gpu_count:
        free = {gpu: machine.gpu_free(gpu) for gpu in request.gpus or range(machine.gpu_count)}
        emptiest = max(free, key=free.__getitem__)
        activations = max(longest, BATCH_POSITIONS) * size.hidden * ACTIVATIONS
        needed = size.layer * dtype.itemsize + 4 * max(activations, min(LOGIT_VALUES, size.head))
        if free[emptiest] >= needed:
            return Setting(torch.device("cuda", emptiest), dtype, dtype, free[emptiest] - needed)
        short = (
            f"One layer of the target and its work need {in_bytes(needed)}, "
            f"and the emptiest GPU has {in_bytes(free[emptiest])} free"
        )
        if request.gpus or request.device:
            fix = "Free some memory there, or use --device cpu."
            raise ForgeError("gpu-memory-short", f"{short}.", fix)
        note = info("gpus-full", f"{short}, so the target runs on the CPU.")
        return replace(cpu_setting(request, size, machine), findings=(note,))
    if request.device != "cpu" and machine.mps_free:
        return Setting(torch.device("mps"), dtype, dtype, machine.mps_free // 2)
    return cpu_setting(request, size, machine)


def cpu_setting(request: Request, size: TargetSize, machine: Machine) -> Setting:
    """Without instructions for the stored type, each matrix is widened as it is read."""
    if request.dtype:
        dtype = kept = DTYPES[request.dtype]
    elif size.is_small:
        dtype = kept = torch.float32
    else:
        is_native = size.dtype == torch.bfloat16 and has_native_bfloat16()
        dtype, kept = size.dtype if is_native else torch.float32, size.dtype
    return Setting(torch.device("cpu"), dtype, kept, machine.cpu_free // 2)


def seconds_for(size: TargetSize, setting: Setting, tokens: int, new: int, read: int) -> float:
    """To run `tokens` through the layers and `new` through the head, and to `read` bytes."""
    operations = 2 * (tokens * size.per_token + new * size.head)
    return operations / _product_rate(setting.device, setting.dtype) + read / READ_RATE


@cache
def _product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, from products that grow until one can be timed."""
    for width in (1024, 2048, 4096, 8192):
        rows = torch.ones(512, width, device=device, dtype=dtype)
        weight = torch.ones(width, width, device=device, dtype=dtype)
        # The first chooses a kernel, and on a busy host any may wait for a core.
        seconds = min(_product_seconds(rows, weight) for _ in range(3))
        if seconds > 0.01:
            break
    return 2 * len(rows) * weight.numel() / seconds


def _product_seconds(rows: torch.Tensor, weight: torch.Tensor) -> float:
    began = time.perf_counter()
    (rows @ weight.T)[0, 0].item()
    return time.perf_counter() - began
