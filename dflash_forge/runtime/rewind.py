"""The target's cache during verification, where rejected tokens have to be taken back.

Keys and values can be cut off, but a recurrent state has absorbed the rejected tokens. Cutting
such a cache is silently wrong unless the model kept its state after every token of the block.
Where it does not (older transformers, other families), a copy is restored and the kept tokens
are run again.
"""

from __future__ import annotations

import copy
import inspect

import torch
from torch import Tensor
from transformers import DynamicCache

from dflash_forge.runtime.target import Target


@torch.inference_mode()
def cache_is_croppable(target: Target, block: int) -> bool:
    """Whether the target's cache can be cut anywhere in a block. Found out by running one."""
    cache = target.new_cache()
    if not any(hasattr(layer, "recurrent_states") for layer in cache.layers):
        return True
    target.forward(torch.zeros(1, 2, dtype=torch.long), cache, 0)
    _record(cache, block)
    target.forward(torch.zeros(1, block, dtype=torch.long), cache, 2)
    return all(
        len(getattr(layer, "recurrent_states_history", {}).get(index, ())) == block
        for layer in cache.layers
        for index, state in getattr(layer, "recurrent_states", {}).items()
        if state is not None
    )


def _record(cache: DynamicCache, block: int) -> None:
    configurable = inspect.signature(cache.activate_past_recording).parameters
    cache.activate_past_recording(**({"recurrent_states_to_keep": block} if configurable else {}))


class Verifier:
    """Takes over a prefilled cache. Follow every `verify` with one `keep`."""

    def __init__(self, target: Target, cache: DynamicCache, block: int, *, cut: bool) -> None:
        self.target, self.cache, self.cut = target, cache, cut
        if cut:
            _record(cache, block)

    def verify(self, tokens: Tensor, start: int) -> Tensor:
        """Logits [count, vocabulary] after each of `tokens` [count]."""
        self.tokens, self.start = tokens, start
        self.before = None if self.cut else copy.deepcopy(self.cache)
        return self.target.forward(tokens[None], self.cache, start, keep=len(tokens))[0]

    def keep(self, count: int) -> None:
        if self.cut:
            self.cache.crop(count - len(self.tokens))  # even by nothing: it ends the recording
        elif count < len(self.tokens):
            self.cache = self.before
            self.target.forward(self.tokens[None, :count], self.cache, self.start)
