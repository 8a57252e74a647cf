"""Which commands start a server, and which of their words are its arguments."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from dflash_forge.core.redaction import is_secret_name
from dflash_forge.engines.engine import Engine, all_engines
from dflash_forge.engines.launch.container import Container, docker_container
from dflash_forge.engines.launch.line import LaunchLine, Outer
from dflash_forge.engines.launch.scripts.bash import parse_script
from dflash_forge.engines.launch.scripts.expansion import ARGUMENTS
from dflash_forge.engines.launch.scripts.nested import inner_script, is_single_quoted
from dflash_forge.engines.launch.shell import BASH, Command, Script, Word
from dflash_forge.engines.launch.syntax import LaunchSyntax, is_variable

if TYPE_CHECKING:
    from dflash_forge.engines.launch.manifests.workload import Workload

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_TAKES_A_SCRIPT = re.compile(r"-[lexiu]*c[lexiu]*|--wrap")  # of a shell, and of sbatch
# These name a server without starting it.
_BYSTANDERS = re.compile(
    r"echo|printf|Write-\w+|p?kill(all)?|pgrep|pidof|taskkill|(Stop|Get)-Process|e?grep|ps|awk|sed"
    r"|which|type|hash|c?make|ninja|git|pip3?|cp|mv|ln|rm|ls|ldd|chmod|cat|tail|tee"
    r"|curl|wget|systemctl|journalctl|logs|stop|restart|inspect|(kill|has)-session|attach|Test-Path"
)
_ASKS_ONLY = {"--help", "-h", "--version", "--list-devices"}


def line_of_arguments(engine: Engine, arguments: Sequence[str], origin: str) -> LaunchLine:
    """The line that gives the engine's server these arguments, with no shell between."""
    assert engine.launch_syntax
    program = engine.launch_syntax.programs[0].split()
    script = script_of([*program, *arguments])
    (command,) = script.commands
    words = command.words[len(program) :]
    return LaunchLine(
        engine, engine.launch_syntax, script, command, words, {}, text=script.text, origin=origin
    )


def script_of(values: Sequence[str]) -> Script:
    words, at = [], 0
    for value in values:
        text = shlex.quote(value)
        words.append(Word(at, at + len(text), text, value, value, not is_variable(value)))
        at += len(text) + 1
    return Script(shlex.join(values), [Command(tuple(words), at - 1, {}, Path())])


def syntaxes() -> list[tuple[Engine, LaunchSyntax]]:
    return [(engine, engine.launch_syntax) for engine in all_engines() if engine.launch_syntax]


def our_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not is_secret_name(name)}


def servers_in(script: Script, *, nested: bool = False) -> list[LaunchLine]:
    """One in a branch that is not taken counts only if there is no other."""
    lines = [line for each in script.commands for line in started_by(each, script, nested=nested)]
    detours = [(line.outer or line).command.detours for line in lines]
    return [line for line, count in zip(lines, detours, strict=True) if count == min(detours)]


def started_by(
    command: Command, script: Script, *, nested: bool, workload: Workload | None = None
) -> Iterator[LaunchLine]:
    container = workload.container if workload else docker_container(command.words, command.folder)
    words = container.words if container else command.words
    for engine, syntax, start in _programs(words, container):
        assigned = filter(None, (_ASSIGNMENT.match(word.value) for word in words[:start]))
        given = container.environment if container else command.exported
        environment = {**given, **{each[1]: each[2] for each in assigned}}
        yield LaunchLine(engine, syntax, script, command, words[start:], environment, container)
        return
    is_tmux = any(word.value == "tmux" for word in command.words[:2])
    for before, word in () if nested else pairwise(command.words):
        is_handed = is_tmux or _TAKES_A_SCRIPT.fullmatch(before.value)
        if is_handed and " " in word.value and _names_a_server(word):
            yield from _in_inner_shell(Outer(script, word, command), container, workload)


def _in_inner_shell(
    outer: Outer, container: Container | None, workload: Workload | None
) -> Iterator[LaunchLine]:
    word, command, dialect = outer.word, outer.command, outer.script.dialect
    given = {**command.exported, **(container.environment if container else {})}
    variables = {**our_environment(), **given}
    if workload:  # no shell of this machine comes between
        variables = {name: given[name] for name in given.keys() - workload.unset}
    arguments = command.words[command.words.index(word) + 2 :]  # of `bash -c SCRIPT NAME`
    outside = None if dialect is BASH and is_single_quoted(word) else command.variables
    if dialect is not BASH and arguments:  # no other language expands $@ on the way
        outside = {**command.variables, ARGUMENTS: arguments}
    inner = parse_script(
        inner_script(word, dialect),
        variables,
        outer=outside,
        arguments=arguments,
        is_here=not container and command.folder == Path(),
    )
    for line in servers_in(inner, nested=True):
        around = line.container or container
        if container and line.command.folder != Path():
            around = replace(container, workdir=str(container.place(str(line.command.folder))))
        passed = tuple(each for each in arguments if each in line.arguments)
        environment = {**given, **line.environment}
        yield replace(
            line, environment=environment, container=around, outer=outer._replace(passed=passed)
        )


def _names_a_server(word: Word) -> bool:
    """Any other script, such as another container's, need not be readable."""
    names = [each.split()[0] for _, syntax in syntaxes() for each in syntax.programs]
    return any(name in word.value for name in (*names, "docker ", "podman "))


def _programs(
    words: Sequence[Word], container: Container | None
) -> Iterator[tuple[Engine, LaunchSyntax, int]]:
    """Each engine that the words start, and where its arguments begin."""
    entrypoint = [container.entrypoint] if container and container.entrypoint else []
    names = [_program(name) for name in (*entrypoint, *(word.value for word in words))]
    if _ASKS_ONLY.intersection(names[-1:]):
        return
    for engine, syntax in syntaxes():
        for program in map(str.split, syntax.programs):
            for at in range(len(names)):
                if names[at : at + len(program)] == program and not _is_only_named(names, at):
                    yield engine, syntax, at + len(program) - len(entrypoint)
    if not (container and container.is_new) or container.entrypoint == "":
        return
    start = int(names[:1] in (["serve"], ["--server"]))
    for engine, syntax in syntaxes():
        is_its_image = syntax.entrypoint and re.search(syntax.entrypoint, container.image.value)
        if is_its_image and not {"bash", "sh"} & set(names[:1]) and are_flags(words[start:]):
            yield engine, syntax, start


def _program(path: str) -> str:
    return PureWindowsPath(path).name.removesuffix(".exe")  # which takes either slash


def _is_only_named(names: Sequence[str], at: int) -> bool:
    is_an_options_value = at and re.fullmatch(
        "--(name|target|job-name)|-[suvJ]|-[a-z]*S", names[at - 1]
    )
    is_a_name = is_an_options_value and not re.search("python|sudo", " ".join(names[: at - 1]))
    return bool(is_a_name) or any(map(_BYSTANDERS.fullmatch, names[:at]))


def are_flags(words: Sequence[Word]) -> bool:
    """Perhaps after a model. `sleep infinity` is another program."""
    first = words[:2]
    return len(first) < 2 or any(w.value.lstrip()[:1] == "-" or not w.is_known for w in first)
