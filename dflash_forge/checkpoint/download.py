"""Whole models from the hub, into its usual cache. No code is fetched."""

from __future__ import annotations

import glob
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from dflash_forge.checkpoint.table import MASK_FILE
from dflash_forge.findings import ForgeError
from dflash_forge.io import files, hub
from dflash_forge.io.hub_errors import refusal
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


def local_copy(
    source: files.PathLike, progress: Progress = silent, only: Sequence[str] = ()
) -> Path:
    """The path itself, or where a hub repo (or the part of it that a URL names) now lies.

    `only` names the repo's files to fetch, in place of the usual ones.
    """
    repo = hub.locate(source)
    if isinstance(repo, Path):
        return repo
    folder = posixpath.dirname(repo.path) if "." in posixpath.basename(repo.path) else repo.path
    cached = cached_folder(repo, folder)
    wanted = [posixpath.join(folder, pattern) for pattern in _WANTED]
    unwanted = [posixpath.join(folder, "*/*"), "consolidated*"]
    if only:
        wanted, unwanted = [glob.escape(name) for name in only], []
        held = [hub.cached_file(repo, name) for name in only]
        cached = held[0].parent if held[0] and all(held) else None
        folder = posixpath.dirname(only[0])
    try:
        hub.check_online(repo)
        snapshot = snapshot_download(
            repo.id,
            revision=repo.revision,
            allow_patterns=wanted,
            ignore_patterns=unwanted,
            tqdm_class=_reporting(progress, f"Downloading {repo}"),
        )
    except Exception as failure:  # the HTTP library, and so its errors, differ between releases
        if cached:
            return Path(
                posixpath.normpath(cached / posixpath.relpath(repo.path or ".", folder or "."))
            )
        if isinstance(failure, ForgeError):
            raise
        if (response := getattr(failure, "response", None)) is not None:
            raise refusal(str(repo), response.status_code, response.headers) from None
        hub.read_start(repo, "config.json", 1)  # explains a failure that the library has wrapped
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
