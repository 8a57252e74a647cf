"""An output folder that appears whole or not at all."""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from dflash_forge.findings import ForgeError

Placement = Literal["hard link", "symbolic link", "copy", "written"]

# Left from an earlier export, any of these would be loaded along with the new files.
_EXPORTED = re.compile(
    r"config\.json|mask_embedding\.pt|drafter\.gguf"
    r"|model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?"
)


def check_output(output: Path, inputs: Iterable[Path], *, force: bool) -> None:
    """Refuse a folder that holds an input, and one that holds anything unless forced."""
    with _explained(output):
        if not os.path.lexists(output):
            return
        if not output.is_dir():
            raise ForgeError(
                "output-exists", f"{output} exists and is not a folder.", "Choose another -o."
            )
        for path in inputs:
            if output.samefile(path.parent) or output.samefile(path.resolve().parent):
                raise ForgeError(
                    "output-is-input",
                    f"{output} holds the input {path.name}, and export never changes its input.",
                    "Choose another folder for -o.",
                )
        if not force and any(output.iterdir()):
            raise ForgeError(
                "output-exists",
                f"{output} is not empty.",
                "Choose another -o, or pass --force to replace the drafter in it.",
            )


@contextmanager
def staged_folder(output: Path) -> Iterator[Path]:
    """A hidden folder to fill. Its files move to `output` only if the block succeeds.

    In a folder that exists, the files of an earlier export are replaced and all others stay.
    """
    with _explained(output):
        existed = output.is_dir()
        new_parents = [parent for parent in output.parents if not parent.exists()]
        stage = (output if existed else output.parent) / f".export-{secrets.token_hex(4)}.partial"
        try:
            stage.mkdir(parents=True)
            yield stage
            if existed:
                _swap_files(stage, output)
            else:
                stage.rename(output)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            for parent in new_parents:
                with suppress(OSError):  # not empty, after a success
                    parent.rmdir()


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


def _swap_files(stage: Path, output: Path) -> None:
    fresh = sorted(stage.iterdir())
    stale = [
        path
        for path in output.iterdir()
        if (_EXPORTED.fullmatch(path.name) or (stage / path.name).exists()) and not path.is_dir()
    ]
    moves = [(path, stage / f"old-{path.name}") for path in stale]
    moves += [(path, output / path.name) for path in fresh]
    done = []
    try:
        for source, destination in moves:
            source.rename(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        raise


@contextmanager
def _explained(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        full = problem.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise ForgeError(
            "output-unwritable",
            f"Cannot write {output}: {problem.strerror or problem}. Nothing was left behind.",
            "Free some space, or choose another -o." if full else "Choose another folder for -o.",
        ) from problem
