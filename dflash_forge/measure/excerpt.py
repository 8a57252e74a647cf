"""Every layer's states for a few texts, written beside a trace that keeps only the taps.

Rival taps need other layers, and all layers of a long text would take too much disk.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from dflash_forge.measure.texts import Text
from dflash_forge.measure.trace import TraceWriter

MOST_TEXTS = 32
MOST_BYTES = 16 << 30  # 25,000 tokens at 27B


def excerpt_of(texts: Iterable[Text], token_bytes: int) -> list[int]:
    """The first texts that fit, in at most a quarter of the free temporary space."""
    room = min(MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4) // token_bytes
    return _first_that_fit(texts, room, MOST_TEXTS)


def _first_that_fit(texts: Iterable[Text], room: int, most: int) -> list[int]:
    chosen: list[int] = []
    for index, text in enumerate(texts):
        if text.capacity <= room and len(chosen) < most:
            chosen.append(index)
            room -= text.capacity
    return chosen


class ExcerptWriter(TraceWriter):
    """Stands in for the writer of the whole trace, and asks for the layers of both."""

    def __init__(self, whole: TraceWriter, excerpt: TraceWriter, indices: list[int]) -> None:
        self.whole, self.excerpt, self.indices = whole, excerpt, indices
        self.info = replace(whole.info, layers=excerpt.info.layers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def lay_out(self, texts: Iterable[Text]) -> None:
        texts = list(texts)
        if len(texts) < len(self.whole.info.texts):  # a server has refused some
            room, most = self.excerpt.info.texts.capacity, len(self.indices)
            self.indices = _first_that_fit(texts, room, most) or [0]
        self.whole.lay_out(texts)
        self.excerpt.lay_out(texts[index] for index in self.indices)

    def write_states(self, index: int, layer: int, position: int, states: Tensor) -> None:
        if layer in self.whole.info.layers:
            self.whole.write_states(index, layer, position, states)
        if index in self.indices:
            self.excerpt.write_states(self.indices.index(index), layer, position, states)

    def write_texts(self, texts: Iterable[Text]) -> None:
        self.whole.write_texts(texts := list(texts))
        self.excerpt.write_texts(texts[index] for index in self.indices)
