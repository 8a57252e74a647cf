"""Reading files: their bytes, text as people save it, and the data in this package."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from dflash_forge.core.findings import ForgeError

PathLike = str | os.PathLike[str]
PATHS = (str, os.PathLike)


def is_in_memory(name: object) -> bool:
    """Whether this stands for a Python object, as "<state_dict>" does, and not for a path."""
    return isinstance(name, str) and name.startswith("<") and name.endswith(">")


def path_text(source: object) -> str:
    """As it was given. Every argument that must be a path comes through here."""
    if not isinstance(source, PATHS):
        raise ForgeError(
            "option-invalid",
            f"An object of type {type(source).__name__} was given in place of a path.",
            "Pass a str or a Path. Where a drafter is asked for, a state dict or a module will do.",
        )
    return os.fspath(source)


def as_path(source: PathLike) -> Path:
    return Path(os.path.expanduser(path_text(source)))  # noqa: PTH111  Path's raises on ~nobody


def occupied(path: Path) -> bool:
    """Whether anything, even a dangling link, has this name."""
    return os.path.lexists(path)


@contextmanager
def open_binary(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading, with every operating-system failure explained."""
    try:
        with path.open("rb") as stream:
            yield stream
    except (FileNotFoundError, NotADirectoryError):
        message, fix = f"{path} does not exist.", "Check the path."
        if occupied(path):
            message = f"{path} is a link to {path.readlink()}, which does not exist."
            fix = "Download it again; when copying from the hub cache, follow links (cp -rL)."
        raise ForgeError("file-not-found", message, fix) from None
    except OSError as failure:
        is_folder = isinstance(failure, IsADirectoryError)
        fix = "Name a file inside it." if is_folder else "Check its permissions and its disk."
        message = f"{path} cannot be read: {failure.strerror}."
        raise ForgeError("file-unreadable", message, fix) from None


def read_start(path: Path, count: int) -> bytes:
    with open_binary(path) as stream:
        return stream.read(count)


def read_bytes(path: Path, limit: int) -> bytes:
    if len(data := read_start(path, limit + 1)) > limit:
        raise too_large(str(path), limit)
    return data


def read_text(path: Path, limit: int) -> str:
    return decode_saved_text(read_bytes(path, limit), str(path))


def decode_saved_text(data: bytes, origin: str) -> str:
    """The text of a user's file, which must hold something."""
    text = decode_text(data, origin)
    if problem := impostor(text.lstrip()[:512].encode(), origin):
        raise problem
    return text


def decode_text(data: bytes, origin: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with every line ending turned into a newline."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as failure:
        line = data.count(b"\n", 0, failure.start) + 1
        raise ForgeError(
            "text-encoding",
            f"{origin} is not UTF-8 or UTF-16 text (line {line}).",
            "If it is the file you meant, save it as UTF-8.",
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def impostor(start: bytes, origin: str) -> ForgeError | None:
    """Recognise what a failed download leaves in place of the real file."""
    text = start[:512].removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if not start:
        return ForgeError("file-empty", f"{origin} is empty.", "Download or save it again.")
    if text.startswith(b"version https://git-lfs"):
        return ForgeError(
            "file-lfs-pointer",
            f"{origin} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull` in that repository, or use `hf download`.",
        )
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        return ForgeError(
            "file-html",
            f"{origin} is an HTML page (an error, login or preview page), not the file itself.",
            "Download it again with `hf download`, or from a /resolve/ link instead of /blob/.",
        )
    return None


def past_limit(message: str) -> ForgeError:
    return ForgeError("limit-exceeded", message, "Check that it is the file you meant.")


def too_large(origin: str, limit: int) -> ForgeError:
    return past_limit(f"{origin} is larger than {limit:,} bytes, the limit for this kind of file.")


def in_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{max(size / 1e6, 0.1):.1f} MB"


def data_folder(name: str) -> Path:
    """A wheel holds these inside the package; a checkout holds them beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def bundled_records(kind: str) -> list[dict[str, Any]]:
    paths = sorted((data_folder("reference_configs") / kind).glob("*.json"))
    return [json.loads(path.read_bytes()) for path in paths]
