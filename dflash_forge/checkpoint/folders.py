"""Which files of a folder hold the weights, among all else that a trainer leaves there."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core import files, hub, limits
from dflash_forge.core.findings import ForgeError, listed

INDEX_SUFFIX = ".index.json"
# The names that engines look for, in the order that they prefer.
STANDARD_NAMES = ("model.safetensors", "model.safetensors" + INDEX_SUFFIX)
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar")
DISTRIBUTED_INDEX = ".metadata"
DISTRIBUTED_SUFFIXES = (DISTRIBUTED_INDEX, ".distcp")
WEIGHT_SUFFIXES = (
    *(".safetensors", ".safetensors" + INDEX_SUFFIX, ".gguf"),
    *(*PICKLE_SUFFIXES, ".bin" + INDEX_SUFFIX, *DISTRIBUTED_SUFFIXES),
)
MODELOPT_STATE = "modelopt_state.pth"
SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.safetensors|\.bin)")
RANK_SHARD = re.compile(r"shard-[0-9]{5}-model-[0-9]{5}-of-[0-9]{5}\.safetensors")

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
    if name := _weights_among(_names_in(place), place):
        return place / name
    steps = [path.name for path in sorted(folder.iterdir()) if holds_weights(path)]
    fix = f"Name one of the folders in it: {listed(steps)}." if steps else None
    raise _no_weights(str(folder), fix)


def model_folder(folder: Path) -> Path:
    """The folder itself, unless it is a training step whose model lies further in."""
    inner = [folder / name for name in _MODEL_FOLDERS if _has_own_weights(folder / name)]
    return inner[0] if inner and not _has_own_weights(folder) else folder


def choose_weights(repo: hub.Repo, names: Sequence[str]) -> str:
    """Among all of a repo's files, the weights in its `folder`."""
    beside = [name for folder, name in map(posixpath.split, names) if folder == repo.folder]
    if name := _weights_among(beside, repo):
        return posixpath.join(repo.folder, name)
    raise _no_weights(f"{repo}/{repo.folder}".rstrip("/"))


def ambiguous(
    place: Path | hub.Repo, names: Sequence[str], held: str = "several checkpoints"
) -> ForgeError:
    if isinstance(place, Path):
        choices = [shlex.quote(str(place / name)) for name in names]
    else:
        choices = [hub.file_url(place, posixpath.join(place.folder, name)) for name in names]
    fix = f"Name the one you mean: {listed(choices, 12)}"
    return ForgeError("checkpoint-ambiguous", f"{place} holds {held}.", fix)


def holds_weights(folder: Path) -> bool:
    return _has_own_weights(model_folder(folder))


def settings_files(checkpoint: Checkpoint) -> list[Path]:
    """Where a trainer may keep its settings apart from the weights."""
    folder = checkpoint.files[0].absolute().parent
    if checkpoint.is_inside_target:
        return [folder / MODELOPT_STATE]
    if folder.name != "model":
        return []
    # NeMo Automodel's, for weights that it has not yet consolidated and given a config.
    metas = (folder.parent / f"{method}_meta.pt" for method in ("dflash", "dspark"))
    return [folder / ".hf_metadata" / "config.json", *metas]


def shard_names(shard: re.Match[str], folder: Path) -> list[str]:
    """The whole set, which each shard's name spells out. Some trainers count from zero."""
    stem, _, count, suffix = shard.groups()
    names = [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(int(count) + 1)]
    return names if files.occupied(folder / names[0]) else names[1:]


def tensors_by_shard(index: Any, origin: str) -> dict[str, set[str]]:
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise bad_index(origin, "it has no weight_map")
    listed: dict[str, set[str]] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str):
            raise bad_index(origin, f"it gives no file name for {name}")
        listed.setdefault(shard, set()).add(name)
    if len(listed) > limits.SHARDS:
        raise files.past_limit(f"{origin} lists more than {limits.SHARDS:,} shards.")
    for shard in listed:
        if not stays_inside(shard):
            raise bad_index(origin, f"it names {shard!r}, which is outside its folder")
    return dict(sorted(listed.items()))


def stays_inside(shard: str) -> bool:
    # The name is judged, not where it leads: hub-cache shards are links out of their folder.
    spellings = (PurePosixPath(shard), PureWindowsPath(shard))
    return shard.isprintable() and all(
        path.parts and not path.anchor and ".." not in path.parts for path in spellings
    )


def missing_shard(origin: str, shard: str, count: int) -> ForgeError:
    return ForgeError(
        "shard-missing",
        f"{origin} needs {count} shards, and {shard} is missing.",
        "Download that shard into the same folder.",
    )


def bad_index(origin: str, cause: str) -> ForgeError:
    return ForgeError(
        "index-invalid",
        f"{origin} is not a usable shard index: {cause}.",
        "Name the weights, or download the index and its shards again from one revision.",
    )


def _has_own_weights(folder: Path) -> bool:
    try:
        return _weights_among(_names_in(folder), folder) is not None
    except ForgeError as failure:
        return failure.finding.code == "checkpoint-ambiguous"


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError as failure:
        message = f"{folder} cannot be listed: {failure.strerror}."
        raise ForgeError("file-unreadable", message, "Check its permissions.") from None


def _weights_among(names: Sequence[str], place: Path | hub.Repo) -> str | None:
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
            raise ambiguous(place, list(found.values()))
    if ranks := [name for name in names if name.endswith(".distcp")]:
        return DISTRIBUTED_INDEX if DISTRIBUTED_INDEX in names else ranks[0]
    return _SPECFORGE_STATE if _SPECFORGE_STATE in names else None


def _no_weights(origin: str, fix: str | None = None) -> ForgeError:
    return ForgeError(
        "checkpoint-not-found",
        f"No safetensors, GGUF or PyTorch weights were found in {origin}.",
        fix or "Check the name, or name the weights file itself.",
    )
