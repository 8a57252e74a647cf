"""What the jobs that run models have in common. Importing this needs no torch."""

from __future__ import annotations

import os
import platform
from dataclasses import replace
from importlib import import_module

from dflash_forge import __version__
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core import files
from dflash_forge.core.progress import Progress
from dflash_forge.drafters.registry import dissect


def open_local(source: files.PathLike, progress: Progress) -> Checkpoint:
    """A checkpoint whose values can be read: one on the hub is downloaded first."""
    checkpoint = open_checkpoint(source)
    if checkpoint.files:
        return replace(checkpoint, source=os.fspath(source))
    from dflash_forge.checkpoint.download import local_checkpoint

    dissect(checkpoint)  # the header shows damaged weights before gigabytes arrive
    return local_checkpoint(source, progress)


def versions() -> dict[str, str]:
    libraries = {name: str(import_module(name).__version__) for name in ("torch", "transformers")}
    return {"dflash-forge": __version__, "python": platform.python_version(), **libraries}
