"""Output that takes long to write. Its work is kept when it is cut short, for the next run."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from dflash_forge.core.files import in_bytes
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.writing import Output, exit_on_termination, explained


@dataclass(frozen=True)
class Unfinished:
    """A folder beside the output, which holds the growing file and notes on how far it is."""

    folder: Path

    @property
    def file(self) -> Path:
        return self.folder / "output"

    @property
    def size(self) -> int:
        """What the file takes so far. It has its full length from the start, with holes."""
        with suppress(OSError, AttributeError):  # Windows counts no blocks
            return self.file.stat().st_blocks * 512
        return 0

    @property
    def has_notes(self) -> bool:
        return any(self.folder.glob("*.note"))

    def note(self, name: str) -> Path | None:
        path = self.folder / f"{name}.note"
        return path if path.exists() else None

    @contextmanager
    def noting(self, name: str) -> Iterator[BinaryIO]:
        """Replaces that note at once, so a run that is killed leaves the old one or the new."""
        draft = self.folder / f"{name}.draft"
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(draft.with_suffix(".note"))


@contextmanager
def resumable(output: Output, job: str, size: int) -> Iterator[Unfinished]:
    """`job` describes all that the content depends on, and `size` is the most that it can take."""
    if output.is_stream:
        message = f"{output.path} is not a regular file, and this output is written out of order."
        raise ForgeError("output-unwritable", message, "Name a file.")
    digest = hashlib.sha256(job.encode(errors="surrogatepass")).hexdigest()[:8]
    work = Unfinished(output.path.with_name(f"{output.path.name}.{digest}.unfinished"))
    with explained(output.path), exit_on_termination():
        require_room(output.path, size - work.size)
        work.folder.mkdir(parents=True, exist_ok=True)
        output.findings += _earlier_runs(output.path, work)
        if not work.has_notes:
            work.file.write_bytes(b"")
        try:
            yield work
        except BaseException:
            if not work.has_notes:
                shutil.rmtree(work.folder, ignore_errors=True)
            raise
        with output.staged() as fresh:
            work.file.replace(fresh)
        shutil.rmtree(work.folder)


def require_room(path: Path, size: int) -> None:
    folder = next(each for each in path.absolute().parents if each.exists())
    free = shutil.disk_usage(folder).free
    if size > free:
        raise ForgeError(
            "disk-short",
            f"{path} needs up to {in_bytes(size)}, and {folder} has {in_bytes(free)} free.",
            "Free some space, write to another disk (TMPDIR, for a temporary trace), "
            "or use less text.",
        )


def _earlier_runs(path: Path, work: Unfinished) -> Iterator[Finding]:
    if work.has_notes:
        yield info("output-resumed", f"{path} was continued from where an earlier run stopped.")
    name = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{8}}\.unfinished")
    for other in path.parent.iterdir():
        if name.fullmatch(other.name) and other != work.folder:
            yield warning(
                "partial-output",
                f"{other} is the unfinished work of a run with other inputs, which can resume.",
                f"If that run is not wanted: {shlex.join(['rm', '-r', str(other.absolute())])}",
            )
