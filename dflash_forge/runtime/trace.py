"""A trace: the target's greedy text and hidden states, in one safetensors file.

Every sequence has a fixed run of rows (its prompt plus the token limit), so each layer can be
written in place as it is computed, and read back one sequence at a time.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from dflash_forge.acceptance.prompts import Prompt
from dflash_forge.checkpoint.header import read_file_header, write_header
from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.findings import ForgeError, too_new
from dflash_forge.io import files, jsontext
from dflash_forge.io.writing import FileKind, Output
from dflash_forge.runtime.target import NORMED
from dflash_forge.runtime.target_files import TargetFiles
from dflash_forge.runtime.tensors import FLOATS, NATIVE, read_rows, read_tensor

FORMAT, VERSION = "dflash-forge-trace", 1
_DTYPE_NAMES = {dtype: name for name, dtype in NATIVE.items()}


@dataclass(frozen=True)
class TraceInfo:
    target: str
    fingerprint: str  # TargetFiles.fingerprint
    layers: tuple[int, ...]  # zero-based and raw, or NORMED
    prompts: tuple[Prompt, ...]
    max_new_tokens: int
    thinking: bool = False


@dataclass(frozen=True)
class Rollout:
    """One prompt and the target's reply. Hidden states exist for every token but the last."""

    tokens: list[int]
    prompt_length: int
    limit: int  # the length at which decoding would have stopped
    row: int  # its first, in the file


class TraceWriter:
    def __init__(
        self,
        stream: BinaryIO,
        info: TraceInfo,
        prompt_lengths: Sequence[int],
        hidden_size: int,
        dtype: torch.dtype,
    ) -> None:
        self.stream, self.dtype, self.row_bytes = stream, dtype, hidden_size * dtype.itemsize
        self.rows = list(accumulate((n + info.max_new_tokens for n in prompt_lengths), initial=0))
        count, total = len(prompt_lengths), self.rows[-1]
        tensors = {name: ("I64", [count]) for name in ("prompt_lengths", "lengths")}
        tensors["tokens"] = ("I64", [total])
        for layer in info.layers:
            tensors[_name(layer)] = (_DTYPE_NAMES[dtype], [total, hidden_size])
        self.spans = write_header(stream, tensors, _metadata(info))
        stream.truncate(max(span.stop for span in self.spans.values()))
        self._write("prompt_lengths", 0, torch.tensor(prompt_lengths))

    def write_hidden(self, index: int, layer: int, position: int, states: Tensor) -> None:
        """`states` [count, hidden] of sequence `index`, from `position` on."""
        offset = (self.rows[index] + position) * self.row_bytes
        self._write(_name(layer), offset, states.to(self.dtype))

    def write_tokens(self, index: int, tokens: Sequence[int]) -> None:
        """The prompt and the reply."""
        self._write("tokens", self.rows[index] * 8, torch.tensor(tokens))
        self._write("lengths", index * 8, torch.tensor([len(tokens)]))

    def _write(self, name: str, offset: int, values: Tensor) -> None:
        self.stream.seek(self.spans[name].start + offset)
        self.stream.write(values.cpu().contiguous().view(torch.uint8).numpy().data)


def _is_trace(path: Path) -> bool:
    try:
        return read_file_header(path).metadata.get("format") == FORMAT
    except ForgeError:
        return False


def trace_output(path: files.PathLike, *, force: bool = False) -> Output:
    return Output(files.as_path(path), FileKind("a trace", _is_trace), force=force)


@contextmanager
def write_trace(
    output: Output,
    info: TraceInfo,
    prompt_lengths: Sequence[int],
    hidden_size: int,
    dtype: torch.dtype,
) -> Iterator[TraceWriter]:
    with output.staged() as temporary, temporary.open("wb") as stream:
        yield TraceWriter(stream, info, prompt_lengths, hidden_size, dtype)


@dataclass(frozen=True)
class Trace:
    path: Path
    info: TraceInfo
    rollouts: tuple[Rollout, ...]
    stored: dict[str, Stored]

    def hidden(self, index: int, layer: int) -> Tensor:
        """[tokens - 1, hidden] of one sequence, read from disk in the stored dtype."""
        rollout = self.rollouts[index]
        return read_rows(self.stored[_name(layer)], rollout.row, len(rollout.tokens) - 1)

    def features(self, index: int, layers: Sequence[int]) -> Tensor:
        """The input of a drafter's `fc`."""
        return torch.cat([self.hidden(index, layer) for layer in layers], dim=-1)

    def require_layers(self, layers: Sequence[int]) -> None:
        if missing := [_name(layer) for layer in layers if layer not in self.info.layers]:
            raise ForgeError(
                "trace-lacks-layer",
                f"{self.path} does not hold {', '.join(missing)}.",
                "Record a trace of every layer with --save-trace.",
            )

    def require_target(self, target: TargetFiles) -> None:
        if target.fingerprint != self.info.fingerprint:
            raise ForgeError(
                "trace-other-target",
                f"{self.path} was recorded from {self.info.target}, "
                f"and the weights of {target.facts.name} are not the ones it had.",
                "Pass that model as --target, or record a new trace with --save-trace.",
            )
        widths = {self.stored[_name(layer)].shape[1] for layer in self.info.layers}
        largest = max(max(rollout.tokens) for rollout in self.rollouts)
        if widths - {target.facts.hidden_size} or largest >= target.facts.vocab_size:
            raise _invalid(self.path, "its contents do not fit the target that it names")


def open_trace(path: Path) -> Trace:
    """Reads the header and the tokens. Call `require_target` before using it."""
    header = read_file_header(path)
    if header.metadata.get("format") != FORMAT:
        raise _invalid(path, "it is some other safetensors file")
    version = header.metadata.get("version", "")
    if version.isdecimal() and (len(version) > 9 or int(version) > VERSION):
        raise too_new(path, "trace", version, VERSION)
    stored = {tensor.stored_name: tensor for tensor in header.tensors}
    info = _read_info(jsontext.parse_json(header.metadata.get("info", "{}"), str(path)).value)
    rollouts = info and version == str(VERSION) and _read_rollouts(info, stored)
    if not info or not rollouts:
        raise _invalid(path, "it is damaged")
    return Trace(path, info, rollouts, stored)


def _metadata(info: TraceInfo) -> dict[str, Any]:
    prompts = [{"kind": prompt.kind, "messages": prompt.messages} for prompt in info.prompts]
    described = json.dumps({**vars(info), "prompts": prompts})
    return {"format": FORMAT, "version": str(VERSION), "info": described}


def _read_info(value: Any) -> TraceInfo | None:
    match value:
        case {
            "target": str(target),
            "fingerprint": str(fingerprint),
            "layers": list(layers),
            "prompts": list(entries),
            "max_new_tokens": int(new_tokens),
            "thinking": bool(thinking),
        } if all(isinstance(layer, int) for layer in layers):
            prompts = tuple(filter(None, map(_read_prompt, entries)))
            if len(prompts) == len(entries):
                return TraceInfo(target, fingerprint, tuple(layers), prompts, new_tokens, thinking)
    return None


def _read_prompt(value: Any) -> Prompt | None:
    match value:
        case {"kind": str(kind), "messages": [*_, {"content": str()}] as messages}:
            return Prompt(tuple(messages), kind)
    return None


def _read_rollouts(info: TraceInfo, stored: dict[str, Stored]) -> tuple[Rollout, ...] | None:
    names = ("prompt_lengths", "lengths", "tokens")
    if any(n not in stored or (stored[n].dtype, len(stored[n].shape)) != ("I64", 1) for n in names):
        return None
    starts, lengths, tokens = (read_tensor(stored[name]).tolist() for name in names)
    if not len(starts) == len(lengths) == len(info.prompts) or min(tokens, default=-1) < 0:
        return None
    for layer in info.layers:
        states = stored.get(_name(layer))
        if not states or states.dtype not in FLOATS or states.shape[:-1] != (len(tokens),):
            return None
    rollouts, row = [], 0
    for start, length in zip(starts, lengths, strict=True):
        limit = start + info.max_new_tokens
        if not 0 < start < length <= limit:
            return None
        rollouts.append(Rollout(tokens[row : row + length], start, limit, row))
        row += limit
    return tuple(rollouts) if row == len(tokens) else None


def _name(layer: int) -> str:
    return "hidden.normed" if layer == NORMED else f"hidden.{layer}"


def _invalid(path: Path, cause: str) -> ForgeError:
    return ForgeError(
        "trace-invalid", f"{path} is not a usable trace: {cause}.", "Record one with --save-trace."
    )
