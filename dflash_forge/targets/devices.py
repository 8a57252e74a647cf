"""The devices: which were asked for, what is free on them, and what is put where."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.targets.device_map import Where

GIB = 1 << 30
WORKING_BYTES = 2 * GIB  # per GPU: activations, logits, and the kernels' own memory
CPU_SHARE = 0.8  # of the available memory
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Request:
    """What the user asked for. `None` leaves the choice to `plan`."""

    gpus: tuple[int, ...] | None = None
    device: str | None = None  # "cpu", "cuda" or "mps"
    dtype: str | None = None
    max_memory: int | None = None  # bytes of weights per device; the rest is offloaded

    @classmethod
    def parse(
        cls,
        *,
        gpus: str | Sequence[int] | None = None,
        device: str | None = None,
        dtype: str | None = None,
        max_memory: str | None = None,
    ) -> Request:
        """From the options as typed. GPUs that do not exist are refused at once."""
        device = device and device.strip().lower()
        if device and device.startswith("cuda:") and gpus is None:
            device, gpus = "cuda", device.removeprefix("cuda:")
        if device not in (None, "cpu", "cuda", "mps"):
            raise _invalid(f"--device {device}", "Use cpu, cuda, cuda:N or mps.")
        if gpus is not None and device not in (None, "cuda"):
            raise _invalid(f"--gpus together with --device {device}", "Give one of them.")
        if dtype is not None and dtype not in DTYPES:
            raise _invalid(f"--dtype {dtype}", f"Use one of {', '.join(DTYPES)}.")
        indices = None if gpus is None else parse_gpus(gpus)
        size = None if max_memory is None else _parse_size(max_memory)
        if indices or device == "cuda":
            _check_present(indices or (0,), torch.cuda.device_count())
        return cls(indices, device, dtype, size)


@dataclass(frozen=True)
class Machine:
    gpu_count: int
    gpu_free: Callable[[int], int]  # asked lazily: the question itself takes memory on that GPU
    cpu_free: int
    mps_free: int = 0

    @classmethod
    def here(cls) -> Machine:
        mps = torch.mps.recommended_max_memory() if torch.backends.mps.is_available() else 0
        return cls(torch.cuda.device_count(), _gpu_free, _cpu_free(), min(mps, _cpu_free()))


@dataclass(frozen=True)
class Placement:
    home: torch.device  # of the drafter, the taps and the tokens
    dtype: torch.dtype
    device_map: dict[str, Where]  # the target's modules; "" is all of them
    packed: bool = False  # quantized weights keep their size, and are decoded at each use
    offloads: bool = False  # some are on "disk", or on "cpu" while they compute on a GPU
    planned: dict[str, int] = field(default_factory=dict)  # the most bytes, by device
    spare: int = WORKING_BYTES  # for the caches of a batch, over all layers
    findings: tuple[Finding, ...] = ()

    @property
    def drafter_dtype(self) -> torch.dtype:
        return drafter_dtype(self.dtype)

    @property
    def gpus(self) -> tuple[int, ...]:
        return tuple(sorted({at for at in self.device_map.values() if isinstance(at, int)}))

    @property
    def description(self) -> str:
        return ", ".join(f"cuda:{index}" for index in self.gpus) or self.home.type


def drafter_dtype(target: torch.dtype) -> torch.dtype:
    """Drafters are trained in bfloat16, and DFlash 2's activations overflow float16."""
    return torch.bfloat16 if target == torch.float16 else target


def _check_present(gpus: Sequence[int], count: int) -> None:
    if missing := [index for index in gpus if index >= count]:
        build = "" if torch.backends.cuda.is_built() else " (this torch was built without CUDA)"
        choice = f"Choose from 0 to {count - 1}, as CUDA_VISIBLE_DEVICES numbers them, or use"
        raise ForgeError(
            "gpu-not-found",
            f"There is no GPU {', '.join(map(str, missing))}: torch sees {count or 'none'}{build}.",
            f"{choice if count else 'Check the driver and CUDA_VISIBLE_DEVICES, or use'} "
            "--device cpu.",
        )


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


def peak_memory(placement: Placement) -> dict[str, int]:
    """Bytes by device: this process's resident peak, and torch's on each GPU."""
    if sys.platform == "win32":
        resident = psutil.Process().memory_info().peak_wset
    else:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    gpus = {f"cuda:{index}": torch.cuda.max_memory_allocated(index) for index in placement.gpus}
    return {"cpu": resident, **gpus}


def _gpu_free(index: int) -> int:
    try:
        return torch.cuda.mem_get_info(index)[0]
    except RuntimeError:  # a full GPU has no room for the context that the question needs
        return 0


def _cpu_free() -> int:
    """psutil sees the host's memory, so a container's limit is read as well."""
    free = int(psutil.virtual_memory().available)
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            allowed = int(Path("/sys/fs/cgroup", limit).read_text())
            free = min(free, allowed - psutil.Process().memory_info().rss)
    return free


def parse_gpus(gpus: str | Sequence[int]) -> tuple[int, ...]:
    words = gpus.replace(",", " ").split() if isinstance(gpus, str) else list(map(str, gpus))
    if not words or not all(re.fullmatch("[0-9]{1,4}", word) for word in words):
        raise _invalid(f"--gpus {gpus!r}", "Give GPU numbers, such as --gpus 0,1.")
    return tuple(sorted(set(map(int, words))))


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*([KMGT])(i?)B?\s*", text, re.IGNORECASE)
    if not match or not float(match[1]):
        raise _invalid(f"--max-memory {text!r}", "Give a size with its unit, such as 20GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2].upper()))


def _invalid(what: str, fix: str) -> ForgeError:
    return ForgeError("option-invalid", f"Cannot use {what}.", fix)


def gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / (1 << 20):.0f} MiB"
