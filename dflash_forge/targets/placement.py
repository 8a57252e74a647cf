"""Where the target and the drafter go, decided from headers before anything is loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

import torch

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.targets.cpu import has_native_bfloat16
from dflash_forge.targets.machine import (
    CPU_SHARE,
    DTYPES,
    GIB,
    Machine,
    PlacementOptions,
    gib,
    product_rate,
)
from dflash_forge.targets.size import Footprint, Part, TargetSize
from dflash_forge.targets.streamed import BATCH_POSITIONS, LOGIT_VALUES

WORKING_BYTES = 2 * GIB  # per GPU: activations, logits, and the kernels' own memory
ACTIVATIONS = 24  # float32 hidden states a position, at the peak of a linear-attention layer
READ_RATE = 2e9  # bytes a second, assumed: a fast disk, or a busy bus to a GPU

Where = int | str  # a GPU's index, "cpu", "mps" or "disk"

_STREAMED = warning(
    "target-offloaded",
    "The target does not fit in memory, so it answered all prompts together, "
    "and its weights were read once for each new token.",
    "Let your running server write the replies, with --server: that takes one pass.",
)


@dataclass(frozen=True)
class Placement:
    home: torch.device  # of the drafter, the taps and the tokens
    dtype: torch.dtype  # that the target computes in
    states_dtype: torch.dtype  # that a trace keeps its states in
    device_map: dict[str, Where]  # the target's modules; "" is all of them
    spare: int  # bytes for the caches of a batch, over all layers
    packed: bool = False  # quantized weights keep their size, and are decoded at each use
    offloads: bool = False  # some are on "disk", or on "cpu" while they compute on a GPU
    planned: dict[str, int] = field(default_factory=dict)  # the most bytes, by device
    findings: tuple[Finding, ...] = ()

    @property
    def streams(self) -> bool:
        """Whether all the weights stay in their files, to be read as they are used."""
        return self.device_map == {"": "disk"}

    @property
    def drafter_dtype(self) -> torch.dtype:
        return drafter_dtype(self.dtype)

    @property
    def gpus(self) -> tuple[int, ...]:
        places = (*self.device_map.values(), self.home.index)
        return tuple(sorted({at for at in places if isinstance(at, int)}))

    @property
    def description(self) -> str:
        return ", ".join(map(_name, self.gpus)) or self.home.type

    def noting(self, *findings: Finding) -> Placement:
        return replace(self, findings=(*findings, *self.findings))


def drafter_dtype(target: torch.dtype) -> torch.dtype:
    """Drafters are trained in bfloat16, and DFlash 2's activations overflow float16."""
    return torch.bfloat16 if target == torch.float16 else target


@dataclass(frozen=True)
class Planner:
    """One method for each kind of work."""

    size: TargetSize
    options: PlacementOptions
    machine: Machine

    def live(self, drafters: Sequence[Checkpoint], longest: int = 0) -> Placement:
        """With the drafters, on texts of `longest` tokens. What does not fit is offloaded."""
        return self._hold(_Load(self.size.footprint, _elements(drafters), longest=longest))

    def alone(self, longest: int) -> Placement:
        """The target as it writes texts of up to `longest` tokens: held if it fits, or streamed."""
        with suppress(ForgeError):  # what matters to a streamed pass is raised again there
            if not (held := self.live([], longest)).offloads:
                return held
        return self.streamed(longest).noting(_STREAMED)

    def streamed(self, longest: int) -> Placement:
        """On the emptiest GPU if it has room for one layer and one batch, and else on the CPU."""
        return self._opened(partial(self._stream, longest))

    def _stream(self, longest: int, free: dict[int, int]) -> Placement:
        size, options, machine = self.size, self.options, self.machine
        dtype = self._dtype(size.dtype)
        if not free:
            if self._uses_mps:
                return _streaming("mps", dtype, dtype, machine.mps_free // 2)
            return self.streamed_on_cpu()
        emptiest = max(options.gpus or free, key=free.__getitem__)
        activations = max(longest, BATCH_POSITIONS) * size.hidden * ACTIVATIONS
        needed = size.layer * dtype.itemsize + 4 * max(activations, min(LOGIT_VALUES, size.head))
        if free[emptiest] >= needed:
            return _streaming(emptiest, dtype, dtype, free[emptiest] - needed)
        short = (
            f"One layer of the target and its work need {gib(needed)}, "
            f"and the emptiest GPU has {gib(free[emptiest])} free"
        )
        if options.gpus or options.device or machine.gpus.shared:
            raise self._short(short)
        note = info("gpus-full", f"{short}, so the target runs on the CPU.")
        return self.streamed_on_cpu().noting(note)

    def streamed_on_cpu(self) -> Placement:
        """Without instructions for the stored type, each matrix is widened as it is read."""
        dtype = kept = self._dtype(torch.float32)
        if not (self.options.dtype or self._is_small):
            kept = self.size.dtype
            if kept == torch.bfloat16 and has_native_bfloat16():
                dtype = kept
        return _streaming("cpu", dtype, kept, self.machine.cpu_free // 2)

    def replay(self, drafters: Sequence[Checkpoint], *, target_runs: bool) -> Placement:
        """These drafters at once, with the target's head. `target_runs` if it makes the trace."""

        def head(dtype: torch.dtype, packed: bool) -> Footprint:
            return Footprint(self.size.footprint(dtype, packed).head)

        # Of a large target, the head alone is 5 GB in float32.
        load = _Load(head, _elements(drafters), None if self._is_small else torch.bfloat16)
        try:
            return self._hold(load)
        except ForgeError as failure:
            # A GPU that is too full for a drafter may still have room for one layer of the target.
            if failure.finding.code != "gpu-memory-short" or not target_runs:
                raise
        note = info("gpus-full", "The drafter does not fit there, so it ran on the CPU.")
        return self._hold_on("cpu", self.machine.cpu_free, load).noting(note)

    def seconds(self, placement: Placement, tokens: int, new: int, passes: int) -> float:
        """To run `tokens` through the target's layers, and `new` of them through its head."""
        reads = passes if placement.streams or placement.home.type == "cpu" else 1
        operations = 2 * (tokens * self.size.per_token + new * self.size.head)
        computing = operations / product_rate(placement.home, placement.dtype)
        return computing + reads * self.size.stored_bytes / READ_RATE

    def _opened(self, plan: Callable[[dict[int, int]], Placement]) -> Placement:
        """A fault may show only once a GPU is opened. The plan is then made again without it."""
        gpus, named, device = self.machine.gpus, self.options.gpus, self.options.device
        if device not in (None, "cuda"):
            return plan({})
        free, faults = gpus.free(named), list(gpus.findings(named))
        if faults and (named or (device and not free)):
            raise ForgeError.of(faults[0])
        placement = plan(free)
        # A plan that offloads is often dropped for a streamed pass, which needs only its home.
        used = (*(() if placement.offloads else placement.gpus), placement.home.index)
        if all(gpus.open(at) for at in used if at is not None):
            return placement.noting(*faults)
        return self._opened(plan)

    def _short(self, message: str, hint: str | None = None) -> ForgeError:
        fix = f"Stop what is running there, or use {f'{hint}, or ' if hint else ''}--device cpu."
        if self.machine.gpus.shared:
            fix = "This GPU and the CPU share one memory. Free some, or give your server less."
        return ForgeError("gpu-memory-short", f"{message}.", fix)

    @property
    def _uses_mps(self) -> bool:
        if self.options.device == "mps" and not self.machine.mps_free:
            raise ForgeError("gpu-not-found", "torch finds no MPS device.", "Use --device cpu.")
        return self.options.device != "cpu" and self.machine.mps_free > 0

    @property
    def _is_small(self) -> bool:
        """Whether the host could hold the target in float32, as a live run on its CPU would."""
        return self.size.whole * 4 <= self.machine.cpu_total * CPU_SHARE

    def _dtype(self, default: torch.dtype) -> torch.dtype:
        return DTYPES[self.options.dtype] if self.options.dtype else default

    def _hold(self, load: _Load) -> Placement:
        return self._opened(partial(self._hold_among, load))

    def _hold_among(self, load: _Load, free: dict[int, int]) -> Placement:
        if free:
            return self._hold_on_gpus(load, free)
        if self._uses_mps:
            return self._hold_on("mps", self.machine.mps_free, load)
        return self._hold_on("cpu", self.machine.cpu_free, load)

    def _hold_on(self, device: str, free: int, load: _Load) -> Placement:
        working = int(free * (1 - CPU_SHARE))

        def layout(dtype: torch.dtype) -> _Layout:
            return _Layout(load, dtype, {device: free}, working, self.options.max_memory)

        dtype = self.size.dtype
        if device == "cpu" and not self.options.dtype:
            # Most CPUs are faster in float32, and it leaves no doubt about ties.
            dtype = load.cpu_dtype or (torch.float32 if layout(torch.float32).fits else dtype)
        chosen = layout(self._dtype(dtype))
        if not chosen.holds_drafter:
            raise ForgeError(
                "out-of-memory",
                f"The drafter and the target's head need {gib(load.at_home(chosen.dtype))}, "
                f"and {gib(free)} is free.",
                "Free some memory, or use a larger machine.",
            )
        return chosen.placement()

    def _hold_on_gpus(self, load: _Load, free: dict[int, int]) -> Placement:
        options, machine, quantized = self.options, self.machine, self.size.quantized
        dtype = self._dtype(self.size.dtype)

        def layout(gpus: Sequence[int], packed: bool, host: int = 0) -> _Layout:
            memory: dict[Where, int] = {index: free[index] for index in sorted(gpus)}
            most = options.max_memory
            return _Layout(load, dtype, memory, WORKING_BYTES, most, packed=packed, host=host)

        def first_that_fits(choices: Sequence[Sequence[int]]) -> _Layout | None:
            packings = (False, True) if quantized else (False,)
            layouts = (layout(gpus, packed) for packed in packings for gpus in choices)
            return next((each for each in layouts if each.fits), None)

        def fewest() -> _Layout | None:
            emptiest = sorted(free, key=lambda index: -free[index])
            return first_that_fits([emptiest[: count + 1] for count in range(len(emptiest))])

        if found := first_that_fits([options.gpus]) if options.gpus else fewest():
            return found.placement()
        gpus = options.gpus or tuple(free)
        host = 0 if machine.gpus.shared else int(machine.cpu_free * CPU_SHARE)
        partly = layout(gpus, quantized, host)
        others = fewest()
        hint = f"--gpus {','.join(map(str, others.free))}, which holds it all" if others else None
        if partly.holds_drafter:
            return partly.placement(hint)
        if options.gpus is None and options.device is None:
            note = info("gpus-full", "No GPU has room for the drafter, so it runs on the CPU.")
            return self._hold_on("cpu", machine.cpu_free, load).noting(note)
        listing = ", ".join(f"GPU {index} has {gib(free[index])} free" for index in gpus)
        raise self._short(
            f"The drafter and the target's head need {gib(load.at_home(dtype))} on one GPU, "
            f"and {gib(WORKING_BYTES)} to work in; {listing}",
            hint,
        )


def _streaming(device: Where, dtype: torch.dtype, kept: torch.dtype, spare: int) -> Placement:
    return Placement(torch.device(_name(device)), dtype, kept, {"": "disk"}, spare, offloads=True)


def _elements(drafters: Sequence[Checkpoint]) -> int:
    return sum(tensor.elements for each in drafters for tensor in each.tensors.values())


@dataclass(frozen=True)
class _Load:
    """What is to be held in memory."""

    footprint: Callable[[torch.dtype, bool], Footprint]
    drafters: int  # values
    cpu_dtype: torch.dtype | None = None  # in place of the widest that fits
    longest: int = 0  # tokens

    def at_home(self, dtype: torch.dtype) -> int:
        """The drafters, and the head that they need on their device wherever the target is."""
        head = self.footprint(dtype, False).head.weights
        return self.drafters * drafter_dtype(dtype).itemsize + head


class _Layout:
    """The target over devices with `free` bytes. The emptiest takes the drafter and the head.

    transformers' own "auto" map holds back room that it does not report, and moves what is then
    left over to disk. This map is the one that the plan is made from, and the one that is loaded.
    """

    def __init__(
        self,
        load: _Load,
        dtype: torch.dtype,
        free: dict[Where, int],
        working: int,
        most_weights: int | None,
        *,
        packed: bool = False,
        host: int = 0,  # bytes of host memory for what the devices cannot hold
    ) -> None:
        self.dtype, self.packed, self.free = dtype, packed, free
        self.working = min(working, WORKING_BYTES)  # a host holds back more than it will use
        self.home = max(reversed(free), key=free.__getitem__)
        target = load.footprint(dtype, packed).holding(load.longest)
        self.head = target.head
        self.reserved = dict.fromkeys(free, 0) | {self.home: load.at_home(dtype)}
        if self.head != load.footprint(dtype, False).head or drafter_dtype(dtype) != dtype:
            self.reserved[self.home] += self.head.weights  # the drafter cannot share it
        self.holds_drafter = self.reserved[self.home] + working <= free[self.home]
        # Home comes last, where the last layer's output meets the head.
        order = sorted(free, key=lambda device: device == self.home)
        self.rooms = {at: max(free[at] - working - self.reserved[at], 0) for at in order}
        caps = dict.fromkeys(free, most_weights or inf)
        caps[self.home] -= self.head.weights
        self.held = _pack(target.body, _evened(self.rooms, target.body), caps)
        if "disk" in self.held:
            rooms = {**self.rooms, "cpu": host} if host else self.rooms
            self.held = _pack(target.body, rooms, caps)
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
            states_dtype=self.dtype,
            device_map=device_map if set(self.held) - {self.home} else {"": self.home},
            packed=self.packed,
            offloads=bool(self.offloaded),
            planned={_name(at): sizes[at] + self.reserved[at] + self.working for at in used},
            spare=self._spare(sizes),
            findings=tuple(self._findings(hint)),
        )

    def _spare(self, sizes: dict[Where, int]) -> int:
        """For the caches of a batch. Each layer's is on its own device, so the tightest decides."""
        layers = {at: sum(part.cache > 0 for part in parts) for at, parts in self.held.items()}
        spares = (
            (self.working + self.rooms[at] - size) // 2 * sum(layers.values()) // layers[at]
            for at, size in sizes.items()
            if layers.get(at)
        )
        return min(spares, default=self.working)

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


def _pack(
    parts: Iterable[Part], rooms: Mapping[Where, float], most_weights: Mapping[Where, float]
) -> dict[Where, list[Part]]:
    """Fill the devices in turn, so that a pass visits each once. The rest goes to "disk"."""
    held: dict[Where, list[Part]] = {}
    devices = iter(rooms)
    device = next(devices, "disk")

    def fits(parts: list[Part]) -> bool:
        has_room = sum(part.size for part in parts) <= rooms.get(device, inf)
        return has_room and sum(part.weights for part in parts) <= most_weights.get(device, inf)

    for part in parts:
        while not fits([*held.get(device, ()), part]):
            device = next(devices, "disk")
        held.setdefault(device, []).append(part)
    return held


def _evened(rooms: Mapping[Where, int], parts: Iterable[Part]) -> dict[Where, float]:
    """Rooms cut down so that `_pack` fills each to about the same share, leaving all some spare."""
    sizes = [part.size for part in parts]
    share, slack = sum(sizes) / max(sum(rooms.values()), 1), max(sizes, default=0)
    return {device: min(room, room * share + slack) for device, room in rooms.items()}


def _name(device: Where) -> str:
    return f"cuda:{device}" if isinstance(device, int) else device
