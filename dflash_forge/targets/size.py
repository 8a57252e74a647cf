"""How large a target is, from a model that has no values yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import nn

from dflash_forge.targets.weights import TargetWeights, decoder_of

PLANNED_TOKENS = 4096  # the fewest that caches are planned for


@dataclass(frozen=True)
class Part:
    """Modules that stay on one device, and their bytes."""

    names: tuple[str, ...]
    weights: int
    cache: int = 0
    growth: int = 0  # of the cache, for each token past the planned ones

    @property
    def size(self) -> int:
        return self.weights + self.cache


@dataclass(frozen=True)
class Footprint:
    head: Part  # with the final norm and all else outside the layers; the drafter shares it
    body: tuple[Part, ...] = ()  # the embedding, unless it is tied to the head, and the layers

    def holding(self, tokens: int) -> Footprint:
        more = max(tokens - PLANNED_TOKENS, 0)
        body = tuple(replace(x, cache=x.cache + more * x.growth) for x in self.body)
        return Footprint(self.head, body)


@dataclass(frozen=True)
class TargetSize:
    """The counts are of values, whatever their type."""

    footprint: Callable[[torch.dtype, bool], Footprint]  # in a dtype, with quantized weights packed
    dtype: torch.dtype  # as stored
    quantized: bool
    stored_bytes: int
    hidden: int
    whole: int
    layer: int  # the largest, without its experts, which are read one at a time
    per_token: int  # those of all layers that one token is multiplied by
    head: int

    @classmethod
    def of(cls, weights: TargetWeights) -> TargetSize:
        @cache
        def sized(dtype: torch.dtype, packed: bool) -> Footprint:
            return footprint(weights.sized_model(dtype, packed=packed), dtype.itemsize)

        model = weights.skeleton
        config, (decoder, layers) = model.config.get_text_config(decoder=True), decoder_of(model)
        picked = getattr(config, "num_experts_per_tok", None) or 1
        dense, experts = [0] * len(layers), 0
        for index, layer in enumerate(layers):
            for name, weight in layer.named_parameters():
                if weight.ndim == 3 and "experts" in name:
                    experts += weight[0].numel() * picked
                else:
                    dense[index] += weight.numel()
        head = model.get_output_embeddings().weight.numel()
        return cls(
            footprint=sized,
            dtype=weights.stored_dtype,
            quantized=weights.quantized,
            stored_bytes=weights.nbytes,
            hidden=config.hidden_size,
            whole=sum(weight.numel() for weight in decoder.parameters()) + head,
            layer=max(dense),
            per_token=sum(dense) + experts,
            head=head,
        )


def footprint(model: Any, itemsize: int) -> Footprint:
    names = {module: name for name, module in model.named_modules()}
    config = model.config.get_text_config(decoder=True)
    _, layers = decoder_of(model)
    body = [Part((names[x],), _bytes([x]), *_cache_bytes(config, x, itemsize)) for x in layers]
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


def _cache_bytes(config: Any, layer: nn.Module, itemsize: int) -> tuple[int, int]:
    """For one sequence, and their growth."""
    is_recurrent = any(isinstance(part, nn.Conv1d) for part in layer.modules())
    if is_recurrent and hasattr(config, "linear_num_value_heads"):
        heads, keys = config.linear_num_value_heads, config.linear_key_head_dim
        # In float32, and twice: verification keeps the state from before the block.
        return int(2 * 4 * heads * keys * config.linear_value_head_dim), 0
    # Not from the config, whose sizes may differ by layer. Without a k_proj this is a bound.
    keys = (part for name, part in layer.named_modules() if name.endswith("k_proj"))
    width = sum(part.weight.shape[0] for part in keys) or config.hidden_size
    windows = (getattr(part, "sliding_window", None) for part in layer.modules())
    is_bounded = any(each and each <= PLANNED_TOKENS for each in windows)
    return 2 * width * itemsize * PLANNED_TOKENS, 0 if is_bounded else 2 * width * itemsize
