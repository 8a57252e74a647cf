"""Telling what each thing that a user has is: a log, a launch file, a server, a model, a report."""

from __future__ import annotations

import io
import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from dflash_forge.checkpoint.naming import spelled_out
from dflash_forge.checkpoint.open import is_weights_file
from dflash_forge.core import files, hub, jsontext, limits
from dflash_forge.core.advice import forge_command, shell_path
from dflash_forge.core.findings import ForgeError, listed
from dflash_forge.core.typed_json import HIDDEN
from dflash_forge.drafters.drafter import CONFIG_NAME, OWN_HEAD, has_drafter_keys, open_drafter
from dflash_forge.drafters.registry import LANGUAGE_MODEL
from dflash_forge.engines.launch.read import launch_lines, meant
from dflash_forge.engines.logs.read import looks_like_log, read_log
from dflash_forge.engines.release import Release
from dflash_forge.measure.reports import any_report
from dflash_forge.targets.config import DRAFTER_NAME
from dflash_forge.targets.load import as_target

Kind = Literal["log", "launch", "server", "drafter", "target", "report", "release", "unknown"]

_PIPED, _TYPED = "standard input", "the text"
_HEAD = 1 << 20  # bytes; a launch file is shorter, and a report says in so many that it is one
_LOOK = 1 << 16  # at so much, to tell a log
_MOST_FILES = 200  # of a folder, the newest
_REPORT = re.compile(r'"findings": *\[|"format": *"dflash-forge-')
_MODEL_CONFIG = re.compile(r'"(architectures|model_type|hidden_size)"\s*:')
_ADDRESS = re.compile(r"https?://\S+|localhost(/\S*)?|\S+:[0-9]{1,5}(/\S*)?|([0-9]+\.){3}[0-9]+")
_LOG_NAME = re.compile(r".*\.(log|out|err)(\.[0-9]+|\.gz)*")
_LAUNCH_NAME = re.compile(r".*\.(sh|sbatch|slurm|ps1|bat|cmd|ya?ml|service)")
_FILE_NAME = re.compile(rf"{_LOG_NAME.pattern}|{_LAUNCH_NAME.pattern}|.*\.(txt|json|gguf)")
_SUCH_THINGS = (
    "Give a server's log, its launch file or its line in quotes, its address, a drafter, a target, "
    "or what dflash-forge printed with --json."
)


@dataclass(frozen=True)
class Thing:
    name: str
    kind: Kind  # what it was taken for
    content: Any = field(default=None, metadata=HIDDEN)  # as it was read; a ForgeError if it failed


def things_of(sources: Sequence[files.PathLike]) -> list[Thing]:
    """One that is not understood is passed over, unless there is nothing else."""
    things = [
        each for name in dict.fromkeys(map(files.path_text, sources)) for each in _things_in(name)
    ]
    # One of a job's two streams is often empty, and a log tells how its server was launched.
    refusals = [each.content for each in things if each.kind == "unknown" and each.content]
    if refusals and not any(each.kind == "log" for each in things):
        raise refusals[0]
    if all(each.kind == "unknown" for each in things):
        message = f"Cannot tell what to take {listed([each.name for each in things])} for."
        raise ForgeError("file-unrecognised", message, _SUCH_THINGS)
    return things


def point_to_doctor(source: files.PathLike | None, *kinds: Kind) -> None:
    """For a command that has been given a file which it cannot use."""
    path = files.as_path(source or "")
    if not os.path.isfile(path):  # noqa: PTH113  Path.is_file raises on a long name
        return
    thing = Thing("", "log") if _LOG_NAME.fullmatch(path.name) else None
    with suppress(ForgeError):
        thing = thing or _read(io.BytesIO(files.read_start(path, _LOOK)), str(path), path)
    if thing and thing.kind in kinds:
        message = f"{path} is a {thing.kind} file, which this command does not take here."
        fix = f"Run `{forge_command('doctor', shell_path(path))}`"
        raise ForgeError("file-for-doctor", message, fix)


def _things_in(name: str) -> list[Thing]:
    """One, unless it is a folder that holds no model. Raises ForgeError if it is not there."""
    path = files.as_path(name)
    if name == "-":
        return [_piped() or Thing(_PIPED, "unknown")]
    if name and os.path.isdir(path):  # noqa: PTH112
        model = None if path == Path() else _model(name)
        return [model] if model else _things_found_in(path)
    if name and files.occupied(path):
        try:
            return [_file(path) or Thing(name, "unknown")]
        except ForgeError as failure:
            if failure.finding.code not in ("file-empty", "launch-line-unreadable"):
                raise
            return [Thing(name, "unknown", failure)]
    if re.search(r"\s", name.strip()) and not _FILE_NAME.fullmatch(name.partition(" -")[0]):
        return [_read(io.BytesIO(os.fsencode(name)), _TYPED) or Thing(_TYPED, "unknown")]
    if re.fullmatch(r"[\w.-]+(@|==)[\w.+-]+", name):
        return [Thing(name, "release", Release.parse(name))]
    name = str(spelled_out(name))
    if hub.is_hub_id(name) and not _FILE_NAME.fullmatch(name.partition("/blob/")[0]):
        model = _model(name)
        if model and isinstance(model.content, ForgeError):
            raise model.content
        return [model or Thing(name, "unknown")]
    if _ADDRESS.fullmatch(name):
        return [Thing(name, "server")]
    raise ForgeError("file-not-found", f"{name or 'An empty name'} does not exist.", _SUCH_THINGS)


def _piped() -> Thing | None:
    piped: Any = None if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer
    if not (piped and (stream := io.BufferedReader(piped, _HEAD)).peek()):
        fix = "Most logs go to standard error: docker logs NAME 2>&1 | dflash-forge doctor -"
        raise ForgeError("file-empty", "Nothing came on standard input.", fix)
    return _read(stream, _PIPED)


def _things_found_in(folder: Path) -> list[Thing]:
    """Of each kind the newest, among the folder itself, what it holds, and its logs/."""
    paths = [*folder.glob("[!.]*"), *folder.glob("log*/*")]
    paths = sorted(filter(Path.exists, paths), key=lambda each: each.stat().st_mtime, reverse=True)
    newest: dict[Kind, Thing] = {}
    for path in [folder, *paths[:_MOST_FILES]]:
        is_needless = "log" in newest and _LOG_NAME.fullmatch(path.name)
        with suppress(ForgeError):
            if not is_needless and (thing := _found(path)):
                newest.setdefault(thing.kind, thing)
    if not newest:
        message = f"{folder.absolute()} holds no log, launch file, drafter or report."
        raise ForgeError("file-not-found", message, f"{_SUCH_THINGS} For a pipe, give -.")
    # A line or a config names its own models, and those that lie beside it may be others.
    named = [newest["log"].content.drafter] if "log" in newest else []
    named += [newest["launch"].content.speculation.drafter] if "launch" in newest else []
    drafter = Path(newest["drafter"].name).resolve() if "drafter" in newest else None
    if drafter and any(named) and drafter.name not in [Path(each or "").name for each in named]:
        del newest["drafter"]
    return [each for each in newest.values() if each.kind != "target" or len(newest) == 1]


def _found(path: Path) -> Thing | None:
    """Nobody named it, so it must plainly be about a drafter or its server."""
    is_file = path.is_file() and _FILE_NAME.fullmatch(path.name)
    match thing := _model(str(path)) if path.is_dir() else _file(path) if is_file else None:
        case Thing(_, "drafter", ForgeError()):
            return thing if DRAFTER_NAME.search(path.name) else None
        case Thing(_, "log", log):
            return thing if log.release and (log.echo or log.failures or log.has_served) else None
        case Thing(_, "release"):  # what was once asked for need not be what runs
            return None
    return thing


def _file(path: Path) -> Thing | None:
    if re.search(r"\.(zip|7z|tar|tgz|tar\.gz|xz|zst|bz2)$", path.name) and ".pth" not in path.name:
        raise ForgeError("file-unrecognised", f"{path} is an archive.", "Unpack it first.")
    if is_weights_file(path):
        return _model(str(path))
    with files.open_binary(path) as stream:
        return _read(stream, str(path), path if path.is_file() else None)


def _read(stream: Any, name: str, path: Path | None = None) -> Thing | None:
    """By its content, since a pipe has no suffix and people save a log under any."""
    stream = io.BufferedReader(stream, _HEAD)
    head = stream.peek()
    if problem := files.impostor(head, name):
        raise problem
    # It may end in the middle of a character, and a log may hold any bytes.
    text = io.TextIOWrapper(io.BytesIO(head), json.detect_encoding(head), "replace").read()
    is_object, is_log = text.lstrip().startswith(("{", "//")), looks_like_log(text[:_LOOK])
    if is_object and _REPORT.search(text):
        document = jsontext.decode_json_object(stream.read(limits.LARGE_JSON_BYTES), name)
        return Thing(name, "report", any_report(document.value, name))
    is_config = is_object and not is_log and _MODEL_CONFIG.search(text)
    if path and (path.name == CONFIG_NAME or is_config):
        return _model(name)
    refusal = None
    try:
        lines = [] if is_log or "\0" in text else launch_lines(text, path)
        if lines := [line for line in lines if line.options or line.container]:  # not mere prose
            return Thing(name, "launch", replace(meant(lines), origin=name))
    except ForgeError as failure:
        refusal = failure
    log = read_log(stream, name)
    if is_log or log.failures or log.has_served or (log.echo and not refusal):
        return Thing(name, "log", log)
    # Prose and other programs mention an engine too, and are no broken launch files.
    if refusal and (path is None or _LAUNCH_NAME.fullmatch(path.name)):
        raise refusal
    return Thing(name, "release", log.release) if log.banner else None  # as `pip freeze` gives it


def _model(name: str) -> Thing | None:
    """Weights outrank a config, since people copy the target's into a drafter's folder."""
    if hub.is_hub_id(name) and not DRAFTER_NAME.search(name) and as_target(name):
        return Thing(name, "target")  # without a request for each shard
    try:
        drafter = open_drafter(name)
    except ForgeError as failure:
        return Thing(name, "target") if as_target(name) else Thing(name, "drafter", failure)
    raw = drafter.config.raw if drafter.config else {}
    is_drafter = has_drafter_keys(raw) or bool(DRAFTER_NAME.search(str(raw.get("architectures"))))
    if drafter.anatomy and drafter.variant.name != "unknown":
        is_drafter = drafter.variant.name not in (LANGUAGE_MODEL.name, OWN_HEAD)
    if not is_drafter and as_target(name):
        return Thing(name, "target")
    return Thing(name, "drafter", drafter) if is_drafter or drafter.unusable else None
