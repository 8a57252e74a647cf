"""Plain greedy decoding of many prompts at once, and recording it as a trace.

Rows of about one length advance together and unpadded: one that is still inside its prompt ignores
the prediction. Where a pass is dear, because the weights are read from their files, rows of any
length are padded on the left instead, so that every pass gives each of them a new token.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from dflash_forge.io.writing import Output
from dflash_forge.progress import Progress, silent
from dflash_forge.runtime.devices import WORKING_BYTES
from dflash_forge.runtime.recording import Layout, Recording, TraceWriter, recording
from dflash_forge.runtime.target import PREFILL_POSITIONS, Target
from dflash_forge.runtime.trace import Rollout, Trace, TraceInfo, open_trace

MOST_ROWS = 128
LENGTH_SPREAD = 48  # prompt tokens that an unpadded batch may have to feed one at a time
NOTE_SECONDS = 5  # between notes of the replies so far


@dataclass(frozen=True)
class Batching:
    tokens: int  # that the caches have room for
    padded: bool = False

    @classmethod
    def of(cls, values: int, dtype: torch.dtype, spare: int, padded: bool = False) -> Batching:
        """`values` is depth times hidden size."""
        # As if every layer cached two hidden states a token, which also covers recurrent states.
        return cls(spare // (2 * values * dtype.itemsize), padded)

    def batches(self, texts: dict[int, Rollout]) -> Iterator[dict[int, Rollout]]:
        batch: dict[int, Rollout] = {}
        for index, text in sorted(texts.items(), key=lambda item: len(item[1].tokens)):
            room = min(MOST_ROWS, self.tokens // max(text.limit, 128))
            spread = len(text.tokens) - len(next(iter(batch.values()), text).tokens)
            if batch and (len(batch) >= room or (spread > LENGTH_SPREAD and not self.padded)):
                yield batch
                batch = {}
            batch[index] = text
        if batch:
            yield batch

    def passes(self, texts: Sequence[Rollout]) -> int:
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


def generate(
    target: Target,
    prompts: Sequence[list[int]],
    new_tokens: int,
    stop_ids: Collection[int],
    spare: int = WORKING_BYTES,
    progress: Progress = silent,
) -> list[list[int]]:
    """Each prompt with its reply, up to and including a stop token."""
    texts = [Rollout.asking(prompt, new_tokens) for prompt in prompts]
    extend(target, texts, stop_ids, _batching(target, spare), progress)
    return [text.tokens for text in texts]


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
    texts = [Rollout.asking(prompt, info.max_new_tokens) for prompt in prompts]
    layout = Layout(info, target.hidden_size, dtype or target.model.dtype)
    with recording(output, layout, texts) as started:
        record_replies(target, texts, stop_ids, started, _batching(target, spare), progress)
    return open_trace(output.path)


def record_replies(
    target: Target,
    texts: Sequence[Rollout],
    stop_ids: Collection[int],
    into: Recording,
    batching: Batching,
    progress: Progress,
) -> None:
    """Replies that an interrupted run had begun are taken up where they stopped."""
    with into.writer([text.limit for text in texts]) as writer:
        texts, noted = into.noted_texts() or texts, time.monotonic()

        def note() -> None:
            if any(text.reply for text in texts):
                writer.flush()
                into.note_texts(texts)

        def on_step(stage: str, done: int, total: int) -> None:
            nonlocal noted
            if time.monotonic() - noted > NOTE_SECONDS:
                note()
                noted = time.monotonic()
            progress(stage, done, total)

        try:
            extend(target, texts, stop_ids, batching, on_step, writer)
        except (KeyboardInterrupt, SystemExit):
            note()
            raise
        writer.write_rollouts([replace(text, own=len(text.reply)) for text in texts])


@torch.inference_mode()
def extend(
    target: Target,
    texts: Sequence[Rollout],
    stop_ids: Collection[int],
    batching: Batching,
    progress: Progress,
    writer: TraceWriter | None = None,
) -> None:
    """Add to each text's tokens, until its limit or a stop token."""
    unfinished = {
        index: text
        for index, text in enumerate(texts)
        if len(text.tokens) < text.limit and not text.ends_in(stop_ids)
    }
    done, total = 0, sum(text.limit - len(text.tokens) for text in unfinished.values())
    for rows in batching.batches(unfinished):
        batch = _Batch(target, rows, batching.padded, writer)
        with target.capture(writer.layers if writer else (), batch.record):
            for advanced in batch.run(stop_ids):
                done += advanced
                progress("Decoding plainly", done, total)


def _batching(target: Target, spare: int) -> Batching:
    return Batching.of(target.depth * target.hidden_size, target.model.dtype, spare)


class _Batch:
    """A column is a position in the cache: a text's own, plus that text's padding."""

    def __init__(
        self, target: Target, texts: dict[int, Rollout], padded: bool, writer: TraceWriter | None
    ) -> None:
        self.target, self.texts, self.padded, self.writer = target, texts, padded, writer
        longest = max(len(text.tokens) for text in texts.values())
        self.padding = {i: longest - len(x.tokens) if padded else 0 for i, x in texts.items()}
        self.unfinished = set(texts)
        self.rows = list(texts)  # which text each row of the cache holds
        self.column = 0
        self.cache = target.new_cache()
        columns = max(self.padding[index] + text.limit for index, text in texts.items())
        self.cache.layers = [
            _AppendingLayer(columns) if type(layer) is DynamicLayer else layer
            for layer in self.cache.layers
        ]
        self.recorded: dict[int, int] = {}  # columns, by layer
        self.waiting: list[tuple[int, int, Tensor]] = []  # layer, first column, states

    def run(self, stop_ids: Collection[int]) -> Iterator[int]:
        """Extends the texts in place. Yields how much of the token budget each step settles."""
        end = min(self.padding[index] + len(text.tokens) for index, text in self.texts.items())
        if not self.padded:
            self._share_prefix(end - 1)
        while self.unfinished:
            predicted = self._feed(self.rows, end).argmax(-1).tolist()
            settled = 0
            for index, token in zip(self.rows, predicted, strict=True):
                text = self.texts[index]
                if index in self.unfinished and self.padding[index] + len(text.tokens) == end:
                    text.tokens.append(token)
                    settled += 1
                    if token in stop_ids or len(text.tokens) == text.limit:
                        self.unfinished.remove(index)
                        settled += text.limit - len(text.tokens)
            end += 1
            # Dropping rows copies the cache, so finished ones ride along until it is worth it.
            if 0 < len(self.unfinished) <= len(self.rows) * 7 // 8:
                kept = [row for row, index in enumerate(self.rows) if index in self.unfinished]
                self.cache.reorder_cache(torch.tensor(kept))
                self.rows = [self.rows[row] for row in kept]
            yield settled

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
                    self.writer.write_hidden(index, layer, max(start, 0), row[max(-start, 0) :])
        self.waiting.clear()

    def _share_prefix(self, most: int) -> None:
        """What all prompts begin with, usually a system message, is computed once."""
        columns = zip(*(text.tokens[:most] for text in self.texts.values()), strict=True)
        shared = next((at for at, column in enumerate(columns) if len(set(column)) > 1), most)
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
        logits = self.target.prefill(torch.tensor(tokens), self.cache, start, counts)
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
