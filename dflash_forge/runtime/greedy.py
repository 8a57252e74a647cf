"""Plain greedy decoding of many prompts at once, and recording it as a trace.

Rows advance together and unpadded: one that is still inside its prompt ignores the prediction.
With no mask and no padding, this is exact for every kind of cache, recurrent ones included.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from dflash_forge.io.writing import Output
from dflash_forge.progress import Progress, silent
from dflash_forge.runtime.devices import WORKING_BYTES
from dflash_forge.runtime.target import Target
from dflash_forge.runtime.trace import Trace, TraceInfo, TraceWriter, open_trace, write_trace

MOST_ROWS = 128
LENGTH_SPREAD = 48  # prompt tokens that a batch may have to feed one at a time


def record_trace(
    target: Target,
    info: TraceInfo,
    prompts: Sequence[list[int]],
    stop_ids: Collection[int],
    output: Output,
    *,
    dtype: torch.dtype | None = None,
    spare: int = WORKING_BYTES,
    progress: Progress = silent,
) -> Trace:
    """`prompts` are `info.prompts` as tokens. States go straight to disk, by default unrounded."""
    sizes = [len(prompt) for prompt in prompts], target.hidden_size, dtype or target.model.dtype
    with write_trace(output, info, *sizes) as writer:
        texts = generate(
            target, prompts, info.max_new_tokens, stop_ids, spare, progress, writer, info.layers
        )
        for index, tokens in enumerate(texts):
            writer.write_tokens(index, tokens)
    return open_trace(output.path)


@torch.inference_mode()
def generate(
    target: Target,
    prompts: Sequence[list[int]],
    new_tokens: int,
    stop_ids: Collection[int],
    spare: int = WORKING_BYTES,
    progress: Progress = silent,
    writer: TraceWriter | None = None,
    layers: Sequence[int] = (),
) -> list[list[int]]:
    """Each prompt with its reply, up to and including a stop token."""
    texts, done = [list(prompt) for prompt in prompts], 0
    for indices in _batches(target, prompts, new_tokens, spare):
        batch = _Batch(target, {index: texts[index] for index in indices}, new_tokens, writer)
        with target.capture(layers, batch.record):
            for advanced in batch.run(stop_ids):
                done += advanced
                progress("Decoding plainly", done, len(prompts) * new_tokens)
    return texts


def _batches(
    target: Target, prompts: Sequence[list[int]], new_tokens: int, spare: int
) -> Iterator[list[int]]:
    # As if every layer cached two hidden states a token, which also covers recurrent states.
    token_bytes = 2 * target.depth * target.hidden_size * target.model.dtype.itemsize
    batch: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        length = len(prompts[index])
        room = min(MOST_ROWS, spare // (max(length + new_tokens, 128) * token_bytes))
        if batch and (len(batch) >= room or length > len(prompts[batch[0]]) + LENGTH_SPREAD):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class _Batch:
    def __init__(
        self, target: Target, texts: dict[int, list[int]], new: int, writer: TraceWriter | None
    ) -> None:
        self.target, self.texts, self.writer = target, texts, writer
        self.limits = {index: len(text) + new for index, text in texts.items()}  # while unfinished
        self.rows = list(texts)  # which text each row of the cache holds
        self.position = 0
        self.cache = target.new_cache()
        self.cache.layers = [
            _AppendingLayer(max(self.limits.values())) if type(layer) is DynamicLayer else layer
            for layer in self.cache.layers
        ]
        self.recorded: dict[int, int] = {}

    def run(self, stop_ids: Collection[int]) -> Iterator[int]:
        """Extends the texts in place. Yields how much of the token budget each step settles."""
        end = min(map(len, self.texts.values()))
        self._share_prefix(end - 1)
        while self.limits:
            predicted = self._feed(self.rows, end).argmax(-1).tolist()
            settled = 0
            for index, token in zip(self.rows, predicted, strict=True):
                if index in self.limits and len(self.texts[index]) == end:
                    self.texts[index].append(token)
                    finished = token in stop_ids or end + 1 == self.limits[index]
                    settled += self.limits.pop(index) - end if finished else 1
            end += 1
            # Dropping rows copies the cache, so finished ones ride along until it is worth it.
            if 0 < len(self.limits) <= len(self.rows) * 7 // 8:
                kept = [row for row, index in enumerate(self.rows) if index in self.limits]
                self.cache.reorder_cache(torch.tensor(kept))
                self.rows = [self.rows[row] for row in kept]
            yield settled

    def record(self, layer: int, states: Tensor) -> None:
        assert self.writer
        position = self.recorded.get(layer, 0)
        self.recorded[layer] = position + states.shape[1]
        states = states.to(self.writer.dtype).cpu().expand(len(self.rows), -1, -1)
        for index, row in zip(self.rows, states, strict=True):
            if index in self.limits:
                self.writer.write_hidden(index, layer, position, row)

    def _share_prefix(self, most: int) -> None:
        """What all prompts begin with, usually a system message, is computed once."""
        columns = zip(*(text[:most] for text in self.texts.values()), strict=True)
        shared = next((at for at, column in enumerate(columns) if len(set(column)) > 1), most)
        if shared > 1 and len(self.rows) > 1:
            self._feed(self.rows[:1], shared)
            self.cache.reorder_cache(torch.zeros(len(self.rows), dtype=torch.long))

    def _feed(self, rows: list[int], end: int) -> Tensor:
        tokens = torch.tensor([self.texts[index][self.position : end] or [0] for index in rows])
        start, self.position = self.position, end
        return self.target.prefill(tokens, self.cache, start)


class _AppendingLayer(DynamicLayer):  # type: ignore[misc]
    """Appends in place: for a wide batch, concatenating costs as much as the model does."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.stores: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        used = self.get_seq_length()
        if not self.stores:
            self.lazy_initialization(keys, values)
            self.stores = [
                new.new_empty(*new.shape[:2], self.capacity, new.shape[3]) for new in (keys, values)
            ]
        end = used + keys.shape[2]
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[:, :, used:end] = new
        self.keys, self.values = (store[:, :, :end] for store in self.stores)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        if used := self.get_seq_length():
            self.stores = [store[rows.to(store.device)] for store in self.stores]
            self.keys, self.values = (store[:, :, :used] for store in self.stores)
