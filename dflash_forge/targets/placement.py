"""Where the target and the drafter go, decided from headers before anything is loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import inf

import torch

from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.targets.device_map import Footprint, Where, evened, pack
from dflash_forge.targets.devices import (
    CPU_SHARE,
    DTYPES,
    WORKING_BYTES,
    Machine,
    Placement,
    Request,
    drafter_dtype,
    gib,
)


@dataclass(frozen=True)
class Sizes:
    target: Callable[[torch.dtype, bool], Footprint]  # in a dtype, with quantized weights packed
    drafter: int  # elements
    stored_dtype: torch.dtype = torch.bfloat16
    quantized: bool = False

    def beside_target(self, dtype: torch.dtype) -> int:
        """The drafter, and the head that it needs on its device wherever the target is."""
        head = self.target(dtype, False).head.weights
        return self.drafter * drafter_dtype(dtype).itemsize + head


def plan(request: Request, sizes: Sizes, machine: Machine) -> Placement:
    if request.gpus or request.device == "cuda" or (request.device is None and machine.gpu_count):
        return _plan_gpus(request, sizes, machine)
    if request.device == "mps" and not machine.mps_free:
        raise ForgeError("gpu-not-found", "torch finds no MPS device.", "Use --device cpu.")
    if request.device != "cpu" and machine.mps_free:
        return _plan_one("mps", machine.mps_free, request, sizes)
    return _plan_one("cpu", machine.cpu_free, request, sizes)


def _plan_one(device: str, free: int, request: Request, sizes: Sizes) -> Placement:
    working = int(free * (1 - CPU_SHARE))

    def layout(dtype: torch.dtype) -> _Layout:
        return _Layout(sizes, dtype, False, {device: free}, working, request.max_memory)

    # Most CPUs are faster in float32, and it leaves no doubt about ties.
    widens = device == "cpu" and not request.dtype and layout(torch.float32).fits
    chosen = layout(
        DTYPES.get(request.dtype or "", torch.float32 if widens else sizes.stored_dtype)
    )
    if not chosen.holds_drafter:
        raise ForgeError(
            "out-of-memory",
            f"The drafter and the target's head need {gib(sizes.beside_target(chosen.dtype))}, "
            f"and {gib(free)} is free.",
            "Free some memory, or use a larger machine.",
        )
    return chosen.placement()


def _plan_gpus(request: Request, sizes: Sizes, machine: Machine) -> Placement:
    dtype = DTYPES.get(request.dtype or "", sizes.stored_dtype)
    free = cache(machine.gpu_free)

    def layout(gpus: Sequence[int], packed: bool, host: int = 0) -> _Layout:
        memory: dict[Where, int] = {index: free(index) for index in sorted(gpus)}
        return _Layout(sizes, dtype, packed, memory, WORKING_BYTES, request.max_memory, host)

    def first_that_fits(choices: Sequence[Sequence[int]]) -> _Layout | None:
        packings = (False, True) if sizes.quantized else (False,)
        layouts = (layout(gpus, packed) for packed in packings for gpus in choices)
        return next((each for each in layouts if each.fits), None)

    def fewest() -> _Layout | None:
        emptiest = sorted(range(machine.gpu_count), key=lambda index: -free(index))
        return first_that_fits([emptiest[: count + 1] for count in range(len(emptiest))])

    if found := first_that_fits([request.gpus]) if request.gpus else fewest():
        return found.placement()
    gpus = request.gpus or range(machine.gpu_count)
    partly = layout(gpus, sizes.quantized, host=int(machine.cpu_free * CPU_SHARE))
    others = fewest()
    hint = f"--gpus {','.join(map(str, others.free))}, which holds it all" if others else None
    if partly.holds_drafter:
        return partly.placement(hint)
    if request.gpus is None and request.device is None:
        placement = _plan_one("cpu", machine.cpu_free, request, sizes)
        note = info("gpus-full", "No GPU has room for the drafter, so it runs on the CPU.")
        return replace(placement, findings=(note, *placement.findings))
    listing = ", ".join(f"GPU {index} has {gib(free(index))} free" for index in gpus)
    raise ForgeError(
        "gpu-memory-short",
        f"The drafter and the target's head need {gib(sizes.beside_target(dtype))} on one GPU, "
        f"and {gib(WORKING_BYTES)} to work in; {listing}.",
        f"Stop what is running there, or use {f'{hint}, or ' if hint else ''}--device cpu.",
    )


class _Layout:
    """The target over devices with `free` bytes. The emptiest takes the drafter and the head."""

    def __init__(
        self,
        sizes: Sizes,
        dtype: torch.dtype,
        packed: bool,
        free: dict[Where, int],
        working: int,
        most_weights: int | None,
        host: int = 0,
    ) -> None:
        self.dtype, self.packed, self.free, self.working = dtype, packed, free, working
        self.home = max(reversed(free), key=free.__getitem__)
        target = sizes.target(dtype, packed)
        self.head = target.head
        self.reserved = dict.fromkeys(free, 0) | {self.home: sizes.beside_target(dtype)}
        shares_head = self.head == sizes.target(dtype, False).head and drafter_dtype(dtype) == dtype
        if not shares_head:
            self.reserved[self.home] += self.head.weights
        self.holds_drafter = self.reserved[self.home] + working <= free[self.home]
        # Home comes last, where the last layer's output meets the head.
        order = sorted(free, key=lambda device: device == self.home)
        self.rooms = {at: max(free[at] - working - self.reserved[at], 0) for at in order}
        caps = dict.fromkeys(free, most_weights or inf)
        caps[self.home] -= self.head.weights
        self.held = pack(target.body, evened(self.rooms, target.body), caps)
        if "disk" in self.held:
            self.held = pack(target.body, {**self.rooms, "cpu": host} if host else self.rooms, caps)
        self.offloaded = {at: parts for at, parts in self.held.items() if at not in free}
        self.fits = self.holds_drafter and not self.offloaded

    def placement(self, hint: str | None = None) -> Placement:
        used = [at for at in self.free if at in self.held or at == self.home]
        sizes = {at: sum(part.size for part in self.held.get(at, ())) for at in used}
        device_map = {
            name: at for at, parts in self.held.items() for part in parts for name in part.names
        } | dict.fromkeys(self.head.names, self.home)
        return Placement(
            home=torch.device(_name(self.home)),
            dtype=self.dtype,
            device_map=device_map if set(self.held) - {self.home} else {"": self.home},
            packed=self.packed,
            offloads=bool(self.offloaded),
            planned={_name(at): sizes[at] + self.reserved[at] + self._working for at in used},
            spare=self._spare(sizes),
            findings=tuple(self._findings(hint)),
        )

    @property
    def _working(self) -> int:
        return min(self.working, WORKING_BYTES)

    def _spare(self, sizes: dict[Where, int]) -> int:
        """For the caches of a batch. Each layer's is on its own device, so the tightest decides."""
        layers = {at: sum(part.cache > 0 for part in parts) for at, parts in self.held.items()}
        spares = (
            (self._working + self.rooms[at] - size) // 2 * sum(layers.values()) // layers[at]
            for at, size in sizes.items()
            if layers.get(at)
        )
        return min(spares, default=self._working)

    def _findings(self, hint: str | None) -> Iterator[Finding]:
        devices = ", ".join(map(_name, self.free))
        if self.offloaded:
            places: dict[Where, str] = {"cpu": "in host memory", "disk": "on disk"}
            amounts = " and ".join(
                f"{gib(sum(part.weights for part in parts))} {places[at]}"
                for at, parts in self.offloaded.items()
            )
            yield warning(
                "target-offloaded",
                f"The target does not fit on {devices}, which leaves {amounts}. "
                "Acceptance is unaffected, but the run is slow, and speed is not measured.",
                f"Use {hint}." if hint else "Free some memory, or name more GPUs with --gpus.",
            )
        elif self.packed:
            yield info(
                "target-packed",
                f"The target fits on {devices} only at its quantized size, so its weights are "
                "decoded at each use. Acceptance is unaffected, but speed is not measured.",
            )


def _name(device: Where) -> str:
    return f"cuda:{device}" if isinstance(device, int) else device
