"""A script as words that remember their place, so that one can change and the rest stay."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from dflash_forge.core import files, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.redaction import is_secret_name

LONGEST_SCRIPT = 20_000
_HARMLESS = re.compile(r"[0-9.,]{0,5}")  # a port, a size, or a list of GPUs


class Budget:
    """Variables may double each other without end."""

    spent = 0

    def spend(self, characters: int) -> None:
        self.spent += characters
        if self.spent > limits.EXPANDED_CHARACTERS:
            raise expands_too_far()


class Text(NamedTuple):
    """A variable's value, or a part of a word. Its fields are those of Word."""

    value: str
    shown: str
    is_known: bool = True

    @classmethod
    def typed(cls, value: str) -> Text:
        return cls(value, value)

    @classmethod
    def unknown(cls, spelling: str) -> Text:
        return cls(spelling, spelling, is_known=False)

    @classmethod
    def inherited(cls, value: str, spelling: str) -> Text:
        """From the environment or another file, where it may be a secret."""
        return cls(value, value if _HARMLESS.fullmatch(value) else spelling)

    @classmethod
    def joined(cls, parts: Sequence[Text], gap: str = "") -> Text:
        Budget().spend(sum(len(each.value) for each in parts))
        value, shown = gap.join(p.value for p in parts), gap.join(p.shown for p in parts)
        return cls(value, shown, all(part.is_known for part in parts))

    @classmethod
    def filled(cls, text: str, variable: re.Pattern[str], meaning: Callable[[str], Text]) -> Text:
        """`variable` is one group."""
        parts = enumerate(variable.split(text))
        return cls.joined([meaning(part) if at % 2 else cls.typed(part) for at, part in parts])

    def changed(self, change: Callable[[str], str]) -> Text:
        return self._replace(value=change(self.value), shown=change(self.shown))

    def part(self, value: str) -> Text:
        """One of the words that it is split into. A flag's name is no secret."""
        is_shown = self.value == self.shown or re.fullmatch(r"--?[a-z][a-z.-]*", value)
        text = Text.typed(value) if is_shown else Text.inherited(value, "$HIDDEN")
        return text._replace(is_known=self.is_known)


class Word(NamedTuple):
    start: int
    end: int
    text: str  # as typed
    value: str  # as the program gets it; a variable without a known value stays as it is
    shown: str  # as `value`, but with the environment's variables, which may be secrets, unexpanded
    is_known: bool = True

    @classmethod
    def of(cls, token: re.Match[str], text: Text) -> Word:
        return cls(token.start(), token.end(), token[0], *text)

    @classmethod
    def unknown_rest(cls, array: str) -> Word:
        """Stands for those words of an array that cannot be told."""
        spelling = f"${{{array}[@]}}"
        return cls(0, 0, spelling, *Text.unknown(spelling))

    @property
    def content(self) -> Text:
        return Text(self.value, self.shown, self.is_known)


Value = Text | tuple[Word, ...] | None  # of a variable; None if it cannot be told
Variables = Mapping[str, Value]


class Command(NamedTuple):
    words: tuple[Word, ...]  # those of an array have their place in its definition
    end: int
    exported: Mapping[str, str]  # the variables that earlier commands exported
    folder: Path  # that relative paths start from
    variables: Variables = MappingProxyType({})
    detours: int = 0  # how many settled conditions would have to go the other way for it to run


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Dialect(NamedTuple):
    name: str
    quote: Callable[[str], str]
    continuation: str = "\\\n"
    is_windows: bool = False


BASH = Dialect("bash", shlex.quote)


@dataclass
class Script:
    text: str = ""  # the input, as a shell would accept it
    commands: list[Command] = field(default_factory=list)
    dialect: Dialect = BASH
    rejoined: list[str] = field(default_factory=list)  # flags that a shell would have cut off
    # The places that stand for several words, as $FLAGS does. No one of those can be edited.
    bundles: set[tuple[int, int]] = field(default_factory=set)
    unread: list[str] = field(default_factory=list)  # files that may set variables
    chose_branch: bool = False  # by what holds here, with no arguments

    @classmethod
    def continued(cls, text: str, dialect: Dialect) -> Script:
        """Without the spaces after the mark that continues a line."""
        broken = re.escape(dialect.continuation[0]) + r"[ \t]+\n"
        mended = re.sub(broken, lambda _: dialect.continuation, text)
        return cls(mended, dialect=dialect, rejoined=re.findall(rf"{broken}\s*([^\s=]+)", text))

    def split(self, token: re.Match[str], whole: Text, values: Sequence[str]) -> list[Word]:
        """The words of a token whose variables were expanded first."""
        if len(values) > 1:
            self.bundles.add(token.span())
        return [Word.of(token, whole.part(value)) for value in values]

    def edited(self, edits: Sequence[Edit]) -> str:
        for edit in sorted(edits):
            for start, end in self.bundles:
                if edit.start < end and start < edit.end:
                    raise self._not_editable(start)
        for before, edit in pairwise(sorted(edits)):
            if edit.start < before.end:
                raise self._not_editable(edit.start)
        return applied(edits, self.text).strip()

    def removal(self, first: Word, last: Word) -> Edit:
        """Takes the space or the line break before the words with them."""
        between = self.text[first.end : last.start].replace(self.dialect.continuation, "")
        if last.start < first.start or between.strip(" \t\n,"):
            raise self._not_editable(first.start)
        start, end = self._gap_start(first), last.end
        if self.dialect.is_windows:  # in a list, one comma goes too
            if comma := re.compile(r"[ \t]*,").match(self.text, end):
                return Edit(start, comma.end(), "")
            if (before := self.text[:start].rstrip()).endswith(","):
                return Edit(len(before) - 1, end, "")
        return Edit(start, end, "")

    def gap_before(self, word: Word) -> str:
        return self.text[self._gap_start(word) : word.start] or " "

    def join(self, words: Iterable[str]) -> str:
        return " ".join(map(self.dialect.quote, words))

    def _gap_start(self, word: Word) -> int:
        before = self.text[: word.start].rstrip(" \t")
        while before.endswith(self.dialect.continuation):  # a bare break may end a comment
            before = before[:-2].rstrip(" \t")
        return len(before)

    def _not_editable(self, at: int) -> ForgeError:
        number = line_number(self.text, at)
        return unreadable(
            f"puts the flags together at line {number}, in a way that cannot be edited safely",
            "Write the drafter's flags into the server's command itself, or take them out.",
        )


def applied(edits: Iterable[Edit], text: str) -> str:
    pieces, at = [], 0
    for edit in sorted(edits, key=lambda each: (each.start, each.end)):
        pieces += [text[at : edit.start], edit.text]
        at = edit.end
    return "".join([*pieces, text[at:]])


def as_environment(variables: Variables, names: Iterable[str]) -> dict[str, str]:
    values = {name: variables[name] for name in sorted(names) if name in variables}
    return {name: v.value if isinstance(v, Text) else f"${name}" for name, v in values.items()}


def inherited(values: Mapping[str, str]) -> dict[str, Text | None]:
    return {
        name: None
        if is_secret_name(name) or "$" in value
        else Text.inherited(value, f"${{{name}}}")
        for name, value in values.items()
    }


def included_text(path: Path) -> str | None:
    """Of a file that a script names, if that is a small regular one that can be read."""
    with suppress(ForgeError, OSError, ValueError):
        if path.is_file():
            return files.decode_text(files.read_bytes(path, LONGEST_SCRIPT), str(path))
    return None


def unreadable(cause: str, fix: str, subject: str = "The launch line") -> ForgeError:
    return ForgeError("launch-line-unreadable", f"{subject} {cause}.", fix)


def line_number(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1


def after_last_flag(before: str) -> str:
    """A place in a line. The text itself is not quoted, since it may be a key."""
    flags = re.findall(r"(?<!\S)--?[A-Za-z][\w.-]*", before)
    return f"after {flags[-1]}" if flags else "before its first flag"


def unclosed_quote(text: str, at: int) -> ForgeError:
    number = line_number(text, at)
    return unreadable(
        f"has a quote that is not closed, {after_last_flag(text[:at])} (line {number})",
        "Close it, or save the line in a file and give that file's path.",
    )


def expands_too_far() -> ForgeError:
    most = limits.EXPANDED_CHARACTERS
    return files.past_limit(f"The launch line's variables expand to over {most:,} characters.")
