"""A state dict, bare or among a trainer's other state, as a tensor table. It needs no torch."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.core import files, limits
from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning

Place = tuple[str, ...]  # the keys that lead to a value
T = TypeVar("T")

# By the name that torch and numpy share.
_DTYPES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "uint8": "U8",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_DEPTH = 8
_LONGEST_LIST = limits.DRAFTER_LAYERS
_TRAINING_STATE = re.compile(r"optim|^opt$|^opt_|sched|scaler|(^|_)rng|random_state|param_groups")
_DRAFTER_NORM = re.compile(r"(hidden_norm|context_norm|output_norm_enc)\.weight$")
_USUAL_KEYS = ("draft_state_dict", "model_state_dict", "state_dict", "model", "module")


class Record:
    """Stands in for a class that a pickle names. It keeps the object's state and runs nothing."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def read_state(state: Any, origin: str, file: Path | None = None) -> Checkpoint:
    """No value is read or copied."""
    values = dict(leaves(state, origin))
    tensors = {place: value for place, value in values.items() if is_tensor(value)}
    weights, findings = choose_weights(tensors, origin)
    table = {name: _tensor(name, tensor, origin, file) for name, tensor in weights.items()}
    return Checkpoint(
        origin,
        "pytorch",
        table,
        file.stat().st_size if file else sum(tensor.nbytes for tensor in table.values()),
        files=(file,) if file else (),
        findings=tuple(findings),
        settings={file.name if file else origin: settings_among(values)},
        is_state_dict=values.keys() == {(name,) for name in weights},
    )


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, (np.ndarray, torch.Tensor) if torch else np.ndarray)


def dtype_name(dtype: object, name: str, origin: str) -> str:
    if (known := _DTYPES.get(str(dtype).removeprefix("torch."))) is None:
        message = f"{name} in {origin} is stored as {dtype}, which cannot be read."
        raise ForgeError("dtype-unsupported", message, "Use the unquantized checkpoint.")
    return known


def as_bytes(tensor: Any, span: slice = slice(None)) -> NDArray[np.uint8]:
    """In row-major order. Only `span` leaves the device; on the host, it may be a view."""
    if isinstance(tensor, np.ndarray):
        return tensor.ravel().view(np.uint8)[span]
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    # `.numpy()` would forbid resizing the caller's storage, which is how FSDP frees it.
    return np.from_dlpack(flat.view(sys.modules["torch"].uint8)[span].cpu()).view(np.uint8)


def sharded(name: str, origin: str) -> ForgeError:
    return ForgeError(
        "tensor-sharded",
        f"{name} in {origin} is sharded, and this rank holds only its own part.",
        "Gather a full state dict on every rank, then use it on one. For FSDP, with the names of "
        "torch.distributed.checkpoint.state_dict: "
        "`get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))`",
    )


def _tensor(name: str, tensor: Any, origin: str, file: Path | None) -> Tensor:
    is_meta = False
    if not isinstance(tensor, np.ndarray):
        tensor, torch = _local(name, tensor, origin), sys.modules["torch"]
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or tensor.layout != torch.strided or ((is_meta := tensor.is_meta) and file):
            raise ForgeError(
                "dtype-unsupported",
                f"{name} in {origin} is a sparse, meta or packed tensor, without plain values.",
                "Use a state dict of ordinary tensors.",
            )
    dtype, gather = dtype_name(tensor.dtype, name, origin), partial(as_bytes, tensor)
    shape = tuple(tensor.shape)
    return Tensor(name, dtype, shape, file, 0, tensor.nbytes, None if is_meta else gather)


def _local(name: str, tensor: Any, origin: str) -> Any:
    """Never gathered here: a collective would hang a job in which one rank calls alone."""
    if not type(tensor).__module__.startswith("torch.distributed"):
        return tensor
    if hasattr(tensor, "to_local") and not any(each.is_partial() for each in tensor.placements):
        local = tensor.detach().to_local()
        if local.shape == tensor.shape:
            return local
    raise sharded(name, origin)


def is_training_state(place: Place) -> bool:
    return any(map(_TRAINING_STATE.search, place[:-1]))


def leaves(saved: Any, origin: str) -> Iterator[tuple[Place, Any]]:
    """Every value that is no container, and every short list of plain values."""
    pending: list[tuple[Place, Any]] = [((), saved)]
    seen = 0
    while pending:
        place, value = pending.pop()
        if isinstance(value, Record):
            value = value.state if isinstance(value.state, dict) else {}
        if isinstance(value, Namespace | SimpleNamespace):
            value = vars(value)
        if isinstance(value, list | tuple):
            if len(value) > _LONGEST_LIST and _are_plain(value[:_LONGEST_LIST]):
                continue  # a history of losses, or a random state
            if not _are_plain(value):
                value = dict(enumerate(value))
        if not isinstance(value, Mapping):
            yield place, value
        elif len(place) < _DEPTH:
            # A few bytes of pickle can hold a container inside itself.
            if (seen := seen + len(value)) > limits.PICKLE_ENTRIES:
                raise files.past_limit(f"{origin} has over {limits.PICKLE_ENTRIES:,} entries.")
            named = [item for item in value.items() if isinstance(item[0], str | int)]
            pending += [((*place, str(key)), inner) for key, inner in reversed(named)]


def settings_among(values: Mapping[Place, Any]) -> dict[str, Any]:
    """The numbers, words and short lists, nested as they were saved."""
    tree: dict[str, Any] = {}
    for place, value in values.items():
        if place and _is_setting(value) and not is_training_state(place):
            section = tree
            for key in place[:-1]:
                if not isinstance(section.get(key), dict):
                    section[key] = {}
                section = section[key]
            section[place[-1]] = list(value) if isinstance(value, tuple) else value
    return tree


def choose_weights(tensors: Mapping[Place, T], origin: str) -> tuple[dict[str, T], list[Finding]]:
    """The state dict that holds the drafter, or else the largest one."""
    groups: dict[Place, dict[str, T]] = {}
    for place, tensor in tensors.items():
        if place and not is_training_state(place):
            groups.setdefault(place[:-1], {})[place[-1]] = tensor
    if not groups:
        raise ForgeError(
            "checkpoint-not-found",
            f"{origin} holds no model weights" + (", only training state." if tensors else "."),
            "Give the model's state dict, or the file or folder that holds it.",
        )
    drafters = [key for key, names in groups.items() if any(map(_DRAFTER_NORM.search, names))]
    chosen = _among(drafters, origin) if drafters else max(groups, key=lambda k: len(groups[k]))
    findings = []
    if rivals := [_dotted(key) for key in drafters if key != chosen]:
        message = f"{origin} holds several drafters. {_dotted(chosen)} is used, not {rivals[0]}."
        findings.append(warning("drafter-chosen", message, "To use another, save it by itself."))
    others = [place for place in tensors if place and place[:-1] != chosen]
    if others:
        names = listed(sorted({place[0] for place in others}))
        message = f"{len(others):,} tensor(s) beside the weights are left out, under: {names}."
        findings.append(info("tensor-training-only", message))
    return groups[chosen], findings


def _among(drafters: list[Place], origin: str) -> Place:
    usual = [key for key in drafters if not key or key[0] in _USUAL_KEYS]
    if len(candidates := usual or drafters) > 1:
        raise ForgeError(
            "checkpoint-ambiguous",
            f"{origin} holds several drafters: {listed([_dotted(key) for key in candidates])}.",
            "Save the one that you mean by itself.",
        )
    return candidates[0]


def _dotted(place: Place) -> str:
    return ".".join(place) or "the top level"


def _are_plain(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float | str) for value in values)


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _LONGEST_LIST and _are_plain(value)
    return value is None or isinstance(value, int | float | str)
