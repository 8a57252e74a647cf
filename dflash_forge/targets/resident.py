"""The whole target in memory, each module where the placement puts it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from dflash_forge.core.progress import Progress, silent
from dflash_forge.targets.formats.lazy import LazyWeight
from dflash_forge.targets.formats.weight import Reader, Weight, hold
from dflash_forge.targets.skeleton import slots
from dflash_forge.targets.target_weights import TargetWeights

Where = int | str | torch.device  # as in accelerate's device maps


def load_model(
    weights: TargetWeights,
    dtype: torch.dtype,
    home: torch.device,
    device_map: Mapping[str, Where],
    *,
    packed: bool = False,
    progress: Progress = silent,
) -> Any:
    """Offloaded modules compute on `home`; those on "disk" read the target's own files.

    With `packed`, quantized weights keep their stored size and are decoded at each use.
    """
    places = {path: _Place(where, home) for path, where in device_map.items()}
    offloads = any(place.offloaded for place in places.values())
    model = weights.empty_model(dtype, lazy_experts=offloads or (packed and weights.quantized))
    everything = list(slots(model))
    made: dict[tuple[Weight, torch.dtype, object], Tensor | LazyWeight] = {}  # tied ones, once
    for done, (name, owner, leaf) in enumerate(everything):
        progress("Loading the target", done, len(everything))
        inside = [path for path in places if not path or f"{name}.".startswith(f"{path}.")]
        place = places[max(inside, key=len)] if inside else _Place(home, home)
        empty, weight = getattr(owner, leaf), weights.by_name.get(name)
        if weight is None:
            _install(owner, leaf, empty if empty.is_meta else empty.to(place.computes_on))
            continue
        key = (weight, empty.dtype, (place.holds, place.computes_on))
        if key not in made:
            can_wait = weights.stays_lazy(name, lazy_matrices=True)
            if can_wait and name not in weights.text_names:
                made[key] = LazyWeight(weight, empty.dtype, place.computes_on)
            elif can_wait and (place.offloaded or (packed and weight.quantized)):
                made[key] = place.lazy(weight, empty.dtype)
            else:
                made[key] = weight.read(Reader(place.computes_on), empty.dtype)
        _install(owner, leaf, made[key])
    if len({place.computes_on for place in places.values()}) > 1:
        for path, module in model.named_modules():
            if path in places:
                move = partial(_move_inputs, device=places[path].computes_on)
                module.register_forward_pre_hook(move, with_kwargs=True)
    model.hf_device_map = dict(device_map)
    return model


class _Place:
    def __init__(self, where: Where, home: torch.device) -> None:
        self.holds = None  # "disk"
        if where != "disk":
            self.holds = torch.device(f"cuda:{where}" if isinstance(where, int) else where)
        self.offloaded = self.holds is None or self.holds.type != home.type
        self.computes_on = self.holds if self.holds and not self.offloaded else home
        self._held: dict[Any, Tensor] = {}

    def lazy(self, weight: Weight, dtype: torch.dtype) -> LazyWeight:
        if self.holds is None:
            return LazyWeight(weight, dtype, self.computes_on)
        self._held |= hold(set(weight.parts) - self._held.keys(), self.holds)
        held = {part: self._held[part] for part in weight.parts}
        return LazyWeight(weight, dtype, self.computes_on, held)


def _install(owner: nn.Module, leaf: str, value: Tensor | LazyWeight) -> None:
    if isinstance(value, LazyWeight):
        delattr(owner, leaf)
    elif leaf in owner._parameters:
        value = nn.Parameter(value, requires_grad=False)
    setattr(owner, leaf, value)


def _move_inputs(module: nn.Module, args: Any, kwargs: Any, device: torch.device) -> Any:
    """A cache is no tensor and stays as it is: each layer keeps its own part on its own device."""
    return send_to_device(args, device), send_to_device(kwargs, device)
