"""Tensor names, with what wrappers and trainers add to them taken off."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dflash_forge.checkpoint.table import Tensor
from dflash_forge.findings import ForgeError

_WRAPPERS = re.compile(r"(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES = re.compile(r"^(?:(?:module|model|draft_model|drafter|draft)\.)+")
_LAYER = re.compile(r"(?<![^.])(layers|blocks|blk|h|experts)\.([0-9]{1,9})(?=\.)")
# TorchSpec's names, which its own exporter changes in the same way.
_TRAINER_NAMES = {"context_proj": "fc", "context_norm": "hidden_norm", "final_norm": "norm"}


def by_normal_name(tensors: Sequence[Tensor], origin: str) -> dict[str, Tensor]:
    names = [_PREFIXES.sub("", _WRAPPERS.sub("", tensor.stored_name)) for tensor in tensors]
    names = _without_trainer_names(names)
    prefix = _drafter_prefix(names)
    table: dict[str, Tensor] = {}
    for name, tensor in zip(names, tensors, strict=True):
        # z-lab's class holds the codebooks as embeddings, so saving it adds `.weight`.
        name = name.removeprefix(prefix).replace("_codebook.weight", "_codebook")
        if name in table:
            raise ForgeError(
                "tensor-contradiction",
                f"{origin} holds {name} twice, "
                f"as {table[name].stored_name} and {tensor.stored_name}.",
                "Save the drafter's own weights alone, once.",
            )
        table[name] = tensor
    return table


def fold_layers(tensors: dict[str, Tensor]) -> list[tuple[str, int, Tensor]]:
    """Merge tensors that differ only in layer number: (name, how many, one of them)."""
    groups: dict[tuple[str, str, tuple[int, ...]], list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault((_LAYER.sub(r"\1.*", name), tensor.dtype, tensor.shape), []).append(name)
    return [
        (_folded_name(pattern, names), len(names), tensors[names[0]])
        for (pattern, _, _), names in sorted(groups.items())
    ]


def _folded_name(pattern: str, names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    for column in zip(*(_LAYER.findall(name) for name in names), strict=False):
        numbers = sorted({int(number) for _, number in column})
        unbroken = len(numbers) > 1 and numbers[-1] - numbers[0] + 1 == len(numbers)
        label = f"{numbers[0]}-{numbers[-1]}" if unbroken else ",".join(map(str, numbers))
        pattern = pattern.replace("*", f"{{{label}}}", 1)
    return pattern


def trainer_names(tensors: dict[str, Tensor]) -> dict[str, str]:
    """The modules that are stored under a trainer's name, with the name that engines expect."""
    return {
        theirs: ours
        for theirs, ours in _TRAINER_NAMES.items()
        if any(
            n.startswith(f"{ours}.") and f"{theirs}." in t.stored_name for n, t in tensors.items()
        )
    }


def _without_trainer_names(names: list[str]) -> list[str]:
    parts = [name.partition(".") for name in names]
    modules = {module for module, _, _ in parts}
    if "context_proj" not in modules or modules & set(_TRAINER_NAMES.values()):
        return names
    return [_TRAINER_NAMES.get(module, module) + dot + rest for module, dot, rest in parts]


def _drafter_prefix(names: list[str]) -> str:
    """Any other prefix, found by what stands before the drafter's `fc` and `hidden_norm`."""
    norms = {
        n.removesuffix("hidden_norm.weight") for n in names if n.endswith("hidden_norm.weight")
    }
    prefixes = {name.rpartition("fc.")[0] for name in names if "fc." in name} & norms
    return prefixes.pop() if len(prefixes) == 1 else ""
