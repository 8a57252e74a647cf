"""Where the target and the drafter go, decided from sizes before anything is loaded."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import torch

from dflash_forge.findings import Finding, ForgeError, info, warning

GIB = 1 << 30
WORKING_BYTES = 2 * GIB  # per GPU: caches, logits, and layers that do not pack evenly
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
        indices = None if gpus is None else _parse_gpus(gpus)
        size = None if max_memory is None else _parse_size(max_memory)
        if indices or device == "cuda":
            _check_present(indices or (0,), torch.cuda.device_count())
        return cls(indices, device, dtype, size)


@dataclass(frozen=True)
class Sizes:
    target: int  # elements
    drafter: int  # elements, with the embedding and head if it needs its own copies
    stored_dtype: torch.dtype = torch.bfloat16
    packed_bytes: int = 0  # the target's quantized weights, which keep their size

    def target_bytes(self, dtype: torch.dtype) -> int:
        return self.target * dtype.itemsize + self.packed_bytes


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
    budgets: dict[int | str, int]  # accelerate's max_memory for the target
    offloads: bool = False
    spare: int = WORKING_BYTES  # bytes left for batches
    findings: tuple[Finding, ...] = ()
    planned: dict[str, int] = field(default_factory=dict)  # the most bytes, by device
    packed: bool = False  # quantized weights keep their size, and are decoded at each use

    @property
    def drafter_dtype(self) -> torch.dtype:
        return drafter_dtype(self.dtype)

    @property
    def gpus(self) -> tuple[int, ...]:
        return tuple(name for name in self.budgets if isinstance(name, int))

    @property
    def description(self) -> str:
        return ", ".join(f"cuda:{index}" for index in self.gpus) or self.home.type


def drafter_dtype(target: torch.dtype) -> torch.dtype:
    """Drafters are trained in bfloat16, and DFlash 2's activations overflow float16."""
    return torch.bfloat16 if target == torch.float16 else target


def plan(request: Request, sizes: Sizes, machine: Machine) -> Placement:
    if request.gpus or request.device == "cuda" or (request.device is None and machine.gpu_count):
        return _plan_gpus(request, sizes, machine)
    if request.device == "mps" and not machine.mps_free:
        raise ForgeError("gpu-not-found", "torch finds no MPS device.", "Use --device cpu.")
    if request.device != "cpu" and machine.mps_free:
        return _plan_one("mps", machine.mps_free, request, sizes)
    return _plan_one("cpu", machine.cpu_free, request, sizes)


def _plan_one(device: str, free: int, request: Request, sizes: Sizes) -> Placement:
    def room(dtype: torch.dtype) -> int:
        left = int(free * CPU_SHARE) - sizes.drafter * dtype.itemsize
        return min(left, request.max_memory or left)

    # Most CPUs are faster in float32, and it leaves no doubt about ties.
    fits = device == "cpu" and sizes.target_bytes(torch.float32) <= room(torch.float32)
    dtype = DTYPES.get(request.dtype or "", torch.float32 if fits else sizes.stored_dtype)
    if room(dtype) <= 0:
        raise ForgeError(
            "out-of-memory",
            f"The drafter needs {_gib(sizes.drafter * dtype.itemsize)}, and {_gib(free)} is free.",
            "Free some memory, or use a larger machine.",
        )
    excess = sizes.target_bytes(dtype) - room(dtype)
    findings = (_offloading(excess, "disk"),) if excess > 0 else ()
    spare = min(WORKING_BYTES, int(free * (1 - CPU_SHARE)))
    return Placement(
        torch.device(device), dtype, {device: room(dtype)}, excess > 0, spare, findings
    )


def _plan_gpus(request: Request, sizes: Sizes, machine: Machine) -> Placement:
    dtype = DTYPES.get(request.dtype or "", sizes.stored_dtype)
    target, drafter = sizes.target_bytes(dtype), sizes.drafter * dtype.itemsize
    free = {index: machine.gpu_free(index) for index in request.gpus or range(machine.gpu_count)}
    if request.gpus is None:
        free = _fewest(free, target, drafter) or {
            index: size for index, size in free.items() if size > WORKING_BYTES + drafter
        }
        if not free and request.device is None:
            return _cpu_instead(request, sizes, machine)
    rooms = _rooms(free, drafter)
    if not rooms or (sum(rooms.values()) < target and request.gpus and not request.max_memory):
        raise _does_not_fit(free, target, drafter, machine)
    budgets: dict[int | str, int] = {
        index: min(room, request.max_memory or room) for index, room in rooms.items()
    }
    excess = target - sum(budgets.values())
    if excess > 0:
        budgets["cpu"] = int(machine.cpu_free * CPU_SHARE)
    where = "the CPU" if excess <= budgets.get("cpu", 0) else "the CPU and disk"
    return Placement(
        torch.device("cuda", _home(free)),
        dtype,
        budgets,
        excess > 0,
        WORKING_BYTES + max(-excess, 0) // 2,
        (_offloading(excess, where),) if excess > 0 else (),
    )


def _home(free: dict[int, int]) -> int:
    return max(free, key=lambda index: (free[index], index))


def _rooms(free: dict[int, int], drafter: int) -> dict[int, int]:
    """What each GPU can hold of the target. Empty if not even the drafter fits."""
    if not free or free[_home(free)] < WORKING_BYTES + drafter:
        return {}
    return {
        index: max(size - WORKING_BYTES - (drafter if index == _home(free) else 0), 0)
        for index, size in sorted(free.items())
    }


def _fewest(free: dict[int, int], target: int, drafter: int) -> dict[int, int]:
    """The fewest GPUs that hold everything, emptiest first. Empty if all of them do not."""
    chosen: dict[int, int] = {}
    for index in sorted(free, key=lambda index: -free[index]):
        chosen[index] = free[index]
        rooms = _rooms(chosen, drafter)
        if rooms and sum(rooms.values()) >= target:
            return chosen
    return {}


def _cpu_instead(request: Request, sizes: Sizes, machine: Machine) -> Placement:
    placement = _plan_one("cpu", machine.cpu_free, request, sizes)
    note = info("gpus-full", "No GPU has room even for the drafter, so this runs on the CPU.")
    return replace(placement, findings=(note, *placement.findings))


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


def _does_not_fit(free: dict[int, int], target: int, drafter: int, machine: Machine) -> ForgeError:
    every = {index: machine.gpu_free(index) for index in range(machine.gpu_count)}
    asked = free or every
    options = []
    if enough := _fewest(every, target, drafter):
        options.append(f"--gpus {','.join(map(str, sorted(enough)))}, which fits")
    if room := max(_rooms(free, drafter).values(), default=0) // GIB:
        options.append(f"--max-memory {room}GiB to offload the rest to the CPU (slow)")
    listing = ", ".join(f"GPU {index} has {_gib(size)} free" for index, size in asked.items())
    return ForgeError(
        "gpu-memory-short",
        f"The target needs {_gib(target)}, the drafter {_gib(drafter)}, and each GPU "
        f"{_gib(WORKING_BYTES)} to work in; {listing}.",
        f"Stop what is running there, or use {', or '.join([*options, '--device cpu'])}.",
    )


def _offloading(excess: int, where: str) -> Finding:
    return warning(
        "target-offloaded",
        f"At least {_gib(excess)} of the target is offloaded to {where}. "
        "Acceptance is unaffected, but the run is slow and its speeds mean nothing.",
        "Save a trace with --save-trace, so that later runs need not load the target.",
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


def _parse_gpus(gpus: str | Sequence[int]) -> tuple[int, ...]:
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


def _gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / (1 << 20):.0f} MiB"
