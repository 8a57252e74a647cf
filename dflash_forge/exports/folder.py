"""An export's folder. A record in it shows what export wrote, and only that is ever removed."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

from dflash_forge.checkpoint.table import MASK_FILE
from dflash_forge.core import jsontext
from dflash_forge.core.files import occupied
from dflash_forge.core.findings import ForgeError, too_new, warning
from dflash_forge.core.progress import Progress
from dflash_forge.core.writing import PARTIAL, Guard, explained
from dflash_forge.drafters.drafter import CONFIG_NAME

GGUF_NAME, CARD_NAME = "drafter.gguf", "README.md"
RECORD_NAME, RECORD_VERSION = ".dflash-forge-export.json", 1

FileOrigin = Literal["clone", "copy", "written"]

_WEIGHTS = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?")
_FICLONE = 0x40049409
_BLOCK = 1 << 20


@dataclass
class Stage:
    """The new export's files, in a hidden folder until all of them are there."""

    path: Path
    progress: Progress
    origins: dict[str, FileOrigin] = field(default_factory=dict)

    def new_file(self, name: str) -> Path:
        self.origins[name] = "written"
        return self.path / name

    def write(self, name: str, text: str) -> None:
        self.new_file(name).write_text(text, encoding="utf-8")

    def place(self, source: Path, name: str, *, copy: bool) -> None:
        """Never a link: a trainer that saves in place would change the served weights."""
        size, hole = source.stat().st_size, bytes(_BLOCK)
        with source.open("rb") as reader, (self.path / name).open("wb") as writer:
            if not copy and _clone(reader, writer):
                self.origins[name] = "clone"
                return
            while block := reader.read(_BLOCK):
                if block == hole:
                    writer.seek(_BLOCK, os.SEEK_CUR)
                else:
                    writer.write(block)
                self.progress("Copying", reader.tell(), size)
            writer.truncate()
        self.origins[name] = "copy"


def _clone(reader: BinaryIO, writer: BinaryIO) -> bool:
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # the file system cannot
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
            return True
    return False


class ExportFolder(Guard):
    """`extras` are the files that this export adds to the weights and the config."""

    def __init__(
        self, path: Path, extras: Collection[str], *, force: bool, inputs: Iterable[Path]
    ) -> None:
        super().__init__(path, force, inputs)
        self.names = {CONFIG_NAME, GGUF_NAME, MASK_FILE, *extras}
        self.unchanged: dict[str, tuple[int, int]] = {}  # so that no file is hashed twice
        self.edited: list[Path] = []  # the former export's, but now the user's
        with explained(path):
            if occupied(path) and not path.is_dir():
                message = f"{path} exists and is not a folder."
                raise ForgeError("output-exists", message, "Choose another -o.")
            self._former_export()

    @contextmanager
    def staged(self, progress: Progress) -> Iterator[Stage]:
        """An empty folder to fill. Its files replace the former export once the block succeeds."""
        with self._stage(self.path if self.path.is_dir() else self.path.parent) as stage:
            fresh = stage / "new"
            fresh.mkdir()
            yield Stage(fresh, progress)
            digests = {file.name: _sha256(file) for file in sorted(fresh.iterdir())}
            record = jsontext.dump_json({"version": RECORD_VERSION, "sha256": digests})
            (fresh / RECORD_NAME).write_text(record, encoding="utf-8")
            if occupied(self.path):
                self._swap(fresh, stage)
            else:
                fresh.rename(self.path)

    def _former_export(self) -> list[Path]:
        """The files to remove. Raises if any file in the way may hold what no other does."""
        present = sorted(self.path.iterdir()) if self.path.is_dir() else []
        recorded = self._record()
        ours = {p for p in present if self._is_unchanged(p, recorded.get(p.name))}
        in_the_way = [
            path
            for path in present
            if path in ours or path.name in self.names or _WEIGHTS.fullmatch(path.name)
        ]
        self.edited = [p for p in present if p.name in recorded and p not in in_the_way]
        inputs = {os.path.realpath(each) for each in self.inputs}
        for path in (*in_the_way, *(self.path / name for name in sorted(self.names))):
            if os.path.realpath(path) in inputs:
                message = f"{self.path} holds the input {path.name}, which is never changed."
                raise ForgeError("output-is-input", message, "Choose another folder for -o.")
        for path in in_the_way:  # first, so that --force is advised only where it would help
            if path.name not in recorded:
                raise self._refusal(path, "is not shown to be a drafter's file that export wrote")
            if path not in ours:
                raise self._refusal(path, "has changed since export wrote it")
        if not self.force and not all(PARTIAL.fullmatch(path.name) for path in present):
            fix = "Choose another -o, or pass --force to write into it."
            raise ForgeError("output-exists", f"{self.path} is not empty.", fix)
        return in_the_way

    def _record(self) -> dict[str, object]:
        if not occupied(path := self.path / RECORD_NAME):
            return {}
        match jsontext.read_json(path).value:
            case {"version": int(version)} if version > RECORD_VERSION:
                raise too_new(path, "export record", version, RECORD_VERSION)
            case {"version": 1, "sha256": dict(digests)}:
                return digests
        raise self._refusal(path, "is damaged")

    def _is_unchanged(self, path: Path, digest: object) -> bool:
        if not (digest and path.is_file()):
            return False
        stamp = path.stat().st_ino, path.stat().st_ctime_ns
        if self.unchanged.get(path.name) != stamp and _sha256(path) != digest:
            return False
        self.unchanged[path.name] = stamp
        return True

    def _refusal(self, path: Path, cause: str) -> ForgeError:
        return ForgeError(
            "output-is-input" if self.force else "output-exists",
            f"{path} {cause}, so it is never replaced.",
            "Choose another -o, or move that file away.",
        )

    def _swap(self, fresh: Path, stage: Path) -> None:
        former = self._former_export()  # a file may have appeared or changed meanwhile
        leaving = filter(occupied, [*former, self.path / RECORD_NAME])
        moves = [(path, stage / f"old-{path.name}") for path in leaving]
        moves += [(path, self.path / path.name) for path in sorted(fresh.iterdir())]
        done = []
        try:
            for source, destination in moves:
                if occupied(destination):
                    raise OSError(errno.EEXIST, f"{destination.name} is in the way")
                source.rename(destination)
                done.append((source, destination))
        except BaseException:
            for source, destination in reversed(done):
                destination.rename(source)
            raise
        self._note_replaced(former, [])
        for path in self.edited:
            message = f"{path} was edited after the former export, so it was left as it is."
            fix = "It describes the former drafter: update it or delete it before you publish."
            self.findings.append(warning("output-kept", message, fix))


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        for block in iter(partial(stream.read, _BLOCK), b""):
            digest.update(block)
    return digest.hexdigest()
