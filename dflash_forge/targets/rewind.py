"""The target's cache during verification, where rejected tokens have to be taken back.

Keys and values can be cut off, but a recurrent state has absorbed the rejected tokens. So the
state from before the block is restored, and the layer's recurrent module alone runs again on the
inputs that it had for the kept tokens. transformers could instead keep the state after every
token, but at 27B that takes 2.4 GiB, and it calls the linear-attention kernel with zero tokens.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from dflash_forge.targets.model import TargetModel

# A GPU runs this many tokens through a recurrent module as fast as one block. There the kept
# tokens go through again together with the next blocks, and the state is advanced only rarely.
GPU_RECURRENT_TOKENS = 64


class Verifier:
    """Takes over a prefilled cache. Follow every `verify` with one `keep`."""

    def __init__(self, target: TargetModel, cache: DynamicCache) -> None:
        self.target, self.cache = target, cache
        stateful = [index for index, layer in enumerate(cache.layers) if _has_state(layer)]
        found = {index: _recurrent_module(target, cache, index) for index in stateful}
        self.reruns_target = None in found.values()
        self.recurrences: list[_Recurrence] = []
        self.cropped: list[Any] = []
        if not self.reruns_target:
            self.recurrences = [_Recurrence(each, cache, at) for at, each in found.items() if each]
            # A layer that reuses another's keys, as in Gemma 4 E2B, holds none.
            self.cropped = [x for x in cache.layers if getattr(x, "keys", None) is not None]
        for layer in self.cropped:
            if layer.is_sliding:  # it would drop keys that a rollback brings back into the window
                layer.activate_past_recording()

    def verify(self, tokens: Tensor, start: int) -> Tensor:
        """Logits [count, vocabulary] after each of `tokens` [count]."""
        self.tokens, self.start = tokens, start
        if self.reruns_target:
            self.before = copy.deepcopy(self.cache)
        with ExitStack() as stack:
            for recurrence in self.recurrences:
                stack.enter_context(recurrence.recording())
            return self.target.forward(tokens[None], self.cache, start, keep=len(tokens))[0]

    def keep(self, count: int) -> None:
        rejected = len(self.tokens) - count
        if self.reruns_target and rejected:
            self.cache = self.before
            self.target.forward(self.tokens[None, :count], self.cache, self.start)
        for layer in self.cropped:
            layer.crop(-rejected)  # even by nothing: it trims a sliding layer to its window
        for recurrence in self.recurrences:
            recurrence.take_back(rejected, block=len(self.tokens))


class _Recurrence:
    """One layer's recurrent module. Its state in the cache lags the text by `pending`."""

    def __init__(self, module: nn.Module, cache: DynamicCache, index: int) -> None:
        self.module, self.cache, self.index = module, cache, index
        self.pending: Tensor | None = None  # inputs [1, tokens, hidden]
        self.args: list[Any] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.before = _copy_of(self.cache.layers[self.index])
        with (
            self.module.register_forward_pre_hook(self._prepend_pending, with_kwargs=True),
            self.module.register_forward_hook(self._drop_pending),
        ):
            yield

    def take_back(self, rejected: int, block: int) -> None:
        self.pending = None
        if not rejected:
            return
        self.cache.layers[self.index] = self.before
        kept = self.inputs[:, :-rejected]
        if not kept.is_cpu and kept.shape[1] + block <= GPU_RECURRENT_TOKENS:
            self.pending = kept
        else:
            self.module(kept, *self.args, **self.kwargs)

    def _prepend_pending(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self.kwargs = dict(kwargs)
        new, *self.args = args or [self.kwargs.pop("hidden_states")]
        self.count = new.shape[1]
        self.inputs = new if self.pending is None else torch.cat([self.pending, new], dim=1)
        return (self.inputs, *self.args), self.kwargs

    def _drop_pending(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output[:, -self.count :]


def _has_state(layer: Any) -> bool:
    states = (getattr(layer, name, {}) for name in ("conv_states", "recurrent_states"))
    return any(state is not None for each in states for state in each.values())


def _recurrent_module(target: TargetModel, cache: DynamicCache, index: int) -> nn.Module | None:
    """The part of a layer that owns its state, if it can run alone. All have a convolution."""
    owners = [
        child
        for child in target.layers[index].children()
        if any(isinstance(part, nn.Conv1d) for part in child.children())
    ]
    if len(owners) != 1 or hasattr(cache.layers[index], "keys"):
        return None
    is_offloaded = any(parameter.is_meta for parameter in owners[0].parameters())
    return None if is_offloaded else owners[0]


def _copy_of(layer: Any) -> Any:
    """As `copy.deepcopy`, which takes five times as long over a layer's few tensors."""

    def copied(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: copied(each) for key, each in value.items()}
        return value.clone() if isinstance(value, Tensor) else value

    twin = copy.copy(layer)
    vars(twin).update(copied(vars(layer)))
    return twin
