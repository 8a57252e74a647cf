"""This machine's devices: what is free on them, and what a run took."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_forge.core.findings import ForgeError

GIB = 1 << 30
CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Machine:
    """In bytes. The host's figures are cut down to a container's limit."""

    gpu_count: int
    gpu_free: Callable[[int], int]  # asked lazily: the question itself takes memory on that GPU
    cpu_free: int
    cpu_total: int
    mps_free: int = 0

    @classmethod
    def here(cls) -> Machine:
        host = psutil.virtual_memory()
        free, total = host.available, host.total
        for file in ("memory.max", "memory/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit = int((CGROUP / file).read_text())
                free = min(free, max(limit - psutil.Process().memory_info().rss, 0))
                total = min(total, limit)
        mps = torch.mps.recommended_max_memory() if torch.backends.mps.is_available() else 0
        return cls(torch.cuda.device_count(), _gpu_free, free, total, min(mps, free))


def _gpu_free(index: int) -> int:
    try:
        return torch.cuda.mem_get_info(index)[0]
    except RuntimeError:  # a full GPU has no room for the context that the question needs
        return 0


@contextmanager
def out_of_memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as cause:
        # Only CUDA's allocator has an exception type of its own.
        said = re.search("out of memory|can(no|')t allocate memory", str(cause), re.IGNORECASE)
        if not (said or isinstance(cause, MemoryError | torch.OutOfMemoryError)):
            raise
        raise ForgeError(
            "out-of-memory",
            f"Ran out of memory: {str(cause).partition('. ')[0] or 'an allocation failed'}.",
            "Name more GPUs with --gpus, leave more room with a lower --max-memory, "
            "or use shorter prompts.",
        ) from cause


def peak_memory(gpus: Iterable[int]) -> dict[str, int]:
    """Bytes by device: this process's resident peak, and torch's on each GPU."""
    if sys.platform == "win32":
        resident = psutil.Process().memory_info().peak_wset
    else:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    on_gpus = {f"cuda:{index}": torch.cuda.max_memory_allocated(index) for index in gpus}
    return {"cpu": resident, **on_gpus}


def without_cudnn_attention() -> AbstractContextManager[None]:
    """torch prefers cuDNN on H100 and later, where it builds a new plan for every new length."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(kernels)


def gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / (1 << 20):.0f} MiB"
