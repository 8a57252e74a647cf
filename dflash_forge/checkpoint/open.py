"""From whatever names a checkpoint to its tensor table. Only `local_*` fetch more than headers."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint import folders
from dflash_forge.checkpoint.folders import (
    INDEX_SUFFIX,
    PICKLE_SUFFIXES,
    STANDARD_NAMES,
    WEIGHT_SUFFIXES,
)
from dflash_forge.checkpoint.gguf import MAGIC, read_gguf, read_hub_gguf_part, with_zlab_names
from dflash_forge.checkpoint.memory import Source, read_memory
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
_BESIDE_WEIGHTS = ("*.json", "*.jinja", "*.model", "*.txt", MASK_FILE)
_PICKLE_READ = 2**22  # holds the table of some 25,000 tensors


def open_checkpoint(source: Source) -> Checkpoint:
    """Read a file, a shard index, a folder, a GGUF file, a hub id or URL, or weights in memory."""
    if not isinstance(source, files.PATHS):
        return read_memory(source)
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
    repo, located = hub.locate(source), source
    if isinstance(repo, hub.Repo) and not _names_weights(repo):
        with suppress(ForgeError):  # a mirror need not keep a listing
            located = hub.file_url(repo, folders.choose_weights(repo, hub.known_files(repo)))
    path, notices = _fetch(located, progress)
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
    name, weights = glob.escape(posixpath.basename(repo.path)), "*.safetensors"
    if _names_weights(repo) and ".safetensors" not in name:  # and no other quantization or step
        weights = name.replace(".bin" + INDEX_SUFFIX, "*.bin")
    wanted = [
        posixpath.join(glob.escape(repo.folder), each) for each in (weights, *_BESIDE_WEIGHTS)
    ]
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


def _names_weights(repo: hub.Repo) -> bool:
    return repo.path.lower().endswith(WEIGHT_SUFFIXES)


def _usual_names(repo: hub.Repo) -> list[str]:
    if _names_weights(repo):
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

    def candidates() -> Iterator[str]:
        yield from names
        if not _names_weights(repo):
            yield folders.choose_weights(repo, hub.list_files(repo))

    try:
        for name in candidates():
            if checkpoint := _open_hub_file(repo, name):
                # Commands that are printed must name the same file or folder.
                source = hub.file_url(repo, repo.path) if repo.path else str(repo)
                return replace(checkpoint, source=source)
    except ForgeError as failure:
        if not _names_weights(repo):
            with suppress(ForgeError):
                names.append(folders.choose_weights(repo, hub.cached_files(repo)))
        cached, notice = hub.fall_back(repo, names, failure)
        checkpoint = _open_file(cached)
        return replace(checkpoint, findings=(notice, *checkpoint.findings))
    raise ForgeError("checkpoint-not-found", f"{repo} has no file {name}.", "Check the name.")


def _open_hub_file(repo: hub.Repo, name: str) -> Checkpoint | None:
    origin = f"{repo}/{name}"
    if name.lower().endswith(".gguf"):
        part = read_hub_gguf_part(repo, name, ())
        return part and with_zlab_names(part)
    if not name.endswith(INDEX_SUFFIX):
        part = _read_hub_part(repo, name)
        return part and assemble(repo, [part])
    if (data := hub.read_file(repo, name, limits.LARGE_JSON_BYTES)) is None:
        return None

    def read(shard: str) -> Checkpoint | None:
        return _read_hub_part(repo, posixpath.join(posixpath.dirname(name), shard))

    listed = folders.tensors_by_shard(jsontext.decode_json(data, origin).value, origin)
    return assemble(repo, _shards(origin, listed, read))


def _read_hub_part(repo: hub.Repo, name: str) -> Checkpoint | None:
    start = name.lower().endswith(PICKLE_SUFFIXES) and hub.read_start(repo, name, _PICKLE_READ)
    if not (start and is_pickle(start[0])):
        return read_hub_safetensors(repo, name)
    require_packages(["torch"], f"{repo}/{name} is a PyTorch file, and reading it")
    from dflash_forge.checkpoint.pickles import read_pickle, read_pickle_start

    if table := read_pickle_start(start[0], f"{repo}/{name}"):
        return replace(table, size=start[1] or table.size)
    # Packed again, or in torch's format from before 1.6. The cache is no place for a config.
    return replace(
        read_pickle(hub.download(repo, [glob.escape(name)], [], silent) / name), files=()
    )
