"""A trace: texts and the target's hidden states on them, in one safetensors file.

Every text has a fixed run of rows, so each layer can be written in place as it is computed, and
read back one text at a time. docs/trace.md describes the format.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dflash_forge.checkpoint.header import read_file_header
from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.core import files, jsontext
from dflash_forge.core.findings import ForgeError, listed
from dflash_forge.core.sampling import GREEDY, Sampling
from dflash_forge.core.writing import FileKind, Output
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.rollouts import Authorship, Rollout
from dflash_forge.targets.model import NORMED
from dflash_forge.targets.target_files import TargetFiles
from dflash_forge.targets.tensors import FLOATS, read_rows, read_tensor

FORMAT, VERSION = "dflash-forge-trace", 2
PER_TEXT = ("prompt_lengths", "lengths", "limits", "own", "rows")  # version 1 has the first two
_RECORD_AGAIN = "Record a new one with `dflash-forge trace`."


@dataclass(frozen=True)
class TraceInfo:
    target: str
    fingerprint: str  # TargetFiles.fingerprint
    layers: tuple[int, ...]  # zero-based and raw, or NORMED
    prompts: tuple[Prompt, ...]
    max_new_tokens: int
    thinking: bool = False
    source: str = "target"  # of the replies: "target", "server" or "text"
    sampling: Sampling = GREEDY


@dataclass(frozen=True)
class Trace:
    path: Path
    info: TraceInfo
    rollouts: tuple[Rollout, ...]
    stored: dict[str, Stored]

    @property
    def authorship(self) -> Authorship:
        return Authorship.of(self.info.source, self.info.sampling, self.rollouts)

    @property
    def new_tokens(self) -> int:
        """The token limit of its replies."""
        return max(text.limit - text.prompt_length for text in self.rollouts)

    def hidden(self, index: int, layer: int) -> Tensor:
        """[tokens - 1, hidden] of one text, read from disk in the stored dtype."""
        rollout, name = self.rollouts[index], tensor_name(layer)
        states = read_rows(self.stored[name], rollout.row, len(rollout.tokens) - 1)
        if not is_finite(states):
            raise _invalid(self.path, f"it is damaged, with NaN or infinite states in {name}")
        return states

    def features(self, index: int, layers: Sequence[int]) -> Tensor:
        """The input of a drafter's `fc`."""
        return torch.cat([self.hidden(index, layer) for layer in layers], dim=-1)

    def require_layers(self, layers: Sequence[int]) -> None:
        if missing := [tensor_name(layer) for layer in layers if layer not in self.info.layers]:
            raise ForgeError(
                "trace-lacks-layer",
                f"{self.path} does not hold {listed(missing, 8)}.",
                "Record every layer with `dflash-forge trace`, without --layers.",
            )

    def require_target(self, target: TargetFiles) -> None:
        if target.fingerprint != self.info.fingerprint:
            raise ForgeError(
                "trace-other-target",
                f"{self.path} was recorded from {self.info.target}, "
                f"and the weights of {target.facts.name} are not the ones it had.",
                "Pass that model as --target, or record a new trace with `dflash-forge trace`.",
            )
        widths = {self.stored[tensor_name(layer)].shape[1] for layer in self.info.layers}
        largest = max(max(rollout.tokens) for rollout in self.rollouts)
        if widths - {target.facts.hidden_size} or largest >= target.facts.vocab_size:
            raise _invalid(self.path, "its contents do not fit the target that it names")


def is_finite(states: Tensor) -> bool:
    return not states.numel() or all(map(torch.isfinite, states.aminmax()))


def trace_output(path: files.PathLike, *, force: bool = False) -> Output:
    return Output(files.as_path(path), FileKind("a trace", _is_trace), force=force)


def _is_trace(path: Path) -> bool:
    try:
        return read_file_header(path).metadata.get("format") == FORMAT
    except ForgeError:
        return False


def open_trace(path: Path) -> Trace:
    """Reads the header and the tokens. Call `require_target` before using it."""
    header = read_file_header(path)
    if header.metadata.get("format") != FORMAT:
        raise _invalid(path, "it is some other safetensors file")
    version = header.metadata.get("version", "")
    if version.isdecimal() and (len(version) > 9 or int(version) > VERSION):
        raise ForgeError(
            "format-too-new",
            f"{path} is a version {version} trace; this release reads up to version {VERSION}.",
            "Upgrade dflash-forge, or record a new trace with `dflash-forge trace`.",
        )
    stored = {tensor.stored_name: tensor for tensor in header.tensors}
    info = read_info(jsontext.parse_json(header.metadata.get("info", "{}"), str(path)).value)
    rollouts = info and version in ("1", "2") and _read_rollouts(info, stored, version)
    if not info or not rollouts:
        raise _invalid(path, "it is damaged")
    return Trace(path, info, rollouts, stored)


def metadata(info: TraceInfo) -> dict[str, Any]:
    return {"format": FORMAT, "version": str(VERSION), "info": json.dumps(write_info(info))}


def write_info(info: TraceInfo) -> dict[str, Any]:
    prompts = [{"kind": prompt.kind, "messages": prompt.messages} for prompt in info.prompts]
    return {**vars(info), "prompts": prompts, "sampling": vars(info.sampling)}


def read_info(value: Any) -> TraceInfo | None:
    match (
        {"source": "target", "sampling": vars(GREEDY), **value} if isinstance(value, dict) else None
    ):
        case {
            "target": str(target),
            "fingerprint": str(fingerprint),
            "layers": list(layers),
            "prompts": list(entries),
            "max_new_tokens": int(new),
            "thinking": bool(thinking),
            "source": "target" | "server" | "text" as source,
            "sampling": {
                "temperature": float(temperature),
                "top_p": float(top_p),
                "top_k": int(top_k),
                "seed": int(seed),
            },
        } if all(isinstance(layer, int) for layer in layers):
            prompts = tuple(filter(None, map(_read_prompt, entries)))
            if len(prompts) == len(entries):
                how = thinking, source, Sampling(temperature, top_p, top_k, seed)
                return TraceInfo(target, fingerprint, tuple(layers), prompts, new, *how)
    return None


def _read_prompt(value: Any) -> Prompt | None:
    match value:
        case {"kind": str(kind), "messages": [*_, {"content": str()}] as messages}:
            return Prompt(tuple(messages), kind)
    return None


def _read_rollouts(
    info: TraceInfo, stored: dict[str, Stored], version: str
) -> tuple[Rollout, ...] | None:
    names = ("tokens", *(PER_TEXT[:2] if version == "1" else PER_TEXT))
    if any(n not in stored or (stored[n].dtype, len(stored[n].shape)) != ("I64", 1) for n in names):
        return None
    tokens, *columns = (read_tensor(stored[name]).tolist() for name in names)
    if {len(column) for column in columns} != {len(info.prompts)} or min(tokens, default=-1) < 0:
        return None
    for layer in info.layers:
        states = stored.get(tensor_name(layer))
        if not states or states.dtype not in FLOATS or states.shape[:-1] != (len(tokens),):
            return None
    if version == "1":  # the target wrote each reply, and had room for all of its limit
        limits = [start + info.max_new_tokens for start in columns[0]]
        *rows, total = accumulate(limits, initial=0)
        if total != len(tokens):
            return None
        columns += [limits, [length - start for start, length in zip(*columns, strict=True)], rows]
    rollouts, end = [], 0
    for start, length, limit, own, row in zip(*columns, strict=True):
        if not (0 < start < length <= limit and -1 <= own <= length - start):
            return None
        if not end <= row <= len(tokens) - length:
            return None
        end = row + length
        rollouts.append(Rollout(tokens[row:end], start, limit, row, None if own < 0 else own))
    return tuple(rollouts)


def tensor_name(layer: int) -> str:
    return "hidden.normed" if layer == NORMED else f"hidden.{layer}"


def _invalid(path: Path, cause: str) -> ForgeError:
    return ForgeError("trace-invalid", f"{path} is not a usable trace: {cause}.", _RECORD_AGAIN)
