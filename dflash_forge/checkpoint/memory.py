"""A state dict or a torch module in place of a path. Neither is changed, and no value is read."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import replace
from typing import Any

from dflash_forge.checkpoint.table import Checkpoint, assemble
from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError

# Or a torch module, or a config of transformers'. Neither library is imported to name them.
Source = files.PathLike | Mapping[str, Any] | Any

MODULE, STATE_DICT, CONFIG = "<module>", "<state_dict>", "<config>"
_FLAT = "_flat_param"  # FSDP's first version keeps each unit's parameters in this one
_ADAPTER = re.compile(r"(?!target\.).*\.(base_layer|lora_[AB])\.")


def name_of(source: Source) -> str:
    """A path as it was given, and else the kind of object, which `files.is_in_memory` knows."""
    if hasattr(source, "named_modules"):
        return MODULE
    if isinstance(source, Mapping):
        from dflash_forge.checkpoint.state import is_tensor, leaves  # it loads numpy

        has_tensors = any(is_tensor(value) for _, value in leaves(source, STATE_DICT))
        return STATE_DICT if has_tensors or not source else CONFIG
    return CONFIG if hasattr(source, "to_json_string") else files.path_text(source)


def several(given: Any) -> list[Any]:
    """Of an argument that takes none, one or a list. A path or a state dict is one."""
    if isinstance(given, Sequence | Set | ValuesView | Iterator) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def read_memory(source: Any) -> Checkpoint:
    from dflash_forge.checkpoint.state import read_state

    if (name := name_of(source)) == CONFIG:
        message = "What was given as the weights holds no tensor, so it may be a config."
        fix = "Pass a state dict or a module as the weights, and the config as `config`."
        raise ForgeError("checkpoint-not-found", message, fix)
    checkpoint = assemble(name, [read_state(_state_of(source) if name == MODULE else source, name)])
    if adapted := next(filter(_ADAPTER.match, checkpoint.tensors), None):
        raise ForgeError(
            "checkpoint-unrecognised",
            f"{name} holds an adapter that is not merged into the weights, as in {adapted}.",
            "Merge a copy first: `copy.deepcopy(model).merge_and_unload()`",
        )
    return replace(checkpoint, format="memory", opening=object())


def _state_of(module: Any) -> Mapping[str, Any]:
    """Under FSDP, `state_dict()` gathers or reshards, which hangs unless every rank calls it."""
    from dflash_forge.checkpoint.state import sharded

    parts = dict(module.named_modules(remove_duplicate=False))
    for name, part in parts.items():
        # FSDP and DeepSpeed leave a flat piece of a matrix in its place.
        weight = dict(part.named_parameters(recurse=False)).get("weight")
        if hasattr(part, "in_features") and weight is not None and weight.ndim == 1:
            raise sharded(f"{name}.weight", MODULE)
    classes = {kind for part in parts.values() for kind in type(part).__mro__}
    if not any(kind.__module__.startswith("torch.distributed.fsdp") for kind in classes):
        return dict(module.state_dict())
    return {
        f"{name}.{key}".lstrip("."): tensor
        for name, part in parts.items()
        for key, tensor in _own_tensors(name, part)
    }


def _own_tensors(name: str, part: Any) -> Iterator[tuple[str, Any]]:
    from dflash_forge.checkpoint.state import sharded

    for key, tensor in (part._parameters | part._buffers).items():
        if key == _FLAT:
            if tensor.numel() != sum(tensor._numels):
                raise sharded(f"{name}.{key}", MODULE)
            pieces = zip(tensor.detach().split(tensor._numels), tensor._shapes, strict=True)
            yield from zip(tensor._fqns, (each.view(shape) for each, shape in pieces), strict=True)
        elif tensor is not None and key not in part._non_persistent_buffers_set:
            yield key, tensor
