"""Plain decoding of many prompts at once.

Rows of about one length advance together and unpadded: one that is still inside its prompt ignores
the prediction. Where a pass is dear, because the weights are read from their files, rows of any
length are padded on the left instead, so that every pass gives each of them a new token.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from dflash_forge.core.progress import Progress, silent
from dflash_forge.measure.decode import Sampler
from dflash_forge.measure.texts import Text, Texts
from dflash_forge.measure.trace import TraceWriter
from dflash_forge.targets.batches import shared_length
from dflash_forge.targets.model import PREFILL_POSITIONS, TargetModel

MOST_ROWS = 128
LENGTH_SPREAD = 48  # prompt tokens that an unpadded batch may have to feed one at a time


@dataclass(frozen=True)
class Batching:
    tokens: int  # that the caches have room for
    padded: bool = False

    @classmethod
    def of(cls, values: int, dtype: torch.dtype, spare: int, padded: bool = False) -> Batching:
        """`values` is depth times hidden size."""
        # As if every layer cached two hidden states a token, which also covers recurrent states.
        return cls(spare // (2 * values * dtype.itemsize), padded)

    def batches(self, texts: dict[int, Text]) -> Iterator[dict[int, Text]]:
        batch: dict[int, Text] = {}
        for index, text in sorted(texts.items(), key=lambda item: len(item[1].tokens)):
            room = min(MOST_ROWS, self.tokens // max(text.limit, 128))
            spread = len(text.tokens) - len(next(iter(batch.values()), text).tokens)
            if batch and (len(batch) >= room or (spread > LENGTH_SPREAD and not self.padded)):
                yield batch
                batch = {}
            batch[index] = text
        if batch:
            yield batch

    def passes(self, texts: Iterable[Text]) -> int:
        """The most that answering these takes."""
        passes = 0
        for batch in self.batches(dict(enumerate(texts))):
            longest = max(batch.values(), key=lambda text: text.limit)
            shortest = min(text.prompt_length for text in batch.values())
            fed = longest.prompt_length if self.padded else shortest
            pieces = -(-fed // max(PREFILL_POSITIONS // len(batch), 2))
            shared = 0 if self.padded else 1
            passes += shared + pieces + longest.limit - fed - 1
        return passes


@torch.inference_mode()
def generate(
    model: TargetModel,
    texts: Texts,
    stop_ids: Collection[int],
    batching: Batching,
    progress: Progress = silent,
    writer: TraceWriter | None = None,
    stop_early: Callable[[], bool] = bool,
) -> None:
    """Add to each text's tokens, until its limit or a stop token, or until told to stop early."""
    unfinished = {
        index: text
        for index, text in enumerate(texts)
        if len(text.tokens) < text.limit and not text.ends_in(stop_ids)
    }
    sampler = Sampler(texts.sampling, model.device)
    done, total = 0, sum(text.limit - len(text.tokens) for text in unfinished.values())
    for rows in batching.batches(unfinished):
        batch = _Batch(model, rows, batching.padded, writer)
        with model.capture(writer.info.layers if writer else (), batch.record):
            for advanced in batch.run(lambda token: stop_early() or token in stop_ids, sampler):
                done += advanced
                progress("Decoding plainly", done, total)


class _Batch:
    """A column is a position in the cache: a text's own, plus that text's padding."""

    def __init__(
        self, model: TargetModel, texts: dict[int, Text], padded: bool, writer: TraceWriter | None
    ) -> None:
        self.model, self.texts, self.padded, self.writer = model, texts, padded, writer
        longest = max(len(text.tokens) for text in texts.values())
        self.padding = {i: longest - len(x.tokens) if padded else 0 for i, x in texts.items()}
        self.unfinished = set(texts)
        self.rows = list(texts)  # which text each row of the cache holds
        self.column = 0
        self.cache = model.new_cache()
        columns = max(self.padding[index] + text.limit for index, text in texts.items())
        self.cache.layers = [
            _AppendingLayer(columns) if type(layer) is DynamicLayer else layer
            for layer in self.cache.layers
        ]
        self.recorded: dict[int, int] = {}  # columns, by layer
        self.waiting: list[tuple[int, int, Tensor]] = []  # layer, first column, states

    def run(self, ends: Callable[[int], bool], sampler: Sampler) -> Iterator[int]:
        """Extends the texts in place. Yields how much of the token budget each step settles."""
        end = min(self.padding[index] + len(text.tokens) for index, text in self.texts.items())
        if not self.padded:
            self._share_prefix(end - 1)
        while self.unfinished:
            predicted = self._pick(self._feed(self.rows, end), sampler)
            settled = 0
            for index, token in zip(self.rows, predicted, strict=True):
                text = self.texts[index]
                if index in self.unfinished and self.padding[index] + len(text.tokens) == end:
                    text.tokens.append(token)
                    settled += 1
                    if ends(token) or len(text.tokens) == text.limit:
                        self.unfinished.remove(index)
                        settled += text.limit - len(text.tokens)
            end += 1
            # Dropping rows copies the cache, so finished ones ride along until it is worth it.
            if 0 < len(self.unfinished) <= len(self.rows) * 7 // 8:
                kept = [row for row, index in enumerate(self.rows) if index in self.unfinished]
                self.cache.reorder_cache(torch.tensor(kept))
                self.rows = [self.rows[row] for row in kept]
            yield settled

    def _pick(self, logits: Tensor, sampler: Sampler) -> list[int]:
        own = [self.texts[index].prompt.sampling for index in self.rows]
        picked = logits.new_empty(len(own), dtype=torch.long)
        for sampling in dict.fromkeys(own):
            rows = [row for row, each in enumerate(own) if each == sampling]
            picked[rows] = sampler.under(sampling).pick(logits[rows])[0]
        return picked.tolist()

    def record(self, layer: int, states: Tensor) -> None:
        assert self.writer
        column = self.recorded.get(layer, 0)
        self.recorded[layer] = column + states.shape[1]
        # A step's states wait for its end, so that a GPU is not stopped after every layer.
        self.waiting.append((layer, column, states.to(self.writer.dtype, copy=True)))
        if states.shape[1] > 1:
            self._write_waiting()

    def _write_waiting(self) -> None:
        for layer, column, states in self.waiting:
            assert self.writer
            rows = states.cpu().expand(len(self.rows), -1, -1)
            for index, row in zip(self.rows, rows, strict=True):
                start = column - self.padding[index]
                if index in self.unfinished and start + len(row) > 0:
                    self.writer.write_states(index, layer, max(start, 0), row[max(-start, 0) :])
        self.waiting.clear()

    def _share_prefix(self, most: int) -> None:
        """What all prompts begin with, usually a system message, is computed once."""
        shared = shared_length(*(text.tokens[:most] for text in self.texts.values()))
        if shared > 1 and len(self.rows) > 1:
            self._feed(self.rows[:1], shared)
            self.cache.reorder_cache(torch.zeros(len(self.rows), dtype=torch.long))

    def _feed(self, rows: list[int], end: int) -> Tensor:
        padding = [self.padding[index] for index in rows]
        tokens = [
            ([0] * count + self.texts[index].tokens)[self.column : end] or [0]
            for index, count in zip(rows, padding, strict=True)
        ]
        start, self.column = self.column, end
        counts = torch.tensor(padding) if any(padding) else None
        logits = self.model.prefill(torch.tensor(tokens), self.cache, start, counts)
        self._write_waiting()
        return logits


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
