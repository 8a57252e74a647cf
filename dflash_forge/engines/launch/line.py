"""One server as its user starts it: its release, its flags and its container."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.fields import NESTED
from dflash_forge.core import files
from dflash_forge.core.advice import shell_path
from dflash_forge.core.findings import Finding, ForgeError, Quote
from dflash_forge.core.redaction import is_secret_name, without_secrets
from dflash_forge.drafters.drafter import CONFIG_NAME, ConfigFile, find_config
from dflash_forge.drafters.reference import find_reference
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.launch.container import Container
from dflash_forge.engines.launch.shell import Command, Script, Word, line_number
from dflash_forge.engines.launch.syntax import LaunchSyntax, Speculation, is_variable, whole_number
from dflash_forge.engines.release import Release
from dflash_forge.engines.setup import Flags, Launch

if TYPE_CHECKING:  # it loads PyYAML, which a plain line does not need
    from dflash_forge.engines.launch.manifests.workload import Workload

_TOO_SHORT_TO_FIND = 3  # a secret of this length is also part of other words
_DRAFTERS_NAME = re.compile("draft|dflash|dspark|specul", re.IGNORECASE)
# In a target's config. vLLM finds Mistral Large 4's drafter by the second, and M3's in a subfolder.
_MAY_BUNDLE = re.compile("dspark|mtp_config|minimax_m3", re.IGNORECASE)
_FLAG = re.compile(r"--?[A-Za-z]")
_SWITCH = re.compile(  # a flag without a value, which the target may follow
    r"--((no|enable|disable|trust|enforce|skip|async|use|return|allow|calculate|exclude)-.*"
    r"|.*-(only|metrics|lb|loras)|headless|grpc|numa-bind|log-error-stack)"
)
_TAKES_SEVERAL = re.compile("--(served-model-name|lora-.*|api-key|allowed-.*|.*-sizes|.*-bs)")
_HOLDS_FLAGS = re.compile(r"@|^\$\{?\w*(spec|draft|dflash|args|flags|opts|extra)", re.IGNORECASE)


class Option(NamedTuple):
    name: str  # the long spelling
    value: str | None
    first: Word
    last: Word  # the value, if that is a word of its own
    is_positional: bool = False


class Setting(NamedTuple):
    name: str  # the flag's long spelling
    values: list[str]  # a switch has none
    start: int  # in the file
    end: int


class Settings(NamedTuple):
    """The YAML file of flags that vLLM and SGLang take with --config."""

    origin: str = ""
    text: str = ""
    entries: tuple[Setting, ...] = ()
    is_alone: bool = False  # given without a line, so that one was made up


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
    path: Path | None = None  # of the file that holds it
    origin: str = "the launch line"
    echo: Quote | None = None  # the line of a log from which it was rebuilt
    index: int = 0  # among the servers of the input
    copies: tuple[int, ...] = ()  # the others that are alike, as a leader's workers are
    workload: Workload | None = None  # then the outermost script is made of its arguments
    settings: Settings = field(default_factory=Settings)
    unread: tuple[str, ...] = ()  # what may hold more flags, and could not be read

    @cached_property
    def options(self) -> tuple[Option, ...]:
        return tuple(_options(self.arguments, self.syntax))

    @cached_property
    def flags(self) -> Flags:
        """The line wins over its settings file, and both over a variable that stands for a flag."""
        given = {each.name: next(iter(each.values), None) for each in self.settings.entries}
        for option in self.options:
            if option.name.startswith("--no-"):
                given.pop(option.name.replace("no-", "", 1), None)
            earlier = given.get(option.name) if option.name in self.syntax.accumulates else None
            given[option.name] = f"{earlier},{option.value}" if earlier else option.value
        variables = self.environment.items()
        return {self.syntax.variable_name(name): value for name, value in variables} | given

    @property
    def read_flags(self) -> dict[str, str]:
        return {name: value or "" for name, value in self.flags.items() if self.reads(name)}

    @cached_property
    def speculation(self) -> Speculation:
        return self.syntax.speculation(self.flags)

    @property
    def ignored_settings(self) -> Option | None:
        """The engines look for --config as a word of its own, and do nothing with --config=FILE."""
        named = (option for option in self.options if option.name == self.syntax.settings_file)
        return next((option for option in named if option.first == option.last), None)

    @property
    def end_of_split_json(self) -> Word | None:
        """Without quotes around it, JSON is split at its spaces."""
        values = {option.last for option in self.options if not option.is_positional}
        loose = (word for word in self.arguments if word.is_known and word not in values)
        return next((word for word in loose if word.value.count("}") > word.value.count("{")), None)

    @property
    def secrets(self) -> list[str]:
        """Each value of a flag such as --api-key, which takes several."""
        found = [value for name, value in self.flags.items() if is_secret_name(name) and value]
        for option in self.options:
            if is_secret_name(option.name):
                rest = (word.value for word in self.arguments[self.arguments.index(option.last) :])
                found += [option.value or "", *takewhile(_is_value, list(rest)[1:])]
        for setting in self.settings.entries:
            found += setting.values if is_secret_name(setting.name) else ()
        return [each for each in found if len(each) > _TOO_SHORT_TO_FIND]

    @property
    def hidden_flags(self) -> list[str]:
        """What was not read, and may hold a flag or a value that a check needs."""
        others = {o.last for o in self.options if o.value and not self.reads(o.name)}
        unknown = (word for word in self.arguments if not word.is_known)
        hidden = [w.text for w in unknown if w not in others or _HOLDS_FLAGS.search(w.text)]
        hidden += [
            name
            for name, value in self.environment.items()
            if is_variable(value) and self.reads(self.syntax.variable_name(name))
        ]
        return [*hidden, *self.unread, *filter(None, [self.other_branch])]

    @property
    def scripts(self) -> list[Script]:
        return [self.script, *([self.outer.script] if self.outer else [])]

    @property
    def unread_files(self) -> list[str]:
        """Those that may set variables."""
        return [name for script in self.scripts for name in script.unread]

    @property
    def other_branch(self) -> str | None:
        """Where a script that could go another way speaks of a drafter that this way lacks."""
        said = self.speculation
        if said.is_dflash or said.faults or not any(each.chose_branch for each in self.scripts):
            return None
        flags = "algorithm" if said.drafter else r"--spec|-draft|\s-(sc|md)\b"
        words = "dflash|dspark" if said.method else flags
        found = re.search(rf"(?im)^[^#\n]*({words})", self.text)
        return found and f"the branch with line {self.quote_at(found.end()).line}"

    def reads(self, flag: str) -> bool:
        """False for one such as --api-key, whose value no check needs."""
        return flag.partition(".")[0] in self.syntax.flags or flag.startswith("--spec")

    @property
    def speculates(self) -> bool:
        said = self.speculation
        return bool(said.method or said.drafter or said.faults or self.has_drafter_for_target)

    @property
    def has_drafter_for_target(self) -> bool:
        return self.serves_speculators_model or self.serves_drafter_alone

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
        read = {o.last for o in self.options if self.reads(o.name)}
        hidden = self.workload.hidden if self.workload else str
        return tuple(
            without_secrets(word.value)
            if word in read and word.value != hidden(word.shown)
            else hidden(word.shown)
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
        image = self.container.image if self.container and self.container.is_new else None
        return image if image and image.value else None

    @property
    def has_engine_image(self) -> bool:
        """Whether it is named like the engine's own images, as a mirror's are."""
        return bool(self.image and re.search(self.syntax.image, f"{self.image.value}:"))

    @property
    def has_own_image(self) -> bool:
        return bool(self.image and self.image.value.startswith(self.syntax.publisher))

    @property
    def as_argument(self) -> str | None:
        """For --command in advice. None if that would show a secret, or there is no such line."""
        if self.path:
            return shell_path(self.path)
        is_safe = self.text.isprintable() and without_secrets(self.text, self.secrets) == self.text
        return self.text if is_safe and not self.echo else None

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
    def model_config(self) -> ConfigFile | None:
        """Where the model may be a drafter. One that cannot be read is reported as the target."""
        if not self.target:
            return None
        source = self.on_this_machine(self.target)
        is_plain = self.speculation.drafter and not _DRAFTERS_NAME.search(source)
        with suppress(ForgeError):
            return None if is_plain and not files.occupied(Path(source)) else find_config(source)
        return None

    @property
    def serves_speculators_model(self) -> bool:
        """Whether its model is a drafter, from which the engine learns the target."""
        is_followed = self.syntax.follows_verifier and not self.speculation.drafter
        config = self.model_config if is_followed else None
        return config is not None and dialect_of(config.raw) == "speculators"

    @property
    def serves_drafter_alone(self) -> bool:
        """Whether its model is a drafter that the engine will take for a whole model."""
        if (config := self.model_config) is None:
            known = find_reference(self.target) if self.target and "/" in self.target else None
            is_followed = known and known.layout == "speculators" and self.syntax.follows_verifier
            return bool(known and known.origin == "published" and not is_followed)
        if dialect_of(config.raw) == "speculators":
            return not self.syntax.follows_verifier
        is_named = "DraftModel" in str(config.raw.get("architectures"))
        return config.from_gguf or NESTED in config.raw or is_named

    @property
    def may_use_bundled_drafter(self) -> bool:
        """DSpark with no drafter takes one from its target, unless that is known to hold none."""
        if self.speculation.drafter or (self.speculation.method or "").lower() != "dspark":
            return False
        config = self.model_config
        return not config or bool(_MAY_BUNDLE.search(str(config.raw)))

    def quote(self, flag: str | None = None) -> Quote:
        """The file's line that holds the flag, or else the one where the server's command is."""
        names = [name for name in self.flags if flag in (name, name.partition(".")[0])]
        for option in () if self.settings.is_alone else reversed(self.options):
            if option.name in names:
                return self.quote_at(self._offset(option.first), self._offset(option.last))
        for setting in self.settings.entries:
            if setting.name in names:
                return self.quote_at(setting.start, setting.end, self.settings)
        for variable in self.environment:
            if self.syntax.variable_name(variable) in names and variable in self.text:
                return self.quote_at(self.text.index(variable))
        if self.settings.is_alone:
            return self.quote_at(self.settings.entries[0].start, file=self.settings)
        if not (words := self.command.words):
            return self.quote_image()
        return self.quote_word(words[max(len(words) - len(self.arguments) - 1, 0)])

    def quoting(self, finding: Finding, about: str | None) -> Finding:
        """With the line of the flag that `about` names or is in, else of the first on drafting."""
        flags = self.read_flags
        meant = [name for name in flags if about and (name in about or about in flags[name])]
        meant += [name for name in flags if "spec" in name]
        return replace(finding, evidence=(self.quote(next(iter(meant), None)),))

    def quote_word(self, word: Word) -> Quote:
        return self.quote_at(self._offset(word))

    def quote_image(self) -> Quote:
        if self.workload and self.container:
            return self.quote_at(self.container.image.start)
        return self.quote_word(self.image) if self.image else self.quote()

    def _offset(self, word: Word) -> int:
        """Of a word in the input, which differs from the script by its layout and its quoting."""
        is_outer = not self.outer or word in self.outer.command.words
        script = (self.outer or self).script if is_outer else self.script
        if self.workload and is_outer:
            return self.workload.arguments[script.commands[0].words.index(word)].start
        start = 0 if is_outer or not self.outer else self._offset(self.outer.word)
        typed = word.text.partition("=")[0].partition("\n")[0] or word.text
        places = [
            found.start() for found in re.compile(re.escape(typed)).finditer(self.text, start)
        ]
        earlier = script.text.count(typed, 0, word.start)
        return places[min(earlier, len(places) - 1)] if places else start

    def quote_at(self, start: int, end: int = 0, file: Settings | None = None) -> Quote:
        """From the line that holds `start` to that of `end`, as one."""
        if self.echo:
            return self.echo
        origin, text = (file.origin, file.text) if file else (self.origin, self.text)
        first, last = line_number(text, start), line_number(text, max(start, end))
        lines = " ".join(line.strip() for line in text.split("\n")[first - 1 : last])
        return Quote(origin, first, without_secrets(lines, self.secrets))

    def on_this_machine(self, name: str, revision: str | None = None) -> str:
        """A model's path outside the container and from our own folder, or else its hub id."""
        name = name.replace("\\", "/") if self.script.dialect.is_windows else name
        places = (name, f"{name}/{CONFIG_NAME}")  # which may have a mount of its own
        mounted = self.container and next(filter(None, map(self.container.outside, places)), None)
        # A link may dangle here, and lead to another of the container's mounts.
        if self.container and mounted and not os.path.exists(mounted):  # noqa: PTH110
            mounted = self.container.outside(self.container.followed(name)) or mounted
        path = mounted or self.command.folder / files.as_path(name)
        if files.occupied(path) or re.match(r"[/.~]|[A-Za-z]:/", name):
            return str(path)
        return f"{name}@{revision}" if revision else name


class Outer(NamedTuple):
    """The command that hands the server's script to a shell, as in `bash -c '...'`."""

    script: Script
    word: Word
    command: Command
    passed: tuple[Word, ...] = ()  # its words that the script gives the server, as "$@"


def _is_value(word: str) -> bool:
    return not _FLAG.match(word.lstrip())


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
        is_in_list = bool(_TAKES_SEVERAL.fullmatch(name))
        if equals or _SWITCH.fullmatch(name) or not following or _FLAG.match(following[0].value):
            yield Option(name, value if equals else None, word, word)
        else:
            at += 1
            yield Option(name, following[0].value, word, following[0])
