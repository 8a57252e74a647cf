"""The servers of a Compose file, of Kubernetes objects, of a fragment, or of a file of flags."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from yaml import Node

from dflash_forge.engines.engine import Engine
from dflash_forge.engines.launch.line import LaunchLine, Setting, Settings
from dflash_forge.engines.launch.manifests.compose import Project
from dflash_forge.engines.launch.manifests.document import (
    PLACEHOLDER,
    Document,
    entries,
    items,
    pairs,
    string,
)
from dflash_forge.engines.launch.manifests.kubernetes import pod_container
from dflash_forge.engines.launch.manifests.workload import Workload
from dflash_forge.engines.launch.servers import (
    are_flags,
    line_of_arguments,
    script_of,
    started_by,
    syntaxes,
)
from dflash_forge.engines.launch.shell import Budget, unreadable
from dflash_forge.engines.launch.syntax import LaunchSyntax

_OF_A_SERVER = {
    *("--host", "--port", "--served-model-name", "--gpu-memory-utilization", "--max-model-len"),
    *("--tensor-parallel-size", "--tp-size", "--context-length", "--ctx-size"),
}
_BESIDE_AN_IMAGE = {"environment", "env_file", "env", "envFrom", "volumes", "ports"}
_OF_A_CONTAINER = {"command", "entrypoint", "args", "modelFormat"}
_OF_KUBERNETES = {"args", "env", "envFrom", "volumeMounts", "modelFormat", "workingDir"}
_NOT_STARTED = ("initContainers", "metadata", "status", "data")


def servers_in_yaml(text: str, path: Path | None) -> list[LaunchLine]:
    document = Document(text, path)
    if not (found := workloads(document)):
        return list(_of_settings_alone(document))
    lines = [line for workload in found for line in _in_container(workload)]
    for workload in () if lines else found:
        _refuse_script(workload)
    return lines


def _refuse_script(workload: Workload) -> None:
    """It may well start a server, so the file must not pass for one that starts none."""
    if name := re.search(r"(?<![^\s'\"])[^\s'\"]+\.sh\b", " ".join(workload.values)):
        here = workload.container.outside(name[0])
        if here or any(engine.name in workload.container.image.value for engine, _ in syntaxes()):
            cause = f"starts none of its servers itself: it runs {name[0]}, which was not read"
            raise unreadable(cause, f"Give {here or 'that script'} in its place, with the drafter.")


def workloads(document: Document) -> list[Workload]:
    project, budget = cache(lambda: Project(document)), Budget()
    found = []
    for root in document.roots:
        for node, holder, key in _containers(entries(root).get("services", root), None, ""):
            if key == "containers" or _OF_KUBERNETES & entries(node).keys() or string(root, "kind"):
                found.append(pod_container(document, node, holder, budget))
            else:
                found.append(project().service(node, root))
    return found


def _containers(
    node: Node, holder: Node | None, key: str
) -> Iterator[tuple[Node, Node | None, str]]:
    """Each with the mapping that holds it, and its key there."""
    keys = entries(node)
    is_container = _OF_A_CONTAINER & keys.keys() or (
        string(node, "image") and (key == "containers" or _BESIDE_AN_IMAGE & keys.keys())
    )
    if is_container and "containers" not in keys:
        yield node, holder, key
        return
    for item in items(node):
        yield from _containers(item, holder, key)
    for name, value in keys.items():
        if not (name in _NOT_STARTED or name.startswith("x-")):
            yield from _containers(value, node, name)


def _in_container(workload: Workload) -> Iterator[LaunchLine]:
    container, script = workload.container, script_of(workload.values)
    (command,) = script.commands
    container.words = command.words
    lines = list(started_by(command, script, nested=False, workload=workload))
    found = _engine_of(value.partition("=")[0] for value in workload.values)
    if found and not lines and container.entrypoint is None and are_flags(command.words):
        # Its image is not named, or has a name that tells nothing.
        words, variables = command.words, container.environment
        lines = [LaunchLine(*found, script, command, words, variables, container)]
    for line in lines:
        if PLACEHOLDER.search(" ".join([container.image.value, *line.read_flags.values()])):
            raise workload.document.template()
        yield replace(line, workload=workload, unread=(*line.unread, *_unread(line, workload)))


def _unread(line: LaunchLine, workload: Workload) -> Iterator[str]:
    yield from workload.unread
    if line.syntax.takes_variables or (line.outer and ":-" in line.script.text):
        yield from workload.unread_variables
    if not line.speculates:  # an image or an operator may add these to the command, as KServe does
        yield from (name for name, value in line.environment.items() if "--spec" in value)


def read_settings(document: Document, syntax: LaunchSyntax) -> Settings:
    """As both engines turn them into arguments, which they put before those of the line."""
    if len(document.roots) > 1 or any(string(root) or items(root) for root in document.roots):
        cause = "is not one mapping from flags to their values"
        raise document.unreadable(cause, "Write each as `name: value`.")
    found = []
    for name, (key, node) in pairs(next(iter(document.roots), None)).items():
        value = document.value(node)
        if value is not False and value != []:
            values = [] if value is True else value if isinstance(value, list) else [value]
            place = key.start_mark.index, document.end(node)
            found.append(Setting(syntax.long_name(f"--{name}"), list(map(str, values)), *place))
    return Settings(document.name, document.text, tuple(found))


def _of_settings_alone(document: Document) -> Iterator[LaunchLine]:
    found = _engine_of(f"--{key}" for root in document.roots for key in entries(root))
    if not (found and (flag := found[1].settings_file)):
        return
    engine, syntax = found
    settings = read_settings(document, syntax)._replace(is_alone=True)
    arguments = [word for each in settings.entries for word in (each.name, *each.values)]
    if document.path and document.path.suffix in (".yaml", ".yml"):
        arguments = [flag, str(document.path)]
    if settings.entries:
        yield replace(line_of_arguments(engine, arguments, settings.origin), settings=settings)


def _engine_of(flags: Iterable[str]) -> tuple[Engine, LaunchSyntax] | None:
    """The one whose own flags these are. A lone `model` or `dtype` could be any program's."""
    names = {flag.partition(".")[0].replace("_", "-") for flag in flags}
    scores = {}
    for engine, syntax in syntaxes():
        known = names & syntax.flags.keys()
        is_served = syntax.target in known and names & _OF_A_SERVER
        if is_served or any(name.startswith("--spec") for name in known):
            scores[engine, syntax] = len(known)
    return max(scores, key=scores.__getitem__, default=None)
