"""A target's files, in a folder or in a hub repo, and which of them says what the target is."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.folders import STANDARD_NAMES
from dflash_forge.checkpoint.gguf import MAGIC
from dflash_forge.checkpoint.naming import choose_gguf
from dflash_forge.core import files, hub, jsontext, limits
from dflash_forge.core.findings import Finding, ForgeError, info, listed

Place = Path | hub.Repo

CONFIG = "config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PROBED = (*STANDARD_NAMES, ADAPTER_CONFIG, CONFIG)
_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
# What repos keep beside the model: a vision projector, an importance matrix, a drafter.
_COMPANION = re.compile(r"mmproj|imatrix|(^|/)(mtp|dflash|eagle3)-", re.IGNORECASE)


@dataclass(frozen=True)
class Folder:
    place: Place

    def name_of(self, name: str) -> str:
        return str(self.place / name) if isinstance(self.place, Path) else f"{self.place}/{name}"

    @cached_property
    def names(self) -> list[str]:
        """Those of the files that `defining_file` chooses among, at least."""
        if isinstance(self.place, hub.Repo):
            with suppress(ForgeError):
                if listing := hub.list_files(self.place):  # a mirror need not keep one
                    return listing
            return [name for name in _PROBED if hub.read_start(self.place, name, 1)]
        ggufs = [path.name for path in self.place.glob("*.[gG][gG][uU][fF]")]
        return [name for name in _PROBED if files.occupied(self.place / name)] + ggufs

    def read(self, name: str, limit: int = limits.LARGE_JSON_BYTES) -> bytes | None:
        if isinstance(self.place, hub.Repo):
            return hub.read_file(self.place, name, limit)
        path = self.place / name
        return files.read_bytes(path, limit) if files.occupied(path) else None

    def read_config(self, name: str) -> dict[str, Any] | None:
        data = self.read(name, limits.CONFIG_BYTES)
        if data is None:
            return None
        return dict(jsontext.decode_json_object(data, self.name_of(name)).value)

    @property
    def has_safetensors(self) -> bool:
        return any(name in self.names for name in STANDARD_NAMES)

    def defining_file(self) -> str:
        """The weights decide, safetensors first. Several GGUF files leave it to a config.json."""
        if self.has_safetensors:
            return CONFIG
        if ADAPTER_CONFIG in self.names:
            return ADAPTER_CONFIG
        if CONFIG in self.names and len(gguf_models(self.names)) > 1:
            return CONFIG
        return choose_gguf(self.place, gguf_models(self.names)) or CONFIG

    def unread(self, used: str) -> list[Finding]:
        """A GGUF file is its own config, so it and a config.json beside it are two targets."""
        models = gguf_models(self.names)
        if CONFIG not in self.names or not models:
            return []
        other = CONFIG if used in models else listed(models)
        message = f"The target is {self.name_of(used)}; {other} beside it was not read."
        fix = "Name the other file as the target, if it was meant."
        return [info("file-not-read", message, fix)]


def is_gguf(place: Place) -> bool:
    if isinstance(place, hub.Repo):
        return place.path.lower().endswith(".gguf")
    if not place.is_file():
        return False
    with files.open_binary(place) as stream:
        return stream.read(len(MAGIC)) == MAGIC or place.suffix.lower() == ".gguf"


def gguf_models(names: Iterable[str]) -> list[str]:
    """Of a split one, its first part."""
    ggufs = (name for name in names if name.lower().endswith(".gguf") and name[0] != ".")
    return sorted({part_names(name)[0] for name in ggufs if not _COMPANION.search(name)})


def part_names(name: str) -> list[str]:
    if not (part := _PART.fullmatch(name)) or not int(part[3]):
        return [name]
    return [f"{part[1]}-{n:05}-of-{part[3]}{part[4]}" for n in range(1, int(part[3]) + 1)]


def cached_parts(repo: hub.Repo) -> Path | None:
    """The first part in the hub cache, if all of them are there."""
    paths = [hub.cached_file(repo, name) for name in part_names(repo.path)]
    return paths[0] if all(paths) else None
