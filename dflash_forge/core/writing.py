"""The guard that every writer passes. Output appears whole or not at all.

Even with `force`, an input is never replaced, nor is a file that is not shown to be of the kind
being written. A replaced config is backed up, and everything replaced is named in `findings`.
"""

from __future__ import annotations

import errno
import os
import re
import shlex
import shutil
import signal
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from dflash_forge.core.files import occupied
from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning

PARTIAL = re.compile(r"\.(dflash-forge|export)-[0-9a-f]{8}\.partial")


@dataclass(frozen=True)
class FileKind:
    title: str  # completes "... is not shown to be"
    matches: Callable[[Path], bool]
    backed_up: bool = False


class Guard:
    def __init__(self, path: Path, force: bool, inputs: Iterable[Path]) -> None:
        self.path, self.force, self.inputs = path, force, tuple(inputs)
        self.findings: list[Finding] = []

    def _allow(self, path: Path, kind: FileKind) -> None:
        if any(os.path.realpath(path) == os.path.realpath(each) for each in self.inputs):
            message = f"{path} is one of this command's inputs."
            raise ForgeError("output-is-input", message, "Name another output.")
        self._require_kind(path, kind)
        if occupied(path) and not self.force:
            fix = "Pass --force to replace it, or name another output."
            raise ForgeError("output-exists", f"{path} already exists.", fix)

    def _require_kind(self, path: Path, kind: FileKind) -> None:
        if path.is_dir():
            raise ForgeError("output-unwritable", f"{path} is a folder.", "Name a file inside it.")
        # An empty file or a broken link holds nothing to lose.
        if path.exists() and path.stat().st_size and not kind.matches(path):
            raise ForgeError(
                "output-is-input" if self.force else "output-exists",
                f"{path} exists and is not shown to be {kind.title}, so it is never replaced.",
                "Name another output, or move that file away.",
            )

    @contextmanager
    def _stage(self, parent: Path) -> Iterator[Path]:
        """A hidden folder on the output's file system, removed however the block ends."""
        new_parents = [each for each in (parent, *parent.parents) if not occupied(each)]
        stage = parent / f".dflash-forge-{os.urandom(4).hex()}.partial"
        with explained(self.path), exit_on_termination():
            try:
                parent.mkdir(parents=True, exist_ok=True)
                self.findings += _leftovers(parent)
                stage.mkdir()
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
                self._allow(path, kind)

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
            self._allow(self.path, self.kind)  # it may have appeared meanwhile
            replaced = [self.path] if occupied(self.path) else []
            if self.kind.backed_up:
                self.backup = _back_up(self.path, fresh, stage)
            _copy_access(self.path, fresh)
            fresh.replace(self.path)
            self._note_replaced(replaced, [self.backup] if self.backup else [])

    def write_text(self, text: str) -> None:
        with self.staged() as fresh:
            fresh.write_text(text, encoding="utf-8", errors="backslashreplace")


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
    copy.touch()
    _copy_access(path, copy)
    copy.chmod(copy.stat().st_mode | stat.S_IWUSR)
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


def _leftovers(folder: Path) -> list[Finding]:
    return [
        warning(
            "partial-output",
            f"{path} is the unfinished output of a run that was killed, or is still going.",
            f"If no run is going: {shlex.join(['rm', '-r', str(path.absolute())])}",
        )
        for path in folder.glob(".*.partial")
        if PARTIAL.fullmatch(path.name)
    ]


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
