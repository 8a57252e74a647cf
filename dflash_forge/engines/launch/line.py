"""From shell text to the server that it starts: its release, its flags and its models."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dflash_forge.config.dialects import dialect_of
from dflash_forge.core import files, hub
from dflash_forge.core.findings import Finding, ForgeError, error, info, warning
from dflash_forge.core.redaction import is_secret_name, without_secrets
from dflash_forge.drafters.drafter import find_config
from dflash_forge.engines.engine import Engine, all_engines
from dflash_forge.engines.launch.shell import (
    Command,
    Script,
    Word,
    assignments,
    inner_script,
    parse_script,
    unreadable,
)
from dflash_forge.engines.launch.syntax import LaunchSyntax, Speculation, is_variable, whole_number
from dflash_forge.engines.release import PROBE_IT, Release
from dflash_forge.engines.setup import Flags, Launch
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target

_LONGEST = 20_000
_FLAG = re.compile(r"--?[A-Za-z]")
_SHELL_OPTION = re.compile(r"-[lexi]*c")
# These name a server without starting it.
_BYSTANDERS = ("echo", "pkill", "pgrep", "killall", "grep", "which", "cmake", "make", "cp", "chmod")
_CONTAINER_PROGRAMS = ("docker", "podman", "nerdctl")
# Every other option of `docker run` and `docker exec` takes a value.
_CONTAINER_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|init|privileged|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy)"
)


@dataclass
class Container:
    """The `docker run` around a server: its image, its variables and its mounts."""

    image: Word  # or the name of a running container
    is_new: bool  # started by this line, which can therefore give it a mount
    environment: dict[str, str] = field(default_factory=dict)
    mounts: dict[PurePosixPath, Path] = field(default_factory=dict)  # inside -> on this machine
    entrypoint: str | None = None
    workdir: str = "/"

    def outside(self, path: str) -> Path | None:
        """Where a path in the container lies on this machine. The deepest mount wins."""
        inside = PurePosixPath(self.workdir, path)
        mount = next((each for each in (inside, *inside.parents) if each in self.mounts), None)
        return self.mounts[mount] / inside.relative_to(mount) if mount else None

    def inside(self, path: Path) -> str | None:
        for mount, source in self.mounts.items():
            if path.resolve().is_relative_to(source.resolve()):
                relative = path.resolve().relative_to(source.resolve())
                if self.outside(str(mount / relative)) == source / relative:  # not mounted over
                    return str(mount / relative)
        return None


class Option(NamedTuple):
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
    text: str = ""  # all of the input

    @cached_property
    def options(self) -> tuple[Option, ...]:
        return tuple(_options(self.arguments, self.syntax))

    @cached_property
    def flags(self) -> Flags:
        """A variable that stands for a flag has that flag's name, and yields to the flag."""
        given: dict[str, str | None] = {}
        for option in self.options:
            if option.name.startswith("--no-"):
                given.pop(option.name.replace("no-", "", 1), None)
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
    def image(self) -> Word | None:
        return self.container.image if self.container and self.container.is_new else None

    @cached_property
    def release(self) -> Release:
        """As the image's tag gives it. Where the line alters the image's code, that is a range."""
        if not (self.container and self.image):
            return Release(self.engine, self.engine.version)
        tagged = Release.of_image(self.engine, self.image.value)
        package = re.escape(self.engine.name)
        is_patched = any(
            re.search(rf"-packages/{package}\b", str(m)) for m in self.container.mounts
        )
        is_installed = self.outer and re.search(rf"pip3? install.*\b{package}\b", self.script.text)
        if tagged.is_named and not tagged.may_be_newer and (is_patched or is_installed):
            return Release.of_server(self.engine.name, f"{tagged.version}+altered")
        return tagged

    @cached_property
    def serves_speculators_model(self) -> bool:
        """Whether its model is a drafter, from which the engine learns the target."""
        if not (self.syntax.follows_verifier and self.target) or self.speculation.drafter:
            return False
        try:
            config = find_config(self.on_this_machine(self.target))
        except ForgeError:
            return False  # reported when the target is opened
        return config is not None and dialect_of(config.raw) == "speculators"

    def on_this_machine(self, name: str, revision: str | None = None) -> str:
        """A model's path outside the container and from our own folder, or else its hub id."""
        mounted = self.container and self.container.outside(name)
        path = mounted or self.command.folder / files.as_path(name)
        if files.occupied(path) or name.startswith(("/", ".", "~")):
            return str(path)
        return f"{name}@{revision}" if revision else name


class Outer(NamedTuple):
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
    lines = _servers(parse_script(text, _environment()))
    if len(lines) > 1:
        raise unreadable(f"starts {len(lines)} servers", "Give one of them at a time.")
    if not lines:
        known = ", ".join(syntax.programs[0] for _, syntax in _syntaxes())
        raise unreadable(
            f"starts none of {known}",
            'Give the whole command in quotes, or a script as --command "$(cat FILE)".',
        )
    return replace(lines[0], text=text)


def _syntaxes() -> list[tuple[Engine, LaunchSyntax]]:
    return [(engine, engine.launch_syntax) for engine in all_engines() if engine.launch_syntax]


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not is_secret_name(name)}


def _servers(script: Script, *, nested: bool = False) -> list[LaunchLine]:
    return [line for each in script.commands for line in _started_by(each, script, nested=nested)]


def _started_by(command: Command, script: Script, *, nested: bool) -> Iterator[LaunchLine]:
    words, container = command.words, _container(command.words, command.folder)
    if container:
        words = words[words.index(container.image) + 1 :]
    for engine, syntax, start in _programs(words, container):
        given = container.environment if container else command.exported
        environment = {**given, **assignments(words[:start])}
        yield LaunchLine(engine, syntax, script, command, words[start:], environment, container)
        return
    given = {**command.exported, **(container.environment if container else {})}
    for before, word in pairwise(command.words):
        is_handed = _SHELL_OPTION.fullmatch(before.value) or command.words[0].value == "tmux"
        if is_handed and " " in word.value and not nested:
            inner = parse_script(inner_script(word), {**_environment(), **given})
            for line in _servers(inner, nested=True):
                environment, outer = {**given, **line.environment}, Outer(script, word)
                yield replace(line, environment=environment, container=container, outer=outer)


def _programs(
    words: Sequence[Word], container: Container | None
) -> Iterator[tuple[Engine, LaunchSyntax, int]]:
    """Each engine that the words start, and where its arguments begin."""
    entrypoint = [container.entrypoint] if container and container.entrypoint else []
    names = [PurePosixPath(name).name for name in (*entrypoint, *(word.value for word in words))]
    for engine, syntax in _syntaxes():
        for program in map(str.split, syntax.programs):
            for at in range(len(names)):
                if names[at : at + len(program)] == program and names[0] not in _BYSTANDERS:
                    yield engine, syntax, at + len(program) - len(entrypoint)
    if container and container.is_new and not {"bash", "sh"} & set(names[:1]):
        for engine, syntax in _syntaxes():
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


def _container(words: Sequence[Word], folder: Path) -> Container | None:
    names = [PurePosixPath(word.value).name for word in words]
    program = next((at for at, name in enumerate(names) if name in _CONTAINER_PROGRAMS), len(names))
    near = range(program + 1, program + 4)  # as in `docker --context gpu run`
    verbs = [at for at in near if names[at : at + 1] in (["run"], ["exec"])]
    if not verbs:
        return None
    options: list[tuple[str, str]] = []
    rest = iter(words[verbs[0] + 1 :])
    for word in rest:
        if not word.value.startswith("-"):
            container = Container(word, is_new=names[verbs[0]] == "run")
            for name, value in options:
                _apply_option(container, name, value, folder)
            return container
        name, equals, value = word.value.partition("=")
        takes_value = not _CONTAINER_SWITCHES.fullmatch(name)
        if takes_value and not name.startswith("--") and len(name) > 2:
            name, value = name[:2], word.value[2:]  # as in -p8000:8000
        elif takes_value and not equals:
            value = next(rest, word).value
        options.append((name, value))
    return None


def _apply_option(container: Container, name: str, value: str, folder: Path) -> None:
    source = target = ""
    if name in ("-e", "--env") and "=" in value:
        variable, _, setting = value.partition("=")
        container.environment[variable] = setting
    elif name == "--entrypoint":
        container.entrypoint = value
    elif name in ("-w", "--workdir"):
        container.workdir = value
    elif name in ("-v", "--volume") and ":" in value:
        source, target = value.split(":")[:2]
    elif name == "--mount":
        keys = dict(part.partition("=")[::2] for part in value.split(","))
        source = keys.get("source") or keys.get("src", "")
        target = keys.get("target") or keys.get("destination") or keys.get("dst", "")
    if target and source.startswith(("/", ".", "~")):  # any other source is a named volume
        container.mounts[PurePosixPath(target)] = folder / files.as_path(source)


def release_of(line: LaunchLine, named: Release | None) -> tuple[Release, list[Finding]]:
    """A version that the user names wins over the image's tag."""
    tagged, title = line.release, line.engine.title
    if named and named.engine is not line.engine:
        raise ForgeError(
            "launch-engine-differs",
            f"The launch line starts {title}, not {named.engine.title}.",
            f"Name {line.engine.name}, or no engine at all.",
        )
    image = line.image and f"The line's image, {line.image.shown},"
    if named and named.is_named:
        if not tagged.is_named or named.version == tagged.version.partition("+")[0]:
            return named, []
        message = f"{image} has {tagged}, but {named.version} was named, and that was checked."
        fix = "Change the image's tag too, or name no version."
        return named, [] if named == tagged else [warning("launch-release", message, fix)]
    has = f"has {tagged}" if tagged.is_named else f"does not say which release of {title} it has"
    return tagged, [info("launch-release", f"{image} {has}.")] if image else []


def served_drafter(line: LaunchLine) -> str:
    """Where the line's drafter is. Raises ForgeError if it names none that is here."""
    name = line.target if line.serves_speculators_model else line.speculation.drafter
    fix = "Name the drafter as well: `dflash-forge validate DRAFTER --command LINE`."
    if name is None and line.speculation.faults:
        fault = line.speculation.faults[0]
        raise ForgeError(fault.code, fault.message, fault.fix)
    if name is None and (line.speculation.method or "").lower() == "dspark":
        raise ForgeError(
            "launch-no-drafter",
            "The launch line names no drafter, so it can use only one that its target bundles. "
            "Such a drafter cannot be checked.",
            PROBE_IT,
        )
    if name is None:
        raise ForgeError("launch-no-drafter", "The launch line names no drafter.", fix)
    source = line.on_this_machine(name, line.speculation.drafter_revision)
    return _located(line, source, "drafter", name, fix)


def line_target(
    line: LaunchLine, given: files.PathLike | None
) -> tuple[TargetFacts | None, list[Finding]]:
    """The given target, or else the line's. None leaves it to the one that the config records."""
    named = None if given is None else load_target(given)
    if line.serves_speculators_model:
        return named, []
    try:
        served = _load_served_target(line)
    except ForgeError as failure:
        message = f"{failure.finding.message} So the line's own target was not checked."
        fix = "Name its folder or config.json with --target."
        return named, [] if named else [warning("target-not-checked", message, fix)]
    if named and _outline(named) != _outline(served):
        message = (
            f"The launch line serves {line.target} ({_outline(served)}), which is not "
            f"{named.name} ({_outline(named)})."
        )
        return named, [error("launch-target-differs", message, "Correct the line, or --target.")]
    # The line's own copy decides the dtype and the quantization.
    return served, []


def _load_served_target(line: LaunchLine) -> TargetFacts:
    if line.target is None:
        raise ForgeError("target-not-given", "The launch line names no target.", "")
    source = line.on_this_machine(line.target, line.flags.get("--revision"))
    if line.syntax.target not in line.flags:
        source = source.partition(":")[0]  # org/name:quantization
    return load_target(_located(line, source, "target", line.target))


def _outline(target: TargetFacts) -> str:
    return f"{target.num_hidden_layers} layers of width {target.hidden_size}"


def _located(line: LaunchLine, source: str, role: str, name: str, fix: str = "") -> str:
    """`source` is the place on this machine of what the line calls `name`."""
    with suppress(ForgeError):
        hub.locate(source)
        return source
    if is_variable(name):
        cause = "depends on a variable that the line does not set"
    elif line.container and not line.container.outside(name):
        cause = "lies in the container, under no mount from this machine"
    else:
        cause = f"is not at {line.on_this_machine(name)}"
    raise ForgeError("file-not-found", f"The line's {role}, {name}, {cause}.", fix)
