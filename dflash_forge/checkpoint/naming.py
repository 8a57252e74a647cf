"""The short ways in which people name one file or folder of a hub repo."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TypeVar

from dflash_forge.checkpoint.folders import WEIGHT_SUFFIXES, ambiguous, stays_inside
from dflash_forge.core import files, hub
from dflash_forge.core.findings import ForgeError

T = TypeVar("T")

DRAFTER_FOLDER = "dflash"  # where a target keeps its drafter

_SHORT = re.compile(
    r"(?P<host>hf://|(?:https?://)?(?:huggingface|hf)\.co/)?(?P<id>(?P<owner>\w[\w.-]*)/[\w.-]+)"
    r"(?::(?P<type>[A-Za-z][\w.-]*)|/(?!(?:tree|blob|resolve|raw)/)(?P<path>[^@]+?)/?)"
    r"(?:@(?P<revision>\S+))?",
    re.ASCII,
)
_DRAFTER = re.compile("dflash|dspark|draft", re.IGNORECASE)


def spelled_out(source: T, *, as_drafter: bool = False) -> T | str:
    """The URL for org/name:Q8_0, org/name/file.gguf or org/name/dflash. Anything else as it is."""
    short = isinstance(source, str) and _SHORT.fullmatch(source.strip())
    if not short or files.occupied(Path(str(source))):
        return source
    repo, path = hub.Repo(short["id"], short["revision"]), short["path"]
    if not path:
        names = hub.known_files(repo, short["type"])
        return gguf_url(repo, names, short["type"], as_drafter=as_drafter)
    # Most such names are mistyped paths, which the hub need not hear of.
    is_model = path.lower().endswith(WEIGHT_SUFFIXES) or path.split("/")[0] == DRAFTER_FOLDER
    is_on_hub = short["host"] or (is_model and not files.occupied(Path(short["owner"])))
    return hub.file_url(repo, path) if is_on_hub and stays_inside(path) else source


def gguf_url(repo: hub.Repo, names: list[str], quantization: str, *, as_drafter: bool) -> str:
    """A target's repo may keep a drafter among its own files, as dflash-NAME.gguf."""
    ggufs = [name for name in names if name.lower().endswith(".gguf")]
    if not ggufs:
        message = f"No GGUF file was found for {repo}, as a path or on the hub."
        raise ForgeError("hub-not-found", message, "Check the spelling, or give the file's URL.")
    if as_drafter:
        ggufs = list(filter(_DRAFTER.search, ggufs)) or ggufs
    if name := choose_gguf(repo, ggufs, quantization):
        return hub.file_url(repo, name)
    raise ambiguous(repo, ggufs, f"no {quantization} file")


def choose_gguf(place: Path | hub.Repo, ggufs: list[str], quantization: str = "") -> str | None:
    """The only one, or the only one of that type. Several are refused."""
    wanted = re.compile(rf"(^|[-./]){re.escape(quantization)}([-./]|$)", re.IGNORECASE)
    found = list(filter(wanted.search, ggufs)) if quantization else ggufs
    if len(found) > 1:
        raise ambiguous(place, found)
    return found[0] if found else None
