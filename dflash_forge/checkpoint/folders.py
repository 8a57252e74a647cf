"""Which file of a folder holds the weights, among all else that a trainer leaves there."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from dflash_forge.checkpoint.rank_shards import RANK_SHARD
from dflash_forge.checkpoint.shards import INDEX_SUFFIX
from dflash_forge.core.findings import ForgeError, listed

# The names that engines look for, in the order that they prefer.
STANDARD_NAMES = ("model.safetensors", "model.safetensors" + INDEX_SUFFIX)
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar")
DISTRIBUTED_INDEX = ".metadata"
SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.safetensors|\.bin)")

_SPECFORGE_STATE = "training_state.pt"  # it holds the weights, if nothing beside it does
_NOT_WEIGHTS = (
    *(".", "optim", "scheduler", "lr_scheduler", "scaler", "training_", "rng", "random_states"),
    *("mask_embedding", "dflash_meta", "dspark_meta", "modelopt_state", "d2t", "t2d"),
)
_BY_PREFERENCE = (
    *(".safetensors" + INDEX_SUFFIX, ".safetensors", ".gguf"),
    *(".bin" + INDEX_SUFFIX, PICKLE_SUFFIXES),
)
# Where NeMo Automodel, TorchSpec and accelerate put the model within one step's folder.
_MODEL_FOLDERS = ("model/consolidated", "model", "pytorch_model_fsdp_0")


def weights_in(folder: Path) -> Path:
    place = model_folder(folder)
    if name := _weights_among(_names_in(place), str(place)):
        return place / name
    steps = [path.name for path in sorted(folder.iterdir()) if holds_weights(path)]
    fix = f"Name one of the folders in it: {listed(steps)}." if steps else None
    raise _no_weights(str(folder), fix)


def model_folder(folder: Path) -> Path:
    """The folder itself, unless it is a training step whose model lies further in."""
    inner = [folder / name for name in _MODEL_FOLDERS if _has_own_weights(folder / name)]
    return inner[0] if inner and not _has_own_weights(folder) else folder


def choose_weights(names: Sequence[str], origin: str) -> str:
    if name := _weights_among(names, origin):
        return name
    raise _no_weights(origin)


def holds_weights(folder: Path) -> bool:
    return _has_own_weights(model_folder(folder))


def _has_own_weights(folder: Path) -> bool:
    try:
        return _weights_among(_names_in(folder), str(folder)) is not None
    except ForgeError as failure:
        return failure.finding.code == "checkpoint-ambiguous"


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError as failure:
        raise ForgeError(
            "file-unreadable",
            f"{folder} cannot be listed: {failure.strerror}.",
            "Check its permissions.",
        ) from None


def _weights_among(names: Sequence[str], origin: str) -> str | None:
    for name in STANDARD_NAMES:
        if name in names:
            return name
    if shards := [name for name in names if RANK_SHARD.fullmatch(name)]:
        return shards[0]
    candidates = [name for name in names if not name.startswith(_NOT_WEIGHTS)]
    for suffix in _BY_PREFERENCE:
        # A set of shards counts once.
        found = {SHARD_NAME.sub(r"\1", n): n for n in candidates if n.lower().endswith(suffix)}
        if len(found) == 1:
            return found.popitem()[1]
        if found:
            raise ForgeError(
                "checkpoint-ambiguous",
                f"{origin} holds several checkpoints: {', '.join(list(found.values())[:5])}.",
                "Name the one you mean.",
            )
    if ranks := [name for name in names if name.endswith(".distcp")]:
        return DISTRIBUTED_INDEX if DISTRIBUTED_INDEX in names else ranks[0]
    return _SPECFORGE_STATE if _SPECFORGE_STATE in names else None


def _no_weights(origin: str, fix: str | None = None) -> ForgeError:
    return ForgeError(
        "checkpoint-not-found",
        f"No safetensors, GGUF or PyTorch weights were found in {origin}.",
        fix or "Check the name, or name the weights file itself.",
    )
