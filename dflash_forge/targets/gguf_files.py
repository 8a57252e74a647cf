"""Finding a GGUF target's files, here or on the hub, and reading its parts as one header."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from dflash_forge.checkpoint.gguf import MAGIC, read_gguf_part, read_hub_gguf_part
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core import files, hub
from dflash_forge.core.findings import ForgeError, listed
from dflash_forge.targets.gguf import TOKEN_TYPES, TOKENS

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
# What repos keep beside the model: a vision projector, an importance matrix, a drafter.
_COMPANION = re.compile(r"mmproj|imatrix|(^|/)(mtp|dflash|eagle3)-", re.IGNORECASE)


def is_gguf(place: Path | hub.Repo) -> bool:
    if isinstance(place, hub.Repo):
        return place.path.lower().endswith(".gguf")
    if not place.is_file():
        return False
    with files.open_binary(place) as stream:
        return stream.read(len(MAGIC)) == MAGIC or place.suffix.lower() == ".gguf"


def choose_gguf(names: Iterable[str], origin: str, quantization: str = "") -> str | None:
    """The one model among a folder's or a repo's files; of a split one, its first part."""
    wanted = re.compile(rf"(^|[-./]){re.escape(quantization)}([-./]|$)", re.IGNORECASE)
    models = {
        part_names(name)[0]
        for name in names
        if name.lower().endswith(".gguf") and not name.startswith(".")
        if not _COMPANION.search(name) and (not quantization or wanted.search(name))
    }
    if len(models) > 1:
        raise ForgeError(
            "checkpoint-ambiguous",
            f"{origin} holds several GGUF models: {listed(sorted(models))}.",
            "Name the file. For a hub repo, give its URL, or add its type: org/name:Q4_K_M.",
        )
    return models.pop() if models else None


def repo_files(repo: hub.Repo) -> list[str]:
    """Those in the hub cache, if the hub does not list them."""
    try:
        return hub.list_files(repo)
    except ForgeError as failure:
        from huggingface_hub import snapshot_download

        try:
            folder = Path(
                snapshot_download(
                    repo.id, revision=repo.revision, local_files_only=True, allow_patterns=[]
                )
            )
        except (OSError, ValueError):
            raise failure from None
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def part_names(name: str) -> list[str]:
    if not (part := _PART.fullmatch(name)) or not int(part[3]):
        return [name]
    return [f"{part[1]}-{n:05}-of-{part[3]}{part[4]}" for n in range(1, int(part[3]) + 1)]


def cached_parts(repo: hub.Repo) -> Path | None:
    """The first part in the hub cache, if all of them are there."""
    paths = [hub.cached_file(repo, name) for name in part_names(repo.path)]
    return paths[0] if all(paths) else None


def read_target_gguf(place: Path | hub.Repo) -> Checkpoint:
    """Any part of a split file stands for all of them. The first holds the metadata."""
    names = part_names(place.name if isinstance(place, Path) else place.path)
    parts = [_read_part(place, name, len(names)) for name in names]
    first, tensors = parts[0], {key: each for part in parts for key, each in part.tensors.items()}
    count = first.metadata.get("split.count") or 1
    if count != len(parts) or first.metadata.get("split.tensors.count", len(tensors)) != len(
        tensors
    ):
        raise ForgeError(
            "shard-missing",
            f"{first.source} is one of {count} parts, and the others were not all found beside it.",
            "Keep the parts of one split together, named as llama-gguf-split named them.",
        )
    size, paths = sum(part.size for part in parts), [path for part in parts for path in part.files]
    return replace(first, tensors=tensors, size=size, files=tuple(paths))


def _read_part(place: Path | hub.Repo, name: str, count: int) -> Checkpoint:
    part = None
    if isinstance(place, hub.Repo):
        part = read_hub_gguf_part(place, name, (TOKENS, TOKEN_TYPES))
    elif files.occupied(place.with_name(name)):
        part = read_gguf_part(place.with_name(name), (TOKENS, TOKEN_TYPES))
    if part is None and count == 1:
        raise ForgeError("checkpoint-not-found", f"{place} has no file {name}.", "Check the name.")
    if part is None:
        raise ForgeError(
            "shard-missing",
            f"{place} is split into {count} parts, and {name} is missing.",
            "Download that part into the same folder.",
        )
    return part
