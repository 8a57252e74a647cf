"""The container around a server, and the `docker run` that makes one."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from dflash_forge.core import files
from dflash_forge.engines.launch.shell import Word
from dflash_forge.engines.launch.syntax import is_variable

OF_A_MODEL = re.compile(r"config\.json|.*\.(safetensors|gguf|bin|pt)")
_MOST_LINKS = 40  # as in Linux
_CONTAINER_PROGRAMS = ("docker", "podman", "nerdctl")
# Every other option of `docker run` and `docker exec` takes a value.
_CONTAINER_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|init|privileged|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy)"
)


@dataclass
class Container:
    image: Word  # or the name of a running container; empty if a file names none
    is_new: bool  # started by this line, which can therefore give it a mount
    environment: dict[str, str] = field(default_factory=dict)
    # For each place inside: the one on this machine, or else words for what is mounted there.
    mounts: dict[PurePosixPath, Path | str] = field(default_factory=dict)
    contents: dict[PurePosixPath, str] = field(default_factory=dict)  # files that its file spells
    words: tuple[Word, ...] = ()  # of its command
    entrypoint: str | None = None  # in place of the image's; empty if `words` begin with a program
    workdir: str = ""  # empty if that is left to the image
    is_here: bool = True  # False for a pod, which may run on any node

    def mount(self, target: str, source: Path | str, content: str = "") -> None:
        self.mounts[self.place(target)] = source
        if content:
            self.contents[self.place(target)] = content

    def bind(
        self,
        source: str,
        target: str,
        folder: Path,
        is_unknown: Callable[[str], bool] = is_variable,
    ) -> None:
        """As Docker reads a source: what does not look like a path names a volume."""
        if is_unknown(target):
            self.mount("/", f"what may be mounted at {target}")
        elif is_unknown(source):
            self.mount(target, f"the mount of {source}")
        elif re.match(r"[/.~]|[A-Za-z]:", source):
            self.mount(target, folder / files.as_path(source))
        elif target:
            self.mount(target, f"the volume {source or target}")

    def place(self, path: str) -> PurePosixPath:
        return PurePosixPath(posixpath.normpath(posixpath.join("/", self.workdir, path)))

    def source(self, path: str) -> Path | str | None:
        """What lies behind a path in the container, if it is mounted. The deepest mount wins."""
        inside = self.place(path)
        for each in self.mounts:
            if each.parent == inside and OF_A_MODEL.fullmatch(each.name):
                return f"a folder whose {each.name} is mounted from elsewhere"
        mount = next((each for each in (inside, *inside.parents) if each in self.mounts), None)
        source = self.mounts[mount] if mount else None
        return source / inside.relative_to(mount) if mount and isinstance(source, Path) else source

    def outside(self, path: str) -> Path | None:
        """Where a path in the container lies on this machine."""
        return source if isinstance(source := self.source(path), Path) else None

    def inside(self, path: Path) -> str | None:
        for mount, source in self.mounts.items():
            if isinstance(source, Path) and path.resolve().is_relative_to(source.resolve()):
                relative = path.resolve().relative_to(source.resolve())
                if self.outside(str(mount / relative)) == source / relative:  # not mounted over
                    return str(mount / relative)
        return None

    def followed(self, path: str) -> str:
        """Through links, which the container reads as paths of its own."""
        inside = self.place(path)
        for _ in range(_MOST_LINKS):
            for step in (*reversed(inside.parents), inside):
                link = step not in self.mounts and self.outside(str(step))
                if link and os.path.islink(link):  # noqa: PTH114  Path's raises on a long name
                    rest = inside.relative_to(step)
                    inside = self.place(str(step.parent / link.readlink() / rest))
                    break
            else:
                break
        return str(inside)


def docker_container(words: Sequence[Word], folder: Path) -> Container | None:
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
            container = Container(word, is_new=names[verbs[0]] == "run", words=tuple(rest))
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
    if name in ("-e", "--env") and "=" in value:
        variable, _, setting = value.partition("=")
        container.environment[variable] = setting
    elif name == "--entrypoint":
        container.entrypoint = value
    elif name in ("-w", "--workdir"):
        container.workdir = value
    elif name in ("-v", "--volume"):
        container.bind(*volume_parts(value), folder)
    elif name == "--mount":
        keys = dict(part.partition("=")[::2] for part in value.split(","))
        target = keys.get("target") or keys.get("destination") or keys.get("dst", "")
        container.bind(keys.get("source") or keys.get("src", ""), target, folder)
    elif name == "--volumes-from":
        container.mount("/", f"the volumes of {value}")


def volume_parts(text: str) -> tuple[str, str]:
    """Of SOURCE:TARGET:MODE, where the source may have a drive's letter, or be left out."""
    found = re.match(r"([A-Za-z]:[\\/][^:]*(?=:/)|(?:\$\{[^}]*\}|[^:])*):([^:]*)", text)
    return (found[1], found[2]) if found else ("", text)
