"""A file that torch.save wrote, as a tensor table."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch

from dflash_forge.checkpoint.header import Header
from dflash_forge.checkpoint.pickles import loader
from dflash_forge.checkpoint.pickles.contents import choose_weights, leaves, settings_among
from dflash_forge.checkpoint.table import Tensor
from dflash_forge.core.findings import ForgeError


def read_saved(path: Path) -> Header:
    values = dict(leaves(loader.load_file(path), str(path)))
    tensors = {place: value for place, value in values.items() if isinstance(value, torch.Tensor)}
    weights, findings = choose_weights(tensors, str(path))
    table = [_tensor(name, tensor, path) for name, tensor in weights.items()]
    settings = {path.name: settings_among(values)}
    is_bare = values.keys() == {(name,) for name in weights}
    return Header(table, {}, path.stat().st_size, "pytorch", settings, tuple(findings), is_bare)


def read_settings(path: Path) -> dict[str, Any]:
    return settings_among(dict(leaves(loader.load_file(path), str(path))))


def _tensor(name: str, tensor: torch.Tensor, path: Path) -> Tensor:
    if not loader.holds_values(tensor):
        raise ForgeError(
            "dtype-unsupported",
            f"{name} in {path} is a sparse, meta or sharded tensor, without all of its values.",
            "Save a full state dict, or use torch.distributed.checkpoint.",
        )
    dtype = loader.dtype_name(tensor.dtype, name, str(path))
    gather = partial(loader.as_bytes, tensor)
    return Tensor(name, dtype, tuple(tensor.shape), path, 0, tensor.nbytes, gather)
