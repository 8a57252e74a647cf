"""The services of a Compose file, as `docker compose up` would start them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from yaml import Node, ScalarNode

from dflash_forge.core import files, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.redaction import is_secret_name
from dflash_forge.engines.launch.container import Container, volume_parts
from dflash_forge.engines.launch.manifests.document import (
    Document,
    Traced,
    child,
    entries,
    is_given,
    items,
    string,
)
from dflash_forge.engines.launch.manifests.workload import (
    Addition,
    Argument,
    Workload,
    escaped,
    image_word,
    listed_arguments,
)
from dflash_forge.engines.launch.shell import Budget, line_number

_BRACED = r"[^{}]"
for _ in range(4):  # a default may hold variables, or JSON
    _BRACED = rf"(?:[^{{}}]|\{{{_BRACED}*\}})"
_VARIABLE = (
    r"\$\$|\$(?P<bare>[A-Za-z_]\w*)"
    rf"|\$\{{(?P<braced>[A-Za-z_]\w*)(?:(?P<operator>:?[-+?])(?P<other>{_BRACED}*))?\}}"
)
_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\[\s\S])*\""""
_SETTING = re.compile(rf"(?m)^[ \t]*(?:export +)?(\w+)[ \t]*[=:][ \t]*({_QUOTED}|.*)")
_WORD = re.compile(rf"""(?:{_QUOTED}|\\[\s\S]|[^\s'"\\;&|<>])+|(?P<stop>\S)""")
_GIVE_AN_IMAGE = ("image", "build", "extends")
_DEFAULT_NAME = re.compile(r"(docker-)?compose\.ya?ml")


class Project(Budget):
    """What the services of one file share: its folder, and the variables that fill it in."""

    def __init__(self, document: Document) -> None:
        self.document, self.folder = document, document.folder
        self.variables = {"PWD": str(self.folder.absolute())}
        self.variables |= {name: value for name, value in os.environ.items() if name != "PWD"}
        self.used: dict[str, str] = {}
        self.unset: set[str] = set()
        self.variables = (self.settings_in(".env") or {}) | self.variables

    def settings_in(self, name: str) -> dict[str, str] | None:
        """Those of an env file; None if it is not here."""
        path = self.folder / files.as_path(name)
        if not os.path.isfile(path):  # noqa: PTH113  Path.is_file raises on a long name
            return None
        try:
            text = files.decode_text(files.read_bytes(path, limits.CONFIG_BYTES), str(path))
        except ForgeError as failure:
            if failure.finding.code == "file-unreadable":  # as one that holds keys often is
                return None
            raise
        settings: dict[str, str] = {}
        for key, value in _SETTING.findall(text):
            if not re.fullmatch(_QUOTED, value):
                settings[key] = self.filled(re.split(r"(?:^|\s)#", value)[0].strip(), settings)
            elif value.startswith('"'):
                settings[key] = self.filled(re.sub(r'\\(["\\])', r"\1", value[1:-1]), settings)
            else:
                settings[key] = value[1:-1]
        return settings

    def filled(self, text: str, also: Mapping[str, str] | None = None) -> str:
        return re.sub(_VARIABLE, lambda found: self._meaning(found, also), text)

    def _meaning(self, found: re.Match[str], also: Mapping[str, str] | None = None) -> str:
        """A variable that nothing here sets may be set where Compose runs, so it stays as it is."""
        name, operator = found["bare"] or found["braced"], found["operator"] or ""
        if not name:
            return "$"
        value = self.variables.get(name, (also or {}).get(name))
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+"):
            return self.filled(found["other"], also) if is_set else ""
        if operator.endswith("-") and not is_set:
            return self.filled(found["other"], also)
        if value is None or (value and is_secret_name(name)):
            self.unset.add(name)
            return f"${{{name}}}"
        self.used[name] = value
        self.spend(len(value))
        return value

    def service(self, node: Node, root: Node) -> Workload:
        keys = entries(node)
        image = image_word(keys.get("image"), self.filled(string(node, "image")))
        container = Container(image, is_new=True, workdir=self.filled(string(node, "working_dir")))
        container.entrypoint = "" if is_given(keys.get("entrypoint")) else None
        arguments = [
            *self._arguments(keys.get("entrypoint")),
            *self._arguments(keys.get("command")),
        ]
        workload = Workload(
            self.document,
            node,
            container,
            arguments,
            arguments_key="command",
            mounting=lambda folder: [Addition(node, "volumes", [_volume(folder)])],
            inherited=self.used,
            unset=self.unset,
        )
        self._set_variables(workload, keys)
        for volume in items(node, "volumes"):
            self._mount(container, volume)
        for use in items(node, "configs"):
            name = string(use) or string(use, "source")
            config = child(root, "configs", name)
            target = self.filled(string(use, "target")) or f"/{name}"
            file, content = (self.filled(string(config, key)) for key in ("file", "content"))
            container.mount(target, self.folder / file if file else f"the config {name}", content)
        workload.unread += self._other_definitions(keys)
        if workload.unread or "volumes_from" in keys:
            container.mount("/", "a volume that is defined elsewhere")
        return workload

    def _other_definitions(self, keys: Mapping[str, Node]) -> Iterator[str]:
        if base := keys.get("extends"):
            yield f"the service {string(base) or string(base, 'service')}, which it extends"
        path = self.document.path
        if path and ("override" in path.name or keys.keys().isdisjoint(_GIVE_AN_IMAGE)):
            yield "the Compose file that this one adds to"
        elif path and _DEFAULT_NAME.fullmatch(path.name):
            yield from (each.name for each in self.folder.glob("*compose.override.y*ml"))

    def _set_variables(self, workload: Workload, keys: Mapping[str, Node]) -> None:
        environment, named = workload.container.environment, keys.get("env_file")
        for each in items(named) or ([named] if named else []):
            if name := self.filled(string(each) or string(each, "path")):
                environment |= (settings := self.settings_in(name)) or {}
                self.used |= settings or {}
                if settings is None and string(each, "required") != "false":
                    workload.unread_variables.append(name)
        listed = [string(each).partition("=") for each in items(keys.get("environment"))]
        mapped = entries(keys.get("environment")).items()
        for name, has_value, value in [*listed, *((k, is_given(v), string(v)) for k, v in mapped)]:
            environment[name] = self.filled(value if has_value else f"${{{name}}}")

    def _mount(self, container: Container, volume: Node) -> None:
        source, target = (self.filled(string(volume, key)) for key in ("source", "target"))
        if short := self.filled(string(volume)):
            source, target = volume_parts(short)
        elif string(volume, "type") == "bind" and re.match(r"\w", source):
            source = f"./{source}"
        container.bind(source, target, self.folder, lambda text: "${" in text)

    def _arguments(self, node: Node | None) -> Iterator[Argument]:
        document = self.document
        yield from listed_arguments(document, node, self._traced)
        if not (isinstance(node, ScalarNode) and is_given(node)):
            return
        # Compose fills the variables in, and then splits the text without the help of a shell.
        whole = self._traced(node)
        for found in _WORD.finditer(whole.text):
            if found["stop"] in ("'", '"'):
                line = line_number(document.text, whole.spans[found.start()][0])
                cause = f"has a quote that is not closed, at line {line}"
                raise document.unreadable(cause, "Close it.")
            if found["stop"]:
                return
            word = whole.part(*found.span())
            yield Argument(_unquoted(word), word.spans[0][0], word.spans[-1][1], node, node)

    def _traced(self, node: ScalarNode) -> Traced:
        return self.document.traced(node).decoded(_VARIABLE, self._meaning, escaped)


def _unquoted(word: Traced) -> Traced:
    """Unlike a shell, Compose takes every backslash for an escape, outside single quotes."""
    quote = ""

    def meaning(found: re.Match[str]) -> str:
        nonlocal quote
        character = found[0][-1]
        if quote == "'":
            quote = "" if character == "'" else quote
            return found[0].removesuffix("'")
        if found[0] != character or quote not in ("", character):
            return {r"\n": "\n", r"\t": "\t"}.get(found[0], character)
        quote = "" if quote else character
        return ""

    def encode(text: str) -> str:
        if word.text.startswith("'"):
            return text.replace("'", "'\"'\"'")
        return re.sub(r'["\\]', r"\\\g<0>", text)

    return word.decoded(r"""\\[\s\S]|['"]""", meaning, encode)


def _volume(folder: Path) -> str | dict[str, object]:
    path = escaped(str(folder))
    if ":" in path:
        return {"type": "bind", "source": path, "target": path, "read_only": True}
    return f"{path}:{path}:ro"
