"""From whatever names a checkpoint to its tensor table. Only headers are read."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from dflash_forge.checkpoint import folders, trainer_files
from dflash_forge.checkpoint.folders import STANDARD_NAMES as STANDARD_NAMES
from dflash_forge.checkpoint.header import (
    FIRST_READ,
    Header,
    is_pickle,
    parse_header,
    read_file_header,
    too_many_tensors,
)
from dflash_forge.checkpoint.names import by_normal_name
from dflash_forge.checkpoint.rank_shards import RANK_SHARD, rank_shards_in, read_rank_shards
from dflash_forge.checkpoint.shards import INDEX_SUFFIX, missing_shard, read_shards
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core import files, hub, jsontext, limits
from dflash_forge.core.findings import ForgeError

_DISTRIBUTED_SUFFIXES = (folders.DISTRIBUTED_INDEX, ".distcp")
WEIGHT_SUFFIXES = (
    *(".safetensors", ".safetensors" + INDEX_SUFFIX, ".gguf"),
    *(*folders.PICKLE_SUFFIXES, ".bin" + INDEX_SUFFIX, *_DISTRIBUTED_SUFFIXES),
)


def open_checkpoint(source: files.PathLike) -> Checkpoint:
    """Read a file, a shard index, a folder, a GGUF file, a hub id or a hub URL."""
    place = hub.locate(source)
    if isinstance(place, hub.Repo):
        return _open_repo(place)
    path = folders.weights_in(place) if place.is_dir() else place
    return trainer_files.with_settings_beside(_open_file(path))


def is_weights_file(path: Path) -> bool:
    """By its name, or else by its first bytes: `epoch_3` and `model.pth.tar` are weights too."""
    if path.name.lower().endswith(WEIGHT_SUFFIXES):
        return True
    if not path.is_file():
        return False
    with files.open_binary(path) as stream:
        start = stream.read(16)
    return start.startswith(b"GGUF") or start[4:9] == b"\0\0\0\0{" or is_pickle(start)


def _open_file(path: Path) -> Checkpoint:
    if path.suffix == ".json":
        return _open_index(path)
    if RANK_SHARD.fullmatch(path.name) and files.occupied(path):
        ranks = rank_shards_in(path.parent)
        return _assemble(str(path.parent), [read_rank_shards(ranks)], ranks)
    if shard := folders.SHARD_NAME.fullmatch(path.name):
        return _open_shard_set(path, shard[1], int(shard[3]), shard[4])
    if path.exists() and not path.is_file():
        raise ForgeError("file-unreadable", f"{path} is not a regular file.", "Name the weights.")
    with files.open_binary(path) as stream:
        is_gguf = stream.read(4) == b"GGUF"
    if is_gguf:
        from dflash_forge.checkpoint.gguf import read_gguf

        return read_gguf(path)
    if path.name.endswith(_DISTRIBUTED_SUFFIXES):
        header = trainer_files.read_distributed_folder(path.parent)
        return _assemble(str(path.parent), [header], (path,))
    return _assemble(str(path), [_read_header(path)], (path,))


def _read_header(path: Path) -> Header:
    with files.open_binary(path) as stream:
        start = stream.read(FIRST_READ)
    # A pickle under a safetensors name would pass every check here, and load in no engine.
    if is_pickle(start) and path.suffix != ".safetensors":
        return trainer_files.read_pickle(path)
    return read_file_header(path)


def _open_index(path: Path) -> Checkpoint:
    def read_header(name: str) -> Header | None:
        shard = path.parent / name
        return _read_header(shard) if files.occupied(shard) else None

    index = jsontext.read_json(path, limit=limits.LARGE_JSON_BYTES).value
    headers = read_shards(index, str(path), read_header)
    return _assemble(str(path), headers.values(), tuple(path.parent / n for n in headers), path)


def _open_shard_set(path: Path, stem: str, count: int, suffix: str) -> Checkpoint:
    """One shard stands for its whole set, which its name spells out."""
    index = path.with_name(f"{stem}{suffix}{INDEX_SUFFIX}")
    if files.occupied(index):
        return _open_index(index)
    first = 0 if files.occupied(path.with_name(f"{stem}-00000-of-{count:05}{suffix}")) else 1
    shards = tuple(
        path.with_name(f"{stem}-{number:05}-of-{count:05}{suffix}")
        for number in range(first, count + 1)
    )
    for shard in shards:
        if not files.occupied(shard):
            raise missing_shard(str(path), shard.name, count)
    return _assemble(str(path), map(_read_header, shards), shards or (path,))


def _open_repo(repo: hub.Repo) -> Checkpoint:
    folder = repo.folder
    names = [posixpath.join(folder, name) for name in STANDARD_NAMES]
    if repo.path.endswith(WEIGHT_SUFFIXES):
        names = [repo.path]
    try:
        for name in names:
            if checkpoint := _open_hub_file(repo, name):
                return checkpoint
    except ForgeError as failure:
        if failure.finding.code in hub.ACCESS_FAILURES:
            for name in names:
                if cached := hub.cached_file(repo, name):
                    notice = hub.cache_notice(repo, cached, failure)
                    return replace(_open_file(cached), findings=(notice,))
        raise
    listed = [posixpath.split(name) for name in hub.list_files(repo)]
    chosen = folders.choose_weights([n for parent, n in listed if parent == folder], str(repo))
    name = posixpath.join(folder, chosen)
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
        header = _hub_header(repo, name)
        return _assemble(str(repo), [header]) if header else None
    data = hub.read_file(repo, name, limits.LARGE_JSON_BYTES)
    if data is None:
        return None
    headers = read_shards(
        jsontext.decode_json(data, origin).value,
        origin,
        lambda shard: _hub_header(repo, posixpath.join(posixpath.dirname(name), shard)),
    )
    return _assemble(str(repo), headers.values())


def _hub_header(repo: hub.Repo, name: str) -> Header | None:
    first = hub.read_start(repo, name, FIRST_READ)
    if first is None:
        return None
    start, size = first

    def read_start(count: int) -> bytes:
        again = hub.read_start(repo, name, count) if count > FIRST_READ else None
        return again[0] if again else start

    return parse_header(read_start, size, f"{repo}/{name}")


def _assemble(
    source: str, headers: Iterable[Header], paths: tuple[Path, ...] = (), index: Path | None = None
) -> Checkpoint:
    tensors, whole = [], Header([], {}, 0)
    for header in headers:
        tensors += header.tensors
        whole = replace(
            header,
            metadata=whole.metadata | header.metadata,
            size=whole.size + header.size,
            findings=whole.findings + header.findings,
        )
        if len(tensors) > limits.TENSORS:
            raise too_many_tensors(source)
    return Checkpoint(
        source,
        whole.format,
        by_normal_name(tensors, source),
        whole.size,
        whole.metadata,
        paths,
        index,
        whole.findings,
        whole.settings,
        is_state_dict=whole.is_state_dict,
    )
