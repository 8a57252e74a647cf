"""A trace: texts and the target's hidden states on them, in one safetensors file.

Every text has fixed rows, so each layer can be written in place as it is computed, and
read back one text at a time. There are states for every token of a text but the last.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import torch
from msgspec import Meta
from torch import Tensor

from dflash_forge.checkpoint.safetensors import read_safetensors, write_header
from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.core import jsontext
from dflash_forge.core.findings import Finding, ForgeError, listed, too_new, warning
from dflash_forge.core.sampling import GREEDY, Sampling
from dflash_forge.core.typed_json import jsonable
from dflash_forge.core.writing import Output, Unfinished, resumable
from dflash_forge.measure.layout import Runs, first_rows, laid_out, stored_rows
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.reports import StoredMessage
from dflash_forge.measure.texts import TRACE_FORMAT, Source, Text, Texts
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.model import is_finite
from dflash_forge.targets.target import Target
from dflash_forge.targets.tensors import FLOATS, NATIVE, read_rows, read_tensor

VERSION = 3  # written only where texts share rows; otherwise it would equal version 2
_PER_TEXT = ("prompt_lengths", "lengths", "limits", "own", "rows")  # version 1 has the first two
_EXPECTED = "expected"  # one more, which a trace of version 2 may lack
_DTYPE_NAMES = {dtype: name for name, dtype in NATIVE.items()}


def every_layer(depth: int) -> tuple[int, ...]:
    return (*range(depth), NORMED)


class _StoredInfo(msgspec.Struct):
    target: str
    fingerprint: str
    layers: tuple[int, ...]
    prompts: list[Prompt]
    max_new_tokens: int
    thinking: bool
    source: Source = "target"
    sampling: Sampling = GREEDY
    reasoning_effort: str | None = None
    samples: tuple[str, ...] = ()
    loaded: bool = False


@dataclass(frozen=True)
class TraceInfo:
    """All that a trace holds but the states."""

    target: str
    fingerprint: str  # of the target's weights
    layers: tuple[int, ...]  # zero-based and raw, or NORMED
    texts: Texts
    samples: tuple[str, ...] = field(default=(), kw_only=True)  # see Target.samples
    loaded: bool = field(default=False, kw_only=True)  # the target was a model in memory

    @classmethod
    def read(cls, value: Any, sequences: Sequence[tuple[Any, ...]]) -> TraceInfo | None:
        """`sequences` hold each Text's fields after its prompt. None if anything is amiss."""
        try:
            stored = msgspec.convert(value, _StoredInfo)
            for prompt in stored.prompts:
                msgspec.convert(prompt.messages, Annotated[list[StoredMessage], Meta(min_length=1)])
        except msgspec.ValidationError:
            return None
        prompts = stored.prompts
        if not 0 < len(prompts) == len(sequences):
            return None
        items = tuple(Text(prompt, *each) for prompt, each in zip(prompts, sequences, strict=True))
        how = stored.max_new_tokens, stored.thinking, stored.sampling, stored.reasoning_effort
        texts = Texts(items, stored.source, *how)
        known = cls(stored.target, stored.fingerprint, stored.layers, texts)
        return replace(known, samples=stored.samples, loaded=stored.loaded)

    def to_json(self) -> dict[str, Any]:
        texts = self.texts
        return {
            "target": self.target,
            "fingerprint": self.fingerprint,
            "layers": self.layers,
            "prompts": jsonable(texts.prompts),
            "max_new_tokens": texts.max_new_tokens,
            "thinking": texts.thinking,
            "source": texts.source,
            "sampling": vars(texts.sampling),
            "reasoning_effort": texts.reasoning_effort,
            "samples": self.samples,
            "loaded": self.loaded,
        }


@dataclass(frozen=True)
class Trace(TraceInfo):
    path: Path
    runs: Sequence[Runs]  # of each text's states
    stored: dict[str, Stored]

    @classmethod
    def open(cls, path: Path) -> Trace:
        """Reads the header and the tokens. Call `require_target` before using it."""
        header = read_safetensors(path)
        if header.metadata.get("format") != TRACE_FORMAT:
            raise _invalid(path, "it is some other safetensors file")
        version = header.metadata.get("version", "")
        if version.isdecimal() and (len(version) > 9 or int(version) > VERSION):
            raise too_new(path, "trace", version, VERSION)
        stored = header.tensors
        value = jsontext.parse_json(header.metadata.get("info", "{}"), str(path)).value
        rows, sequences = _read_sequences(stored, version, value)
        info = TraceInfo.read(value, sequences)
        if not info:
            raise _invalid(path, "it is damaged")
        runs = [[range(*span)] for span in pairwise([*rows, stored["tokens"].shape[0]])]
        if version == "3":
            runs = laid_out(info.texts, [len(own) for (own,) in runs])
        if not all(_holds_states(stored, layer, runs[-1][-1].stop) for layer in info.layers):
            raise _invalid(path, "it is damaged")
        return cls(**vars(info), path=path, runs=runs, stored=stored)

    def part(self, *, ladder: bool) -> Trace:
        """The texts of --context's ladder, or the others."""
        kept = [
            at for at, each in enumerate(self.texts.prompts) if (each.rung is not None) == ladder
        ]
        texts = self.texts.with_items(self.texts[at] for at in kept)
        return replace(self, texts=texts, runs=[self.runs[at] for at in kept])

    def hidden(self, index: int, layer: int) -> Tensor:
        """[tokens - 1, hidden] of one text, read from disk in the stored dtype."""
        name = _tensor_name(layer)
        runs = first_rows(self.runs[index], len(self.texts[index].tokens) - 1)
        states = torch.cat([read_rows(self.stored[name], run.start, len(run)) for run in runs])
        if not is_finite(states):
            raise _invalid(self.path, f"it is damaged, with NaN or infinite states in {name}")
        return states

    def features(self, index: int, layers: Sequence[int]) -> Tensor:
        """The input of a drafter's `fc`."""
        return torch.cat([self.hidden(index, layer) for layer in layers], dim=-1)

    def require_layers(self, layers: Iterable[int]) -> None:
        if missing := [_tensor_name(layer) for layer in layers if layer not in self.layers]:
            raise ForgeError(
                "trace-lacks-layer",
                f"{self.path} does not hold {listed(missing, 8)}.",
                "Record every layer with `dflash-forge trace`, without --layers.",
            )

    def require_target(self, target: Target) -> list[Finding]:
        """A loaded model has other names and types than its files, and so another fingerprint."""
        is_same: bool | None = target.fingerprint == self.fingerprint
        if not is_same and (self.loaded or target.facts.model is not None):
            are_sampled = self.samples and target.samples
            is_same = bool({*self.samples} & {*target.samples}) if are_sampled else None
        widths = {self.stored[_tensor_name(layer)].shape[1] for layer in self.layers}
        largest = max(max(text.tokens) for text in self.texts)
        fits = widths <= {target.facts.hidden_size} and largest < target.facts.vocab_size
        if is_same is False or not (is_same or fits):
            raise ForgeError(
                "trace-other-target",
                f"{self.path} was recorded from {self.target}, "
                f"and the weights of {target.facts.name} are not the ones it had.",
                "Pass that model as --target, or record a new trace with `dflash-forge trace`.",
            )
        if not fits:
            raise _invalid(self.path, "its contents do not fit the target that it names")
        message = (
            f"Cannot tell whether {self.path} was recorded from these weights: it names "
            f"{self.target}, and one of the two is quantized, has an adapter, or was not sampled."
        )
        fix = "To have that checked, give the target as it was given for the trace, or record anew."
        return [] if is_same else [warning("trace-target-unknown", message, fix)]


def _read_sequences(
    stored: dict[str, Stored], version: str, info: Any
) -> tuple[list[int], list[tuple[Any, ...]]]:
    """Each text's first row, and its fields. Empty if they do not fit together."""
    names = ("tokens", *(_PER_TEXT[:2] if version == "1" else _PER_TEXT))
    names += (_EXPECTED,) if version != "1" and _EXPECTED in stored else ()
    if any(n not in stored or (stored[n].dtype, len(stored[n].shape)) != ("I64", 1) for n in names):
        return [], []
    tokens, *columns = (read_tensor(stored[name]).tolist() for name in names)
    if len({len(column) for column in columns}) > 1 or min(tokens, default=-1) < 0:
        return [], []
    match version, info:
        case "1", {"max_new_tokens": int(new)} if sum(columns[0]) + new * len(columns[0]) == len(
            tokens
        ):
            # The target wrote each reply, and had room for all of its limit.
            limits = [start + new for start in columns[0]]
            own = [length - start for start, length in zip(*columns, strict=True)]
            columns += [limits, own, [0, *accumulate(limits)][:-1]]
        case _ if version not in ("2", "3"):
            return [], []
    if _EXPECTED not in names:
        columns.append([-1] * len(columns[0]))
    sequences, end = [], 0
    for start, length, limit, own, row, expected in zip(*columns, strict=True):
        fits = end <= row <= len(tokens) - length
        are_counts = all(-1 <= count <= length - start for count in (own, expected))
        if not (fits and 0 < start < length <= limit and are_counts):
            return [], []
        end = row + length
        counts = (None if count < 0 else count for count in (own, expected))
        sequences.append((tokens[row:end], start, limit, *counts))
    return columns[-2], sequences


def _holds_states(stored: dict[str, Stored], layer: int, rows: int) -> bool:
    states = stored.get(_tensor_name(layer))
    return bool(states and states.dtype in FLOATS and states.shape[:-1] == (rows,))


class TraceWriter:
    """Writes a trace in place, with notes from which an interrupted run goes on."""

    def __init__(
        self, work: Unfinished, stream: BinaryIO, info: TraceInfo, width: int, dtype: torch.dtype
    ) -> None:
        self.work, self.stream, self.info, self.width, self.dtype = work, stream, info, width, dtype

    def lay_out(self, texts: Iterable[Text]) -> None:
        """Give each text its rows. What the file holds of the same trace is kept."""
        texts = list(texts)
        self.info = replace(self.info, texts=self.info.texts.with_items(texts))
        self.capacities = [text.capacity for text in texts]
        self.own = [runs[-1] for runs in laid_out(texts, self.capacities)]
        *self.rows, total = accumulate(self.capacities, initial=0)  # of the tokens
        stored = self.own[-1].stop
        tensors = {name: ("I64", [len(self.rows)]) for name in (*_PER_TEXT, _EXPECTED)}
        tensors["tokens"] = ("I64", [total])
        for layer in self.info.layers:
            tensors[_tensor_name(layer)] = (_DTYPE_NAMES[self.dtype], [stored, self.width])
        about = json.dumps(self.info.to_json())
        metadata = {
            "format": TRACE_FORMAT,
            "version": "3" if stored < total else "2",
            "info": about,
        }
        self.spans = write_header(self.stream, tensors, metadata)
        self.stream.truncate(max(span.stop for span in self.spans.values()))

    def write_states(self, index: int, layer: int, position: int, states: Tensor) -> None:
        """`states` [count, hidden] of text `index`, from `position` on."""
        start = position - (self.capacities[index] - len(self.own[index]))  # among its own rows
        if len(own := states[max(-start, 0) :]):
            offset = (self.own[index].start + max(start, 0)) * self.width * self.dtype.itemsize
            self._write(_tensor_name(layer), offset, own.to("cpu", self.dtype))

    def write_texts(self, texts: Iterable[Text]) -> None:
        described = []
        for row, each in zip(self.rows, texts, strict=True):
            self._write("tokens", row * 8, torch.tensor(each.tokens))
            own, expected = (-1 if count is None else count for count in (each.own, each.expected))
            described.append((each.prompt_length, len(each.tokens), each.limit, own, row, expected))
        for name, column in zip((*_PER_TEXT, _EXPECTED), zip(*described, strict=True), strict=True):
            self._write(name, 0, torch.tensor(column))

    def note(self, name: str, value: Any) -> None:
        """The states that it speaks of are on disk first."""
        self.stream.flush()
        os.fsync(self.stream.fileno())
        with self.work.noting(name) as stream:
            torch.save(value, stream)

    def noted(self, name: str) -> Any:
        """What an earlier run noted, or None."""
        try:
            return (path := self.work.note(name)) and torch.load(path, weights_only=True)
        except Exception:  # a damaged pickle can raise anything
            message = f"The unfinished trace in {self.work.folder} is damaged."
            fix = "Remove that folder, and run again."
            raise ForgeError("trace-invalid", message, fix) from None

    def note_texts(self, texts: Iterable[Text]) -> None:
        self.note("texts", [(text.tokens, text.prompt_length, text.limit) for text in texts])

    def noted_texts(self) -> list[Text]:
        pairs = zip(self.info.texts.prompts, self.noted("texts") or (), strict=False)
        return [Text(prompt, *each) for prompt, each in pairs]

    def _write(self, name: str, offset: int, values: Tensor) -> None:
        self.stream.seek(self.spans[name].start + offset)
        self.stream.write(values.contiguous().view(torch.uint8).numpy().data)


@contextmanager
def writing_trace(
    output: Output, info: TraceInfo, width: int, dtype: torch.dtype, made_by: object = None
) -> Iterator[TraceWriter]:
    """`info` has the texts as far as they are known, which bounds the size of the trace.

    `made_by` is all else that decides its content: only the same goes on with unfinished work.
    """
    # One more layer's worth, in float32, is for the note on the layer that was run last.
    size = stored_rows(info.texts) * width * (len(info.layers) * dtype.itemsize + 4)
    job = repr((info, dtype, made_by))
    with resumable(output, job, size) as work, work.file.open("r+b") as stream:
        yield TraceWriter(work, stream, info, width, dtype)


def _tensor_name(layer: int) -> str:
    return "hidden.normed" if layer == NORMED else f"hidden.{layer}"


def _invalid(path: Path, cause: str) -> ForgeError:
    fix = "Record a new one with `dflash-forge trace`."
    return ForgeError("trace-invalid", f"{path} is not a usable trace: {cause}.", fix)
