"""Putting an existing file into an export folder."""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

Placement = Literal["hard link", "symbolic link", "copy", "written"]


def place(source: Path, destination: Path, *, copy: bool) -> Placement:
    """Make `destination` hold the bytes of `source` in the cheapest way that works here."""
    source = source.resolve()
    if not copy:
        with suppress(OSError):
            destination.hardlink_to(source)
            return "hard link"
        with suppress(OSError):
            destination.symlink_to(source)
            return "symbolic link"
    shutil.copyfile(source, destination)
    return "copy"
