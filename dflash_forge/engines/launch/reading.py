"""From shell text to the server that it starts, and that server's flags."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath

from dflash_forge.core import files
from dflash_forge.core.redaction import is_secret_name, without_secrets
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.launch.container import Container, find_container
from dflash_forge.engines.launch.shell import (
    Command,
    Script,
    Word,
    assignments,
    inner_script,
    parse_script,
    unreadable,
)
from dflash_forge.engines.launch_syntax import LaunchSyntax, Speculation, whole_number
from dflash_forge.engines.registry import ENGINES
from dflash_forge.engines.setup import Flags, Launch

_LONGEST = 20_000
_FLAG = re.compile(r"--?[A-Za-z]")
_SHELL_OPTION = re.compile(r"-[lexi]*c")
# These name a server without starting it.
_BYSTANDERS = ("echo", "pkill", "pgrep", "killall", "grep", "which", "cmake", "make", "cp", "chmod")


@dataclass(frozen=True)
class Option:
    name: str  # the long spelling
    value: str | None
    first: Word
    last: Word  # the value, if that is a word of its own
    is_positional: bool = False


@dataclass(frozen=True)
class LaunchLine:
    engine: Engine
    syntax: LaunchSyntax
    script: Script  # that holds the server's command
    command: Command
    arguments: tuple[Word, ...]  # the words after the program
    environment: Mapping[str, str]  # what the line sets for the server
    container: Container | None = None
    outer: Outer | None = None

    @cached_property
    def options(self) -> tuple[Option, ...]:
        return tuple(_options(self.arguments, self.syntax))

    @cached_property
    def flags(self) -> Flags:
        """A variable that stands for a flag has that flag's name, and yields to the flag."""
        given: dict[str, str | None] = {}
        for option in self.options:
            earlier = given.get(option.name) if option.name in self.syntax.accumulates else None
            given[option.name] = f"{earlier},{option.value}" if earlier else option.value
        variables = self.environment.items()
        return {self.syntax.variable_name(name): value for name, value in variables} | given

    @cached_property
    def speculation(self) -> Speculation:
        return self.syntax.speculation(self.flags)

    @property
    def drafts(self) -> int | None:
        stated = self.speculation.drafts
        return self.syntax.default_drafts if stated is None else stated

    @property
    def launch(self) -> Launch:
        return Launch(self.drafts if self.speculation.is_dflash else None, self.flags)

    @property
    def words(self) -> tuple[str, ...]:
        """The server's command, without quotes. Only flags that we read take the environment's."""
        read = {o.last for o in self.options if o.name.partition(".")[0] in self.syntax.flags}
        return tuple(
            without_secrets(word.value) if word in read and word.value != word.shown else word.shown
            for word in self.command.words
        )

    @property
    def target(self) -> str | None:
        return self.flags.get(self.syntax.target) or self.flags.get(self.syntax.hub_target or "")

    @property
    def tensor_parallel(self) -> int | None:
        return whole_number(self.flags.get(self.syntax.tensor_parallel or "", 1))

    @property
    def version(self) -> str | None:
        """The release, where the tag of the engine's own image gives it."""
        is_own = self.container and re.search(self.syntax.image, self.container.image.value)
        return self.container.release if self.container and is_own else None

    def on_this_machine(self, name: str, revision: str | None = None) -> str:
        """A model's path outside the container and from our own folder, or else its hub id."""
        mounted = self.container and self.container.outside(name)
        path = mounted or self.command.folder / files.as_path(name)
        if files.occupied(path) or name.startswith(("/", ".", "~")):
            return str(path)
        return f"{name}@{revision}" if revision else name


@dataclass(frozen=True)
class Outer:
    """The command that hands the server's script to a shell, as in `bash -c '...'`."""

    script: Script
    word: Word


def read_launch_line(text: str) -> LaunchLine:
    """Raises ForgeError unless the text starts exactly one server."""
    if len(text) > _LONGEST:
        raise unreadable(
            f"is longer than {_LONGEST:,} characters",
            "Give only the command that starts the server.",
        )
    script = parse_script(text, _environment())
    lines = [line for command in script.commands for line in _servers(script, command)]
    if len(lines) > 1:
        raise unreadable(f"starts {len(lines)} servers", "Give one of them at a time.")
    if not lines:
        known = ", ".join(e.launch_syntax.programs[0] for e in ENGINES if e.launch_syntax)
        raise unreadable(
            f"starts none of {known}",
            'Give the whole command in quotes, or a script as --command "$(cat FILE)".',
        )
    return lines[0]


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not is_secret_name(name)}


def _servers(script: Script, command: Command, *, nested: bool = False) -> Iterator[LaunchLine]:
    words, container = command.words, find_container(command.words, command.folder)
    if container:
        words = words[words.index(container.image) + 1 :]

    def line(engine: Engine, syntax: LaunchSyntax, start: int) -> LaunchLine:
        given = container.environment if container else command.exported
        environment = {**given, **assignments(words[:start])}
        return LaunchLine(engine, syntax, script, command, words[start:], environment, container)

    for engine, syntax, start in _programs(words, container):
        yield line(engine, syntax, start)
        return
    for before, word in zip(command.words, command.words[1:], strict=False):
        is_handed = _SHELL_OPTION.fullmatch(before.value) or command.words[0].value == "tmux"
        if is_handed and " " in word.value and not nested:
            given = {**command.exported, **(container.environment if container else {})}
            for inner in _servers_inside(word, given):
                environment = {**given, **inner.environment}
                outer = Outer(script, word)
                yield replace(inner, environment=environment, container=container, outer=outer)


def _servers_inside(word: Word, variables: Mapping[str, str]) -> Iterator[LaunchLine]:
    script = parse_script(inner_script(word), {**_environment(), **variables})
    for command in script.commands:
        yield from _servers(script, command, nested=True)


def _programs(
    words: Sequence[Word], container: Container | None
) -> Iterator[tuple[Engine, LaunchSyntax, int]]:
    """Each engine that the words start, and where its arguments begin."""
    entrypoint = [container.entrypoint] if container and container.entrypoint else []
    names = [PurePosixPath(name).name for name in (*entrypoint, *(word.value for word in words))]
    engines = [(each, each.launch_syntax) for each in ENGINES if each.launch_syntax]
    for engine, syntax in engines:
        for program in map(str.split, syntax.programs):
            for at in range(len(names)):
                if names[at : at + len(program)] == program and names[0] not in _BYSTANDERS:
                    yield engine, syntax, at + len(program) - len(entrypoint)
    if container and container.is_new and not {"bash", "sh"} & set(names[:1]):
        for engine, syntax in engines:
            if syntax.entrypoint and re.search(syntax.entrypoint, container.image.value):
                yield engine, syntax, int(names[:1] in (["serve"], ["--server"]))


def _options(words: Sequence[Word], syntax: LaunchSyntax) -> Iterator[Option]:
    at, is_in_list, has_target = 0, False, not syntax.takes_positional
    while at < len(words):
        word, following = words[at], words[at + 1 : at + 2]
        at += 1
        if not _FLAG.match(word.value):
            if not (has_target or is_in_list):
                has_target = True
                yield Option(syntax.target, word.value, word, word, is_positional=True)
            continue
        typed, equals, value = word.value.partition("=")
        name = syntax.long_name(typed)
        has_target |= name == syntax.target
        is_in_list = bool(re.fullmatch(syntax.lists, name))
        is_switch = re.fullmatch(syntax.switches, name)
        if equals or is_switch or not following or _FLAG.match(following[0].value):
            yield Option(name, value if equals else None, word, word)
        else:
            at += 1
            yield Option(name, following[0].value, word, following[0])
