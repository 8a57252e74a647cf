"""Which device holds each part of a target, worked out on a model that has no values yet.

transformers' own "auto" map holds back room that it does not report, and moves what is then left
over to disk. This map is the one that the plan is made from, and the one that is loaded.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from math import inf
from typing import Any

from torch import nn

from dflash_forge.targets.skeleton import decoder_of

PLANNED_TOKENS = 4096  # of one prompt with its reply, for the size of the caches

Where = int | str  # a GPU's index, "cpu", "mps" or "disk"


@dataclass(frozen=True)
class Part:
    """Modules that stay on one device, and their bytes."""

    names: tuple[str, ...]
    weights: int
    cache: int = 0

    @property
    def size(self) -> int:
        return self.weights + self.cache


@dataclass(frozen=True)
class Footprint:
    head: Part  # with the final norm and all else outside the layers; the drafter shares it
    body: tuple[Part, ...] = ()  # the embedding, unless it is tied to the head, and the layers

    @property
    def weights(self) -> int:
        return sum(part.weights for part in (self.head, *self.body))


def footprint(model: Any, itemsize: int) -> Footprint:
    names = {module: name for name, module in model.named_modules()}
    config = model.config.get_text_config(decoder=True)
    _, layers = decoder_of(model)
    body = [
        Part((names[layer],), _bytes([layer]), _cache_bytes(config, layer, itemsize))
        for layer in layers
    ]
    embedding = model.get_input_embeddings()
    if embedding.weight is not model.get_output_embeddings().weight:
        body.insert(0, Part((names[embedding],), _bytes([embedding])))
    rest = _all_but(model, "", {part.names[0] for part in body})
    return Footprint(Part(tuple(rest), _bytes(rest.values())), tuple(body))


def _all_but(module: nn.Module, path: str, taken: set[str]) -> dict[str, nn.Module]:
    """The fewest modules that cover what `taken` leaves."""
    if path in taken:
        return {}
    if path and not any(name.startswith(f"{path}.") for name in taken):
        return {path: module}
    rest: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        rest |= _all_but(child, f"{path}.{name}".lstrip("."), taken)
    return rest


def _bytes(modules: Iterable[nn.Module]) -> int:
    tensors = {each for module in modules for each in chain(module.parameters(), module.buffers())}
    return sum(tensor.nbytes for tensor in tensors)


def _cache_bytes(config: Any, layer: nn.Module, itemsize: int) -> int:
    """For one sequence."""
    is_recurrent = any(isinstance(part, nn.Conv1d) for part in layer.modules())
    if is_recurrent and hasattr(config, "linear_num_value_heads"):
        heads, keys = config.linear_num_value_heads, config.linear_key_head_dim
        # In float32, and twice: verification keeps the state from before the block.
        return int(2 * 4 * heads * keys * config.linear_value_head_dim)
    # Not from the config, whose sizes may differ by layer. Without a k_proj this is a bound.
    keys = (part for name, part in layer.named_modules() if name.endswith("k_proj"))
    width = sum(part.weight.shape[0] for part in keys) or config.hidden_size
    return int(2 * width * itemsize * PLANNED_TOKENS)


def pack(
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


def evened(rooms: Mapping[Where, int], parts: Iterable[Part]) -> dict[Where, float]:
    """Rooms cut down so that `pack` fills each to about the same share, leaving all some spare."""
    sizes = [part.size for part in parts]
    share, slack = sum(sizes) / max(sum(rooms.values()), 1), max(sizes, default=0)
    return {device: min(room, room * share + slack) for device, room in rooms.items()}
