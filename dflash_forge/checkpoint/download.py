"""Whole models from the hub, into its usual cache. No code is fetched."""

from __future__ import annotations

import posixpath
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from dflash_forge.checkpoint.table import MASK_FILE
from dflash_forge.findings import ForgeError
from dflash_forge.io import files, hub
from dflash_forge.progress import Progress, silent

_WANTED = ("*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", MASK_FILE)


def _reporting(progress: Progress, stage: str) -> type[tqdm]:
    """A bar that draws nothing, and passes the bytes written on to `progress`."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.reports = kwargs.get("unit") == "B" and "transfer" not in kwargs.get("name", "")
            super().__init__(*args, **{**kwargs, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.reports and n:
                progress(stage, int(self.n), int(self.total or 0))

    return Bar


def local_copy(source: files.PathLike, progress: Progress = silent) -> Path:
    """The path itself, or where a hub repo (or the part of it that a URL names) now lies."""
    repo = hub.locate(source)
    if isinstance(repo, Path):
        return repo
    folder = posixpath.dirname(repo.path) if "." in posixpath.basename(repo.path) else repo.path
    cached = cached_folder(repo, folder)
    try:
        hub.check_online(repo)
        snapshot = snapshot_download(
            repo.id,
            revision=repo.revision,
            allow_patterns=[posixpath.join(folder, pattern) for pattern in _WANTED],
            ignore_patterns=[posixpath.join(folder, "*/*"), "consolidated*"],
            tqdm_class=_reporting(progress, f"Downloading {repo}"),
        )
    except Exception as failure:  # the HTTP library, and so its errors, differ between releases
        if cached:
            return cached / posixpath.relpath(repo.path or ".", folder or ".")
        if isinstance(failure, ForgeError):
            raise
        hub.read_start(repo, "config.json", 1)  # explains a gated repo, a bad token, and so on
        cause = getattr(failure, "strerror", None) or type(failure).__name__
        raise ForgeError(
            "download-failed",
            f"{repo} could not be downloaded: {cause}.",
            f"Check the network and the free disk space, or run `hf download {repo.id}`.",
        ) from None
    return Path(snapshot, repo.path)


def cached_folder(repo: hub.Repo, folder: str = "") -> Path | None:
    """The hub cache's copy, if it holds weights."""
    for name in ("model.safetensors", "model.safetensors.index.json"):
        if cached := hub.cached_file(repo, posixpath.join(folder, name)):
            return cached.parent
    return None
