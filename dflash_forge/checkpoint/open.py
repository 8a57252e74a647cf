"""From whatever names a checkpoint to its tensor table. Only headers are read."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from dflash_forge.checkpoint.header import (
    FIRST_READ,
    Header,
    parse_header,
    pickle_refused,
    read_file_header,
    too_many_tensors,
)
from dflash_forge.checkpoint.names import by_normal_name
from dflash_forge.checkpoint.shards import INDEX_SUFFIX, missing_shard, read_shards
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.findings import ForgeError
from dflash_forge.io import files, hub, jsontext, limits

# The names that engines look for, in the order that they prefer.
STANDARD_NAMES = ("model.safetensors", "model.safetensors" + INDEX_SUFFIX)
WEIGHT_SUFFIXES = (".safetensors", ".safetensors" + INDEX_SUFFIX, ".gguf")

_SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.safetensors")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_TRAINING_STATE = ("optimizer", "scheduler", "training_", "rng_state", "mask_embedding")


def open_checkpoint(source: files.PathLike) -> Checkpoint:
    """Read a file, a shard index, a folder, a GGUF file, a hub id or a hub URL."""
    place = hub.locate(source)
    if isinstance(place, hub.Repo):
        return _open_repo(place)
    if place.is_dir():
        place /= _choose_weights(_names_in(place), str(place))
    return _open_file(place)


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError as failure:
        raise ForgeError(
            "file-unreadable",
            f"{folder} cannot be listed: {failure.strerror}.",
            "Check its permissions.",
        ) from None


def _choose_weights(names: Sequence[str], origin: str) -> str:
    for name in STANDARD_NAMES:
        if name in names:
            return name
    names = [name for name in names if not name.startswith((".", *_TRAINING_STATE))]
    for suffix in (".safetensors" + INDEX_SUFFIX, ".safetensors", ".gguf"):
        # A set of shards counts once.
        found = {_SHARD_NAME.sub(r"\1", n): n for n in names if n.lower().endswith(suffix)}
        if len(found) == 1:
            return found.popitem()[1]
        if found:
            raise ForgeError(
                "checkpoint-ambiguous",
                f"{origin} holds several checkpoints: {', '.join(list(found.values())[:5])}.",
                "Name the one you mean.",
            )
    for name in names:
        if name.endswith(_PICKLE_SUFFIXES):
            raise pickle_refused(f"{origin}/{name}")
    raise ForgeError(
        "checkpoint-not-found",
        f"No .safetensors or .gguf weights were found in {origin}.",
        "Check the name, or name the weights file itself.",
    )


def _open_file(path: Path) -> Checkpoint:
    if path.suffix == ".json":
        return _open_index(path)
    if shard := _SHARD_NAME.fullmatch(path.name):
        return _open_shard_set(path, shard[1], int(shard[3]))
    if path.exists() and not path.is_file():
        raise ForgeError("file-unreadable", f"{path} is not a regular file.", "Name the weights.")
    with files.open_binary(path) as stream:
        is_gguf = stream.read(4) == b"GGUF"
    if is_gguf:
        from dflash_forge.checkpoint.gguf import read_gguf

        return read_gguf(path)
    return _assemble(str(path), [read_file_header(path)], (path,))


def _open_index(path: Path) -> Checkpoint:
    def read_header(name: str) -> Header | None:
        shard = path.parent / name
        return read_file_header(shard) if files.occupied(shard) else None

    index = jsontext.read_json(path, limit=limits.LARGE_JSON_BYTES).value
    headers = read_shards(index, str(path), read_header)
    return _assemble(str(path), headers.values(), tuple(path.parent / n for n in headers), path)


def _open_shard_set(path: Path, stem: str, count: int) -> Checkpoint:
    """One shard stands for its whole set, which its name spells out."""
    index = path.with_name(f"{stem}.safetensors{INDEX_SUFFIX}")
    if files.occupied(index):
        return _open_index(index)
    first = 0 if files.occupied(path.with_name(f"{stem}-00000-of-{count:05}.safetensors")) else 1
    shards = tuple(
        path.with_name(f"{stem}-{number:05}-of-{count:05}.safetensors")
        for number in range(first, count + 1)
    )
    for shard in shards:
        if not files.occupied(shard):
            raise missing_shard(str(path), shard.name, count)
    return _assemble(str(path), map(read_file_header, shards), shards or (path,))


def _open_repo(repo: hub.Repo) -> Checkpoint:
    if repo.path.endswith(WEIGHT_SUFFIXES):
        folder, names = posixpath.dirname(repo.path), [repo.path]
    else:
        folder = posixpath.dirname(repo.path) if repo.path.endswith(".json") else repo.path
        names = [posixpath.join(folder, name) for name in STANDARD_NAMES]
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
    chosen = _choose_weights([name for parent, name in listed if parent == folder], str(repo))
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
    tensors, metadata, size = [], {}, 0
    for header in headers:
        tensors += header.tensors
        metadata.update(header.metadata)
        size += header.size
        if len(tensors) > limits.TENSORS:
            raise too_many_tensors(source)
    return Checkpoint(
        source, "safetensors", by_normal_name(tensors, source), size, metadata, paths, index
    )
