"""The guard that every writer passes. Output appears whole or not at all.

Even with `force`, an input is never replaced, nor is a file that is not shown to be of the kind
being written. A replaced config is backed up, and everything replaced is named in `findings`.
"""

from __future__ import annotations

import errno
import glob
import os
import re
import shlex
import shutil
import signal
import stat
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

from dflash_forge.core.files import in_bytes, occupied
from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning

PARTIAL = re.compile(r"\.(dflash-forge|export)-[0-9a-f]{8}\.partial")


@dataclass(frozen=True)
class FileKind:
    title: str  # completes "... is not shown to be"
    matches: Callable[[Path], bool]
    backed_up: bool = False


class Guard:
    """What the writers of a file and of a folder share."""

    def __init__(self, path: Path, force: bool, inputs: Iterable[Path]) -> None:
        self.path, self.force, self.inputs = path, force, tuple(inputs)
        self.findings: list[Finding] = []

    @contextmanager
    def _stage(self, parent: Path) -> Iterator[Path]:
        """A hidden folder on the output's file system, removed however the block ends."""
        new_parents = [each for each in (parent, *parent.parents) if not occupied(each)]
        stage = parent / f".dflash-forge-{os.urandom(4).hex()}.partial"
        with explained(self.path), exit_on_termination():
            try:
                parent.mkdir(parents=True, exist_ok=True)
                self.findings += _killed_runs(parent)
                stage.mkdir(0o700)  # until each file has the access of the one it replaces
                yield stage
            finally:
                shutil.rmtree(stage, ignore_errors=True)
                for each in new_parents:
                    with suppress(OSError):  # not empty, after a success
                        each.rmdir()

    def _note_replaced(self, paths: list[Path], backups: list[Path]) -> None:
        if paths:
            kept = "".join(f" The old config is kept as {backup}." for backup in backups)
            message = f"Replaced {listed([str(path) for path in paths], 8)}.{kept}"
            self.findings.append(info("output-replaced", message))


class Output(Guard):
    """One file. Make it before the work starts, so that a refusal costs nothing."""

    def __init__(
        self, path: Path, kind: FileKind, *, force: bool = False, inputs: Iterable[Path] = ()
    ) -> None:
        super().__init__(path, force, inputs)
        self.kind = kind
        self.backup: Path | None = None
        with explained(path):
            # A device or a pipe, such as /dev/null, is written to: replacing it would destroy it.
            self.is_stream = path.is_char_device() or path.is_fifo()
            if not self.is_stream:
                self._require_replaceable()

    def require_writable(self) -> None:
        """For output that is written only after minutes of work."""
        folder = next(each for each in self.path.absolute().parents if occupied(each))
        with explained(self.path):
            if not self.is_stream:
                tempfile.TemporaryFile(dir=folder).close()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A temporary path that becomes the output once the block succeeds.

        A link at the output's path is replaced, not followed, so no hub-cache blob is changed.
        """
        if self.is_stream:
            with explained(self.path):
                yield self.path
            return
        with self._stage(self.path.parent) as stage:
            fresh = stage / "new"
            yield fresh
            with fresh.open("rb+") as stream:
                os.fsync(stream.fileno())
            self._require_replaceable()  # it may have appeared meanwhile
            replaced = [self.path] if occupied(self.path) else []
            if self.kind.backed_up:
                self.backup = _back_up(self.path, fresh, stage)
            _copy_access(self.path, fresh)
            fresh.replace(self.path)
            self._note_replaced(replaced, [self.backup] if self.backup else [])

    def write_text(self, text: str) -> None:
        with self.staged() as fresh:
            fresh.write_text(text, encoding="utf-8", errors="backslashreplace")

    def _require_replaceable(self) -> None:
        path = self.path
        if os.path.realpath(path) in map(os.path.realpath, self.inputs):
            message = f"{path} is one of this command's inputs."
            raise ForgeError("output-is-input", message, "Name another output.")
        if path.is_dir():
            raise ForgeError("output-unwritable", f"{path} is a folder.", "Name a file inside it.")
        # An empty file or a broken link holds nothing to lose.
        if path.exists() and path.stat().st_size and not self.kind.matches(path):
            raise ForgeError(
                "output-is-input" if self.force else "output-exists",
                f"{path} exists and is not shown to be {self.kind.title}, so it is never replaced.",
                "Name another output, or move that file away.",
            )
        if occupied(path) and not self.force:
            fix = "Pass --force to replace it, or name another output."
            raise ForgeError("output-exists", f"{path} already exists.", fix)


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
    """For output that takes long to write. Work that is cut short is kept for the next run.

    `job` describes all that the content depends on, and `size` is the most that it can take.
    """
    if output.is_stream:
        message = f"{output.path} is not a regular file, and this output is written out of order."
        raise ForgeError("output-unwritable", message, "Name a file.")
    digest = format(zlib.crc32(job.encode(errors="surrogatepass")), "08x")
    work = Unfinished(output.path.with_name(f"{output.path.name}.{digest}.unfinished"))
    with explained(output.path), exit_on_termination():
        require_room(output.path, size - work.size)
        work.folder.mkdir(parents=True, exist_ok=True)
        output.findings += _other_runs(output.path, work)
        if work.has_notes:
            message = f"{output.path} was continued from where an earlier run stopped."
            output.findings.append(info("output-resumed", message))
        else:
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


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into an exit that unwinds, so that partial output is removed."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    in_main = threading.current_thread() is threading.main_thread()
    taken = [each for each in numbers if in_main and signal.getsignal(each) == signal.SIG_DFL]
    for each in taken:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in taken:
            signal.signal(each, signal.SIG_DFL)


def _back_up(path: Path, successor: Path, stage: Path) -> Path | None:
    """Copy a file under a name that no earlier backup has, unless nothing of it will be lost."""
    content = path.read_bytes() if path.exists() else b""
    if not content or (successor.exists() and content == successor.read_bytes()):
        return None
    names = (path.with_name(f"{path.name}.bak{f'.{n}' if n else ''}") for n in count())
    backup, copy = next(name for name in names if not occupied(name)), stage / "backup"
    copy.write_bytes(content)
    _copy_access(path, copy)
    return copy.rename(backup)


def _copy_access(old: Path, new: Path) -> None:
    if not old.exists():
        return
    status = old.stat()
    if sys.platform != "win32":
        with suppress(PermissionError):  # only root may give a file away; anyone may keep a group
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    new.chmod(stat.S_IMODE(status.st_mode))


def _killed_runs(folder: Path) -> Iterator[Finding]:
    for path in folder.glob(".*.partial"):
        if PARTIAL.fullmatch(path.name):
            yield _leftover(path, "a run that was killed, or is still going", "no run is going")


def _other_runs(output: Path, work: Unfinished) -> Iterator[Finding]:
    for path in output.parent.glob(f"{glob.escape(output.name)}.{'[0-9a-f]' * 8}.unfinished"):
        if path != work.folder:
            yield _leftover(path, "a run with other inputs, which can resume", "it is not wanted")


def _leftover(path: Path, whose: str, condition: str) -> Finding:
    fix = f"If {condition}: {shlex.join(['rm', '-r', str(path.absolute())])}"
    return warning("partial-output", f"{path} is the unfinished output of {whose}.", fix)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        full = failure.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise ForgeError(
            "output-unwritable",
            f"{path} cannot be written: {failure.strerror or failure}. Nothing was changed.",
            "Free some space there." if full else "Name an output in a folder you can write to.",
        ) from None
