"""Whole models from the hub, into its usual cache. No code is fetched."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from dflash_forge.checkpoint.folders import STANDARD_NAMES
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.table import MASK_FILE, Checkpoint
from dflash_forge.core import files, hub
from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.core.progress import Progress, silent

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
    return _fetch(source, progress, only)[0]


def local_checkpoint(source: files.PathLike, progress: Progress = silent) -> Checkpoint:
    """A drafter whose values can be read. Its findings say if an earlier download had to do."""
    path, notices = _fetch(source, progress, ())
    checkpoint = open_checkpoint(path)
    return replace(checkpoint, source=os.fspath(source), findings=notices + checkpoint.findings)


def _fetch(
    source: files.PathLike, progress: Progress, only: Sequence[str]
) -> tuple[Path, tuple[Finding, ...]]:
    repo = hub.locate(source)
    if isinstance(repo, Path):
        return repo, ()
    folder = repo.folder
    wanted = [posixpath.join(folder, pattern) for pattern in _WANTED]
    unwanted = [posixpath.join(folder, "*/*"), "consolidated*"]
    if only:
        wanted, unwanted = [glob.escape(name) for name in only], []
    try:
        return _download(repo, wanted, unwanted, progress) / repo.path, ()
    except ForgeError as failure:
        held = [hub.cached_file(repo, name) for name in only] or [_cached_weights(repo, folder)]
        if not (held[0] and all(held)):
            raise
        name = only[0] if only else posixpath.join(folder, held[0].name)
        snapshot = held[0].parents[name.count("/")]
        return snapshot / repo.path, (hub.cache_notice(repo, held[0], failure),)


def _download(repo: hub.Repo, wanted: list[str], unwanted: list[str], progress: Progress) -> Path:
    # snapshot_download turns to the cache in silence if the hub does not answer, so ask it first.
    hub.read_start(repo, "config.json", 1)
    try:
        snapshot = snapshot_download(
            repo.id,
            revision=repo.revision,
            allow_patterns=wanted,
            ignore_patterns=unwanted,
            tqdm_class=_reporting(progress, f"Downloading {repo}"),
        )
    except Exception as failure:  # the HTTP library, and so its errors, differ between releases
        if (response := getattr(failure, "response", None)) is not None:
            raise hub.refusal(repo, response.status_code, response.headers) from None
        cause = getattr(failure, "strerror", None) or type(failure).__name__
        raise ForgeError(
            "download-failed",
            f"{repo} could not be downloaded: {cause}.",
            f"Check the network and the free disk space, or run `hf download {repo.id}`.",
        ) from None
    return Path(snapshot)


def cached_folder(repo: hub.Repo, folder: str = "") -> Path | None:
    """The hub cache's copy, if it holds weights."""
    weights = _cached_weights(repo, folder)
    return weights.parent if weights else None


def _cached_weights(repo: hub.Repo, folder: str) -> Path | None:
    found = (hub.cached_file(repo, posixpath.join(folder, name)) for name in STANDARD_NAMES)
    return next(filter(None, found), None)
