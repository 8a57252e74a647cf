"""Rules on what reaches a server from its launch file: its models, and its arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dflash_forge.core import files
from dflash_forge.core.findings import Finding, error, listed, warning
from dflash_forge.core.redaction import without_secrets
from dflash_forge.engines.launch.container import OF_A_MODEL, Container
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch.mistakes import mistakes
from dflash_forge.engines.launch.syntax import is_variable, refused
from dflash_forge.rules.rule import Outcomes, rule

_UNSEEN = "launch-path-unseen"
_WRITE_NO_MODEL = ("export", "set", "cd", "echo", "pip", "pip3", "sleep", "ulimit", "nvidia-smi")


@rule("container-sees")
def container_sees(launch: LaunchLine) -> Outcomes:
    """The drafter, the target and the settings file are where the container will look for them."""
    if not (launch.container and launch.container.is_new):
        return
    named = {
        "drafter": launch.speculation.drafter,
        "target": launch.flags.get(launch.syntax.target),
        "settings file": launch.flags.get(launch.syntax.settings_file or ""),
    }
    for role, name in named.items():
        if not name or is_variable(name):
            continue
        for finding in _obstacles(launch, launch.container, role, name):
            # That the other two were not read is reported where they are opened.
            if finding.code == _UNSEEN or role == "drafter":
                yield launch.quoting(finding, name)


def _obstacles(line: LaunchLine, container: Container, role: str, name: str) -> Iterator[Finding]:
    source, here = container.source(name), Path(line.on_this_machine(name))
    if not (name.startswith(("/", ".", "~")) or files.occupied(here)):
        return  # a hub id
    if isinstance(source, str):
        yield _unchecked(f"The {role}, {name}, lies in {source}")
    elif source is None:
        yield _unmounted(line, container, role, name)
    elif link := next(_links_out(container, name), None):
        yield error(
            _UNSEEN,
            f"The container cannot read the {role}: {link} is a link to "
            f"{container.followed(link)}, which is under none of its mounts.",
            "Mount a folder that holds the links and what they lead to (in the hub cache, the "
            "whole models--… folder), or mount a copy made with `cp -rL`.",
        )
    elif not files.occupied(here):
        lacks = f"The {role}, {name}, is mounted from {source}, which does not exist here"
        is_beside = container.is_here and files.occupied(source.parent) and not _may_fetch(line)
        fix = "Correct the path or the mount, unless the server runs on another machine."
        yield warning(_UNSEEN, f"{lacks}.", fix) if is_beside else _unchecked(lacks)


def _unmounted(line: LaunchLine, container: Container, role: str, name: str) -> Finding:
    """An engine's own image holds no models. Any other may."""
    here = Path(line.on_this_machine(name)).absolute()
    is_here = files.occupied(here)
    mounts = listed(list(map(str, container.mounts))) or "it has none"
    unmounted = f"The {role}, {name}, is under none of the container's mounts ({mounts})"
    is_placed = name.startswith("/") or container.workdir or not container.mounts
    # A cluster may add mounts.
    is_certain = line.has_engine_image and (is_here or container.is_here)
    if _may_fetch(line) or not is_placed or not (is_here or is_certain):
        return _unchecked(f"{unmounted}, so it can only be in the image or be fetched at the start")
    fix = "Mount its folder, and give the path that it has inside the container."
    if is_here and (inside := container.inside(here)):
        fix = f"Give the path that it has inside the container: {inside}."
    elif is_here:
        fix = f"Mount {here} at {container.place(name)}."
    if is_certain:
        return error(_UNSEEN, f"{unmounted}, so the server will not find it.", fix)
    return warning(_UNSEEN, f"{unmounted}, so the server finds it only if the image has it.", fix)


def _may_fetch(line: LaunchLine) -> bool:
    """Whether something else runs in the container, which could bring the model."""
    others = (each.words[0].value for each in line.script.commands if each.end != line.command.end)
    return bool(line.outer) and any(w not in _WRITE_NO_MODEL and "=" not in w for w in others)


def _links_out(container: Container, name: str) -> Iterator[str]:
    paths = [name]
    with suppress(OSError):  # it is a file, or is not there
        if folder := container.outside(container.followed(name)):
            found = filter(OF_A_MODEL.fullmatch, os.listdir(folder))  # noqa: PTH208  names only
            paths += [f"{name.rstrip('/')}/{each}" for each in sorted(found)]
    return (path for path in paths if container.source(container.followed(path)) is None)


def _unchecked(cause: str) -> Finding:
    message = f"{cause}. What the server finds there was not checked."
    return warning("launch-line-partly-read", message, "Run this command in the container too.")


@rule("arguments-arrive")
def arguments_arrive(launch: LaunchLine) -> Outcomes:
    """Each flag is a word that the engine takes for one."""
    yield from mistakes(launch)
    yield from _repeated_program(launch)
    if launch.workload and (numbers := launch.workload.numbers):
        values = without_secrets(listed([each.value.text for each in numbers]), launch.secrets)
        message = f"Compose and Kubernetes refuse arguments that are not strings: {values}."
        yield refused(message, "Put each in quotes.", launch.quote_at(numbers[0].start))


def _repeated_program(line: LaunchLine) -> Iterator[Finding]:
    """The image's entrypoint is the server, and takes the whole command for its arguments."""
    container, pattern = line.container, line.syntax.entrypoint
    if not (container and pattern and line.has_engine_image) or line.unread:
        return
    if container.entrypoint is not None or not re.search(pattern, f"{container.image.value}:"):
        return
    image, first = container.image, next(iter(container.words), None)
    if first and first.is_known and first not in line.arguments and first.value[:1] != "-":
        found = refused(
            f"The image {image.shown} starts the server itself, which then gets `{first.shown}` "
            "as an argument.",
            "Begin with the server's own arguments, or give the container another entrypoint.",
            line.quote_word(first),
        )
        yield found if line.has_own_image else replace(found, severity="warning")
