"""Writing a trace in place, with notes from which an interrupted run goes on."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import BinaryIO

import torch
from torch import Tensor

from dflash_forge.checkpoint.header import write_header
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.resumable import Unfinished, resumable
from dflash_forge.core.writing import Output
from dflash_forge.measure.rollouts import Rollout
from dflash_forge.measure.trace import PER_TEXT, TraceInfo, metadata, tensor_name
from dflash_forge.targets.tensors import NATIVE

_DTYPE_NAMES = {dtype: name for name, dtype in NATIVE.items()}


@dataclass(frozen=True)
class Layout:
    info: TraceInfo
    hidden_size: int
    dtype: torch.dtype

    def size(self, tokens: int) -> int:
        return tokens * len(self.info.layers) * self.hidden_size * self.dtype.itemsize


class TraceWriter:
    """Text `i` owns `capacities[i]` rows. What the stream holds of the same trace is kept."""

    def __init__(self, stream: BinaryIO, layout: Layout, capacities: Sequence[int]) -> None:
        self.stream, self.dtype, self.layers = stream, layout.dtype, layout.info.layers
        self.row_bytes = layout.hidden_size * layout.dtype.itemsize
        *self.rows, total = accumulate(capacities, initial=0)
        tensors = {name: ("I64", [len(capacities)]) for name in PER_TEXT}
        tensors["tokens"] = ("I64", [total])
        for layer in layout.info.layers:
            tensors[tensor_name(layer)] = (_DTYPE_NAMES[self.dtype], [total, layout.hidden_size])
        self.spans = write_header(stream, tensors, metadata(layout.info))
        stream.truncate(max(span.stop for span in self.spans.values()))

    def write_hidden(self, index: int, layer: int, position: int, states: Tensor) -> None:
        """`states` [count, hidden] of text `index`, from `position` on."""
        offset = (self.rows[index] + position) * self.row_bytes
        self._write(tensor_name(layer), offset, states.to("cpu", self.dtype))

    def write_rollouts(self, rollouts: Sequence[Rollout]) -> None:
        described = []
        for row, each in zip(self.rows, rollouts, strict=True):
            self._write("tokens", row * 8, torch.tensor(each.tokens))
            own = -1 if each.own is None else each.own
            described.append((each.prompt_length, len(each.tokens), each.limit, own, row))
        for name, column in zip(PER_TEXT, zip(*described, strict=True), strict=True):
            self._write(name, 0, torch.tensor(column))

    def flush(self) -> None:
        """Before a note says that these states are written."""
        self.stream.flush()
        os.fsync(self.stream.fileno())

    def _write(self, name: str, offset: int, values: Tensor) -> None:
        self.stream.seek(self.spans[name].start + offset)
        self.stream.write(values.contiguous().view(torch.uint8).numpy().data)


@dataclass(frozen=True)
class Recording:
    layout: Layout
    work: Unfinished

    @contextmanager
    def writer(self, capacities: Sequence[int]) -> Iterator[TraceWriter]:
        with self.work.file.open("r+b") as stream:
            yield TraceWriter(stream, self.layout, capacities)

    def noted_texts(self) -> list[Rollout]:
        path = self.work.note("texts")
        with self.reading_note():
            return [Rollout(*each) for each in json.loads(path.read_bytes())] if path else []

    def note_texts(self, texts: Sequence[Rollout]) -> None:
        with self.work.noting("texts") as stream:
            stream.write(json.dumps([[x.tokens, x.prompt_length, x.limit] for x in texts]).encode())

    @contextmanager
    def reading_note(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # a damaged pickle can raise anything
            message = f"The unfinished trace in {self.work.folder} is damaged."
            raise ForgeError(
                "trace-invalid", message, "Remove that folder, and run again."
            ) from None


@contextmanager
def recording(output: Output, layout: Layout, texts: Sequence[Rollout]) -> Iterator[Recording]:
    """`texts` are what is known at the start. Their capacities bound the size of the trace."""
    # One more layer's worth, in float32, is for the note on the layer that was run last.
    tokens = sum(text.capacity for text in texts)
    size = layout.size(tokens) + tokens * layout.hidden_size * 4
    with resumable(output, repr((layout, texts)), size) as work:
        yield Recording(layout, work)
