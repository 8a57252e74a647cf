"""Telling a drafter in a layout that is not known here from a damaged one, or from a target."""

from __future__ import annotations

import re
from collections.abc import Iterable, Set

from dflash_forge.checkpoint.anatomy import PARTS, Anatomy
from dflash_forge.checkpoint.names import gguf_name
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core.findings import listed, warning
from dflash_forge.drafters.variant import Variant

UNFAMILIAR = Variant(
    name="unfamiliar",
    title="a drafter in a layout that dflash-forge does not know",
    signature=r"(?!)",  # it is never picked by a tensor's name
    order=25,
    read_shapes=lambda _, variant: Anatomy(variant),
)

_LAYER = re.compile(r"^(?:layers|blk)\.([0-9]{1,9})\.")
_DEEPEST_DRAFTER = 12
_NOT_A_DRAFTER = re.compile(r"vis(ion|ual)|audio|multi_modal|per_layer|mtp\.|eh_proj")
_TOKEN_TABLE = re.compile(r"embed|embd|head|wte")


def is_laid_out_otherwise(names: Set[str], absent: str | None) -> bool:
    """A lost shard takes tensors away, but brings no new ones and does not hit all layers alike."""
    foreign = _foreign(names)
    if absent is None:  # the shapes contradict each other
        return bool(foreign)
    layers = _layers(names)
    if layers != set(range(len(layers))):
        return False
    if not _LAYER.match(absent):
        return any(not _LAYER.match(name) for name in foreign)
    if not layers:  # they may be there under another name
        return bool(foreign)
    if any(_module(name) == _module(absent) for name in names):
        return False
    return len(layers) > 1 or any(map(_LAYER.match, foreign))


def has_drafter_outline(checkpoint: Checkpoint) -> bool:
    """A few layers, and beside them a matrix that takes several hidden states at once."""
    tensors = checkpoint.tensors
    if not 0 < len(_layers(tensors)) <= _DEEPEST_DRAFTER or any(
        map(_NOT_A_DRAFTER.search, tensors)
    ):
        return False
    widths = {t.shape[0] for name, t in tensors.items() if len(t.shape) == 1 and _LAYER.match(name)}
    matrices = [
        tensor.shape
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and not _LAYER.match(name) and not _TOKEN_TABLE.search(name)
    ]
    return any(
        rows in widths and 0 < rows < inputs and inputs % rows == 0 for rows, inputs in matrices
    )


def unfamiliar_layout(
    nearest: Variant, checkpoint: Checkpoint, names: Set[str], absent: str | None
) -> Anatomy:
    foreign = _foreign(names)
    like = "" if nearest is UNFAMILIAR else f", as in {nearest.title}"
    sentences = [f"Recognised in {checkpoint.source}{like}: {_modules(names - foreign)}."]
    if foreign:
        sentences.append(f"Not recognised: {_modules(foreign)}.")
    if absent:
        sentences.append(f"Expected, and absent: {_LAYER.sub('layers.*.', absent)}.")
    finding = warning(
        "layout-unfamiliar",
        " ".join([*sentences, "Its shapes are unchecked."]),
        "Keep the config that its trainer wrote, and measure the server with `dflash-forge probe`.",
    )
    return Anatomy(UNFAMILIAR.name, unexplained=tuple(sorted(foreign)), findings=(finding,))


def _layers(names: Iterable[str]) -> set[int]:
    return {int(match[1]) for name in names if (match := _LAYER.match(name))}


def _module(name: str) -> str:
    """Without the layer's number, and without the part that a linear layer stores."""
    stem, _, part = name.rpartition(".")
    return _LAYER.sub("layers.*.", stem if part in (*PARTS, "bias") else name)


def _foreign(names: Iterable[str]) -> set[str]:
    """The tensors that no member of the DFlash family has. GGUF has a name for all others."""

    def is_known(name: str) -> bool:
        module = _module(name).replace("*", "0")
        return name == "t2d" or bool(gguf_name(module) or gguf_name(f"{module}.weight"))

    return {name for name in names if not is_known(name)}


def _modules(names: Iterable[str]) -> str:
    return listed(sorted(set(map(_module, names))), 8) or "nothing"
