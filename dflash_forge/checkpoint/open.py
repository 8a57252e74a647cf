"""From whatever names a checkpoint to its tensor table. Only `local_*` fetch more than headers."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint import folders
from dflash_forge.checkpoint.folders import INDEX_SUFFIX, STANDARD_NAMES, WEIGHT_SUFFIXES
from dflash_forge.checkpoint.gguf import MAGIC, read_gguf
from dflash_forge.checkpoint.safetensors import (
    FIRST_READ,
    is_pickle,
    read_hub_safetensors,
    read_rank_shards,
    read_safetensors,
)
from dflash_forge.checkpoint.table import MASK_FILE, Checkpoint, assemble
from dflash_forge.core import files, hub, jsontext, limits
from dflash_forge.core.extra import require_packages
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.core.progress import Progress, silent

# No code is fetched.
_DOWNLOADED = ("*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", MASK_FILE)


def open_checkpoint(source: files.PathLike) -> Checkpoint:
    """Read a file, a shard index, a folder, a GGUF file, a hub id or a hub URL."""
    place = hub.locate(source)
    if isinstance(place, hub.Repo):
        return _open_repo(place)
    return _with_settings(_open_file(folders.weights_in(place) if place.is_dir() else place))


def is_weights_file(path: Path) -> bool:
    """By its name, or else by its first bytes: `epoch_3` and `model.pth.tar` are weights too."""
    if path.name.lower().endswith(WEIGHT_SUFFIXES):
        return True
    start = files.read_start(path, FIRST_READ) if path.is_file() else b""
    return start.startswith(MAGIC) or start[4:9] == b"\0\0\0\0{" or is_pickle(start)


def local_copy(
    source: files.PathLike, progress: Progress = silent, only: Sequence[str] = ()
) -> Path:
    """The path itself, or where a hub repo (or the part of it that a URL names) now lies.

    `only` names the repo's files to fetch, in place of the usual ones.
    """
    return _fetch(source, progress, only)[0]


def local_checkpoint(source: files.PathLike, progress: Progress = silent) -> Checkpoint:
    """A drafter whose values can be read. Its findings say if an earlier download had to do."""
    path, notices = _fetch(source, progress)
    checkpoint = open_checkpoint(path)
    return replace(checkpoint, source=os.fspath(source), findings=notices + checkpoint.findings)


def cached_folder(repo: hub.Repo) -> Path | None:
    """The hub cache's copy, if it holds weights."""
    has_weights = any(hub.cached_file(repo, name) for name in STANDARD_NAMES)
    return hub.cached_snapshot(repo) if has_weights else None


def _fetch(
    source: files.PathLike, progress: Progress, only: Sequence[str] = ()
) -> tuple[Path, tuple[Finding, ...]]:
    repo = hub.locate(source)
    if isinstance(repo, Path):
        return repo, ()
    wanted = [posixpath.join(repo.folder, pattern) for pattern in _DOWNLOADED]
    unwanted = [posixpath.join(repo.folder, "*/*"), "consolidated*"]
    if only:
        wanted, unwanted = [glob.escape(name) for name in only], []
    try:
        return hub.download(repo, wanted, unwanted, progress) / repo.path, ()
    except ForgeError as failure:
        if not all(hub.cached_file(repo, name) for name in only):
            raise
        _, notice = hub.fall_back(repo, only or _usual_names(repo), failure)
        return hub.cached_snapshot(repo) / repo.path, (notice,)


def _usual_names(repo: hub.Repo) -> list[str]:
    if repo.path.endswith(WEIGHT_SUFFIXES):
        return [repo.path]
    return [posixpath.join(repo.folder, name) for name in STANDARD_NAMES]


def _open_file(path: Path) -> Checkpoint:
    folder = path.parent

    def read_shard(name: str) -> Checkpoint | None:
        return _read_part(folder / name) if files.occupied(folder / name) else None

    if path.suffix == ".json":
        index = jsontext.read_json(path, limit=limits.LARGE_JSON_BYTES).value
        listed = folders.tensors_by_shard(index, str(path))
        return replace(assemble(path, _shards(str(path), listed, read_shard)), index=path)
    if folders.RANK_SHARD.fullmatch(path.name) and files.occupied(path):
        ranks = sorted(each for each in folder.iterdir() if folders.RANK_SHARD.fullmatch(each.name))
        return assemble(folder, [read_rank_shards(tuple(ranks))])
    if shard := folders.SHARD_NAME.fullmatch(path.name):
        if files.occupied(index := folder / f"{shard[1]}{shard[4]}{INDEX_SUFFIX}"):
            return _open_file(index)
        names = folders.shard_names(shard, folder) or [path.name]
        return assemble(path, _shards(str(path), {name: set() for name in names}, read_shard))
    if path.exists() and not path.is_file():
        raise ForgeError("file-unreadable", f"{path} is not a regular file.", "Name the weights.")
    if files.read_start(path, FIRST_READ).startswith(MAGIC):
        return read_gguf(path)
    if path.name.endswith(folders.DISTRIBUTED_SUFFIXES):
        require_packages(["torch"], f"{folder} is a PyTorch checkpoint, and reading it")
        from dflash_forge.checkpoint.pickles import read_distributed

        return assemble(folder, [replace(read_distributed(folder), files=(path,))])
    return assemble(path, [_read_part(path)])


def _read_part(path: Path) -> Checkpoint:
    # A pickle under a safetensors name would pass every check here, and load in no engine.
    if path.suffix == ".safetensors" or not is_pickle(files.read_start(path, FIRST_READ)):
        return read_safetensors(path)
    require_packages(["torch"], f"{path} is a PyTorch file, and reading it")
    from dflash_forge.checkpoint.pickles import read_pickle

    return read_pickle(path)


def _shards(
    origin: str, listed: dict[str, set[str]], read: Callable[[str], Checkpoint | None]
) -> Iterator[Checkpoint]:
    """`listed` has the tensors that each must hold. `read` gives None for a missing file."""
    for shard, names in listed.items():
        if (part := read(shard)) is None:
            raise folders.missing_shard(origin, shard, len(listed))
        if absent := names - part.tensors.keys():
            cause = f"it places {min(absent)} in {shard}, which does not hold it"
            raise folders.bad_index(origin, cause)
        yield part


def _with_settings(checkpoint: Checkpoint) -> Checkpoint:
    """Add the settings that a trainer keeps in a file of their own."""
    path = next(filter(files.occupied, folders.settings_files(checkpoint)), None)
    if path is None:
        return checkpoint
    try:
        name = f"{path.parent.name}/{path.name}" if path.suffix == ".json" else path.name
        return replace(checkpoint, settings={**checkpoint.settings, name: _read_settings(path)})
    except ForgeError as failure:
        message = f"The trainer's settings were not read. {failure.finding.message}"
        unread = warning("trainer-setting-unused", message, failure.finding.fix)
        return replace(checkpoint, findings=(*checkpoint.findings, unread))


def _read_settings(path: Path) -> dict[str, Any]:
    if path.suffix == ".json":
        return dict(jsontext.read_json_object(path).value)
    require_packages(["torch"], f"Reading {path}")
    from dflash_forge.checkpoint.pickles import read_settings

    return read_settings(path)


def _open_repo(repo: hub.Repo) -> Checkpoint:
    names = _usual_names(repo)
    try:
        for name in names:
            if checkpoint := _open_hub_file(repo, name):
                return checkpoint
    except ForgeError as failure:
        cached, notice = hub.fall_back(repo, names, failure)
        checkpoint = _open_file(cached)
        return replace(checkpoint, findings=(notice, *checkpoint.findings))
    listed = [posixpath.split(name) for name in hub.list_files(repo)]
    beside = [name for folder, name in listed if folder == repo.folder]
    name = posixpath.join(repo.folder, folders.choose_weights(beside, str(repo)))
    if repo.path.endswith(WEIGHT_SUFFIXES) or not (checkpoint := _open_hub_file(repo, name)):
        raise ForgeError(
            "checkpoint-not-found", f"{repo} has no file {repo.path or name}.", "Check the name."
        )
    return checkpoint


def _open_hub_file(repo: hub.Repo, name: str) -> Checkpoint | None:
    origin = f"{repo}/{name}"
    if name.endswith(".gguf"):
        raise ForgeError(
            "needs-local-file",
            f"{origin} is a GGUF file, which is read only from disk.",
            "Fetch it with `hf download`, then give its path.",
        )
    if not name.endswith(INDEX_SUFFIX):
        part = read_hub_safetensors(repo, name)
        return part and assemble(repo, [part])
    if (data := hub.read_file(repo, name, limits.LARGE_JSON_BYTES)) is None:
        return None

    def read(shard: str) -> Checkpoint | None:
        return read_hub_safetensors(repo, posixpath.join(posixpath.dirname(name), shard))

    listed = folders.tensors_by_shard(jsontext.decode_json(data, origin).value, origin)
    return assemble(repo, _shards(origin, listed, read))
