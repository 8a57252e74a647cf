"""A checkpoint as its headers describe it: names, types, shapes and where the bytes lie.

z-lab's tensor names are the usual ones. Those of wrappers and trainers are turned into them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dflash_forge.core import files, limits
from dflash_forge.core.findings import Finding, ForgeError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Bytes = NDArray[np.uint8]

MASK_FILE = "mask_embedding.pt"  # beside the weights; it replaces the mask token's row
# From the last to the first, this is the order in which the safetensors library writes them.
DTYPE_BITS = {
    name: bits
    for bits, names in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "C64 F64 I64 U64",
    }.items()
    for name in names.split()
}

_MODELOPT_MODULE = "dflash_module."
_WRAPPERS = re.compile(r"(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES = re.compile(r"^(?:(?:module|model|draft_model|drafter|draft)\.)+")
_HELD_DRAFTER = re.compile(r"(?<![^.])(?:dflash_module|draft_model)\.")
_LAYER = re.compile(r"(?<![^.])(?:layers|blocks|blk|h|experts)\.[0-9]{1,9}\.")
_HEADS_WRAPPER = "logit_head."  # in early DSpark and Domino checkpoints of SpecForge
# TorchSpec's names, which its own exporter changes in the same way.
_TRAINER_NAMES = {"context_proj": "fc", "context_norm": "hidden_norm", "final_norm": "norm"}
# ModelOpt keeps the parts of DSpark's heads at the top.
_FLAT_HEAD_NAMES = {
    **{n: f"markov_head.{n}" for n in ("markov_w1", "markov_w2", "gate_proj", "joint_proj")},
    "confidence_proj": "confidence_head.proj",
}


@dataclass(frozen=True)
class Tensor:
    stored_name: str
    dtype: str  # safetensors spelling: BF16, F32, F8_E4M3, ...
    shape: tuple[int, ...]  # as torch lists it: [out, in]
    file: Path | None  # None for a checkpoint that is on the hub, or only in memory
    offset: int  # from the start of the file, or of what `gather` gives
    nbytes: int
    # Gives some bytes of a tensor that is pickled, sliced or in memory, and so no span of `file`.
    gather: Callable[[slice], Bytes] | None = field(default=None, compare=False, repr=False)

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.nbytes)


@dataclass(frozen=True)
class Checkpoint:
    source: str  # as the user named it, for messages
    format: str  # "safetensors", "gguf", "pytorch" or "memory"; "-distributed" if saved in slices
    tensors: dict[str, Tensor]  # by normalised name; by stored name, from the reader of one file
    size: int  # bytes, over all shards
    metadata: dict[str, Any] = field(default_factory=dict)
    files: tuple[Path, ...] = ()  # weight files, symlinks unresolved; empty for a hub id
    index: Path | None = None  # the shard index, if there is one
    findings: tuple[Finding, ...] = ()  # about where it was read from
    settings: dict[str, Any] = field(default_factory=dict)  # that a trainer saved, by file name
    # By table, where it was compared: whether it equals the target's. A copy may be left out.
    is_copy: dict[str, bool] = field(default_factory=dict)
    is_state_dict: bool = False  # a pickle of the weights alone, with nothing around them
    # Weights in memory change under the same header, so no two openings of them are equal.
    opening: object = None

    @property
    def is_training_format(self) -> bool:
        """An export writes these anew."""
        return self.format not in ("safetensors", "gguf")

    @property
    def is_inside_target(self) -> bool:
        """ModelOpt saves the target, with the drafter as one of its modules."""
        return any(_MODELOPT_MODULE in tensor.stored_name for tensor in self.tensors.values())

    @property
    def folder(self) -> Path | None:
        """Where a config.json for these weights belongs."""
        return self.files[0].parent if self.files else None


class Slice(NamedTuple):
    """The part of a tensor that one rank saved."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    read: Callable[[], Bytes]


def joined(
    name: str, dtype: str, shape: tuple[int, ...], slices: list[Slice], file: Path
) -> Tensor:
    """No value is read until the tensor's are."""
    width = DTYPE_BITS[dtype] // 8

    def gather(span: slice) -> Bytes:
        import numpy as np

        whole = np.zeros((*shape, width), np.uint8)
        for part in (each for each in slices if prod(each.shape)):
            try:
                place = zip(part.corner, part.shape, strict=True)
                where = tuple(slice(at, at + length) for at, length in place)
                whole[where] = part.read().reshape(*part.shape, width)
            except (AttributeError, IndexError, RuntimeError, ValueError):
                raise damaged(file, f"a slice of {name} does not fit") from None
        return whole.ravel()[span]

    return Tensor(name, dtype, shape, file, 0, prod(shape) * width, gather)


def assemble(source: object, parts: Iterable[Checkpoint]) -> Checkpoint:
    """One table under the usual names, from one or more that have the names as stored."""
    held, count = [], 0
    for part in parts:
        held.append(part)
        check_tensor_count(count := count + len(part.tensors), source)
    return replace(
        held[-1],
        source=str(source),
        tensors=by_normal_name([t for part in held for t in part.tensors.values()], str(source)),
        size=sum(part.size for part in held),
        metadata={key: value for part in held for key, value in part.metadata.items()},
        files=tuple(file for part in held for file in part.files),
        findings=tuple(finding for part in held for finding in part.findings),
    )


def by_normal_name(tensors: Sequence[Tensor], origin: str) -> dict[str, Tensor]:
    names = _with_target_marked([_WRAPPERS.sub("", tensor.stored_name) for tensor in tensors])
    names = [_PREFIXES.sub("", name) for name in names]
    prefix = _drafter_prefix(names)
    names = [name.removeprefix(prefix).removeprefix(_HEADS_WRAPPER) for name in names]
    names = _without_trainer_names(names)
    table: dict[str, Tensor] = {}
    for name, tensor in zip(names, tensors, strict=True):
        # z-lab's class holds the codebooks as embeddings, so saving it adds `.weight`.
        name = name.replace("_codebook.weight", "_codebook")
        if name in table:
            raise ForgeError(
                "tensor-contradiction",
                f"{origin} holds {name} twice, "
                f"as {table[name].stored_name} and {tensor.stored_name}.",
                "Save the drafter's own weights alone, once.",
            )
        table[name] = tensor
    return table


def trainer_names(tensors: dict[str, Tensor]) -> dict[str, str]:
    """The modules that are stored under a trainer's name, with the name that engines expect."""
    changed = {n: t.stored_name for n, t in tensors.items() if f".{n}" not in f".{t.stored_name}"}
    return {
        theirs: ours
        for theirs, ours in (_TRAINER_NAMES | _FLAT_HEAD_NAMES).items()
        if any(n.startswith(f"{ours}.") and f"{theirs}." in old for n, old in changed.items())
    }


def _with_target_marked(names: list[str]) -> list[str]:
    """ModelOpt, among others, saves the drafter as one module beside the whole target."""
    outside = {name for name in names if not _HELD_DRAFTER.search(name)}
    # Trained offline, ModelOpt's target has lost its layers.
    is_target = any(map(_LAYER.search, outside)) or any(_MODELOPT_MODULE in n for n in names)
    if len(outside) in (0, len(names)) or not is_target:
        return names
    return [f"target.{n}" if n in outside else _HELD_DRAFTER.split(n)[-1] for n in names]


def _without_trainer_names(names: list[str]) -> list[str]:
    parts = [name.partition(".") for name in names]
    modules = {module for module, _, _ in parts}
    usual: dict[str, str] = {}
    if "context_proj" in modules and not modules & set(_TRAINER_NAMES.values()):
        usual |= _TRAINER_NAMES
    if "markov_w1" in modules:
        usual |= _FLAT_HEAD_NAMES
    return [usual.get(module, module) + dot + rest for module, dot, rest in parts]


def _drafter_prefix(names: list[str]) -> str:
    """Any other prefix, found by what stands before the drafter's `fc` and `hidden_norm`."""
    norms = {
        n.removesuffix("hidden_norm.weight") for n in names if n.endswith("hidden_norm.weight")
    }
    prefixes = {name.rpartition("fc.")[0] for name in names if "fc." in name} & norms
    return prefixes.pop() if len(prefixes) == 1 else ""


def check_tensor_count(count: int, origin: object) -> None:
    if count > limits.TENSORS:
        raise files.past_limit(f"{origin} lists more than {limits.TENSORS:,} tensors.")


def damaged(origin: object, cause: str) -> ForgeError:
    message = f"{origin} is damaged: {cause}."
    return ForgeError("checkpoint-malformed", message, "Download, copy or save it again.")


def truncated(origin: object, cause: str) -> ForgeError:
    fix = "If it is still being written, wait. Otherwise resume the download, or copy it again."
    return ForgeError("checkpoint-truncated", f"{origin} is truncated: {cause}.", fix)
