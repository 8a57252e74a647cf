"""A target's small files, in a folder or in a hub repo."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dflash_forge.core import files, hub, jsontext, limits

CONFIG = "config.json"


@dataclass(frozen=True)
class Folder:
    place: Path | hub.Repo

    def name_of(self, name: str) -> str:
        return str(self.place / name) if isinstance(self.place, Path) else f"{self.place}/{name}"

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


def file_url(repo: hub.Repo, name: str) -> str:
    """How one file of a repo is named, so that `hub.locate` finds it again."""
    revision = quote(repo.revision or "main", safe="")
    return f"https://huggingface.co/{repo.id}/blob/{revision}/{quote(name)}"
