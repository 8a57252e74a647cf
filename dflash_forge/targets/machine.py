"""This machine's devices: which were asked for, what is free on them, and what a run took."""

from __future__ import annotations

import re
import sys
import timeit
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_forge.core.findings import ForgeError
from dflash_forge.core.options import cannot_use
from dflash_forge.targets.gpus import Gpus

GIB = 1 << 30
CPU_SHARE = 0.8  # of the host's memory
CGROUP = Path("/sys/fs/cgroup")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class PlacementOptions:
    """`None` leaves the choice to the planner."""

    gpus: tuple[int, ...] | None = None
    device: str | None = None  # "cpu", "cuda" or "mps"
    dtype: str | None = None
    max_memory: int | None = None  # bytes of weights per device; the rest is offloaded

    @classmethod
    def parse(
        cls,
        *,
        gpus: int | str | Sequence[int] | None = None,
        device: torch.device | int | str | None = None,
        dtype: torch.dtype | str | None = None,
        max_memory: str | None = None,
    ) -> PlacementOptions:
        """From the options as typed, or as torch takes them. GPUs that do not exist are refused."""
        device = f"cuda:{device}" if isinstance(device, int) else device
        device = None if device is None else str(device).strip().lower()
        dtype = None if dtype is None else str(dtype).removeprefix("torch.")
        if device and device.startswith("cuda:") and gpus is None:
            device, gpus = "cuda", device.removeprefix("cuda:")
        if device not in (None, "cpu", "cuda", "mps"):
            raise cannot_use(f"--device {device}", "Use cpu, cuda, cuda:N or mps.")
        if gpus is not None and device not in (None, "cuda"):
            raise cannot_use(f"--gpus together with --device {device}", "Give one of them.")
        if dtype is not None and dtype not in DTYPES:
            raise cannot_use(f"--dtype {dtype}", f"Use one of {', '.join(DTYPES)}.")
        indices = None if gpus is None else parse_gpus([gpus] if isinstance(gpus, int) else gpus)
        size = None if max_memory is None else _parse_size(str(max_memory))
        if indices or device == "cuda":
            _check_present(indices or (0,), torch.cuda.device_count())
        return cls(indices, device, dtype, size)


def parse_gpus(gpus: str | Sequence[int]) -> tuple[int, ...]:
    words = gpus.replace(",", " ").split() if isinstance(gpus, str) else list(map(str, gpus))
    if not words or not all(re.fullmatch("[0-9]{1,4}", word) for word in words):
        raise cannot_use(f"--gpus {gpus!r}", "Give GPU numbers, such as --gpus 0,1.")
    return tuple(sorted(set(map(int, words))))


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*([KMGT])(i?)B?\s*", text, re.IGNORECASE)
    if not match or not float(match[1]):
        raise cannot_use(f"--max-memory {text!r}", "Give a size with its unit, such as 20GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2].upper()))


def _check_present(gpus: Sequence[int], count: int) -> None:
    if missing := [index for index in gpus if index >= count]:
        build = "" if torch.backends.cuda.is_built() else " (this torch was built without CUDA)"
        choice = f"Choose from 0 to {count - 1}, as CUDA_VISIBLE_DEVICES numbers them, or use"
        check = "Install a CUDA build" if build else "Check the driver and CUDA_VISIBLE_DEVICES"
        raise ForgeError(
            "gpu-not-found",
            f"There is no GPU {', '.join(map(str, missing))}: torch sees {count or 'none'}{build}.",
            f"{choice if count else f'{check}, or use'} --device cpu.",
        )


@dataclass(frozen=True)
class Machine:
    """In bytes. The host's figures are cut down to a container's limit."""

    gpus: Gpus
    cpu_free: int
    cpu_total: int
    mps_free: int = 0

    @classmethod
    def here(cls) -> Machine:
        free, total = _host_memory()
        mps = torch.mps.recommended_max_memory() if torch.backends.mps.is_available() else 0
        return cls(Gpus(lambda: int(_host_memory()[0] * CPU_SHARE)), free, total, min(mps, free))


def _host_memory() -> tuple[int, int]:
    """What is available, which includes the page cache, and all of it."""
    host = psutil.virtual_memory()
    free, total = host.available, host.total
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            limit = int((CGROUP / file).read_text())
            free = min(free, max(limit - psutil.Process().memory_info().rss, 0))
            total = min(total, limit)
    return free, total


@cache
def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, from products that grow until one can be timed."""
    for width in (1024, 2048, 4096, 8192):
        rows = torch.ones(512, width, device=device, dtype=dtype)
        weight = torch.ones(width, width, device=device, dtype=dtype)
        product = timeit.Timer(lambda a=rows, b=weight: (a @ b.T)[0, 0].item())  # type: ignore[misc]
        # The first chooses a kernel, and on a busy host any may wait for a core.
        if (seconds := min(product.repeat(3, number=1))) > 0.01:
            break
    return 2 * len(rows) * weight.numel() / seconds


@contextmanager
def out_of_memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as cause:
        # Only CUDA's allocator has an exception type of its own.
        said = re.search("(?i)out of memory|can(no|')t allocate memory|_ALLOC_FAILED", str(cause))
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
