"""Shell text as words that remember their place, so that one can change and the rest stay.

shlex drops the layout, the comments and the difference between '$HOME' and "$HOME".
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dflash_forge.core import files, limits
from dflash_forge.core.findings import ForgeError

_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)|\$\{[^}]*\}|`[^`\n]*`"
_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
_LINE_END = r"\\[^\S\n]*(?=\n|\Z)|\\[^\S\n]+(?=#)"
_TOKEN = re.compile(
    rf"(?P<gap>(?:\s|{_LINE_END}|`#[^`\n]*`|#[^\n]*)+)"
    r"|(?P<redirection>[0-9&]?[<>]+&?)"
    r"|(?P<separator>[;&|()]+)"
    rf"|(?P<word>(?:{_QUOTED}|{_SUBSTITUTION}|(?!{_LINE_END})\\.|[^\s'\"\\;&|()<>])+)",
    re.DOTALL,
)
_PIECE = re.compile(rf"{_QUOTED}|(?:\\.|[^'\"\\])+", re.DOTALL)
_VARIABLE = r"\$(?P<bare>\w+)|\$\{(?P<braced>\w+)(?::?[-=](?P<default>[^}]*)|:?\?[^}]*)?\}"
_EXPANSION = re.compile(rf"\\(?P<escaped>.)|{_VARIABLE}|{_SUBSTITUTION}|\$[@*]", re.DOTALL)
_PROMPT = r"(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+[: ][^\s$#]*[$#]|[$%>!])"
_DECORATION = re.compile(
    rf"^[^\S\n]*(?:```\w*[^\S\n]*$|{_PROMPT}(?:[^\S\n]|(?=vllm|python)))", re.MULTILINE
)
_ARRAY_START = re.compile(r"[A-Za-z_]\w*\+?=")
_ARRAY_USE = re.compile(r'"?\$\{(\w+)\[@\]\}"?')
_DECLARATIONS = ("export", "readonly", "local", "declare")
_TYPOGRAPHY = re.compile("^[\u2013\u2014\u2018\u2019\u201c\u201d]|=[\u2018\u201c]")
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_HARMLESS = re.compile(r"[0-9.,]{1,5}")  # a port, a size, or a list of GPUs

# In a script that one shell hands to another, stand-ins mark what the first must not expand.
_FOR_INNER_SHELL = str.maketrans("$`", "\ue000\ue001")
_IN_INNER_SHELL = str.maketrans("\ue000\ue001", "$`")
_INNER_VARIABLE = re.compile("[\ue000\ue001]")
_IN_DOUBLE_QUOTES = str.maketrans(
    {"\ue000": r"\$", "\ue001": r"\`", '"': r"\"", "!": "\"'!'\""}  # bash's history acts on !
)


class Word(NamedTuple):
    start: int
    end: int
    text: str  # as typed
    value: str  # as the program gets it; a variable without a known value stays as it is
    shown: str  # as `value`, but with the environment's variables, which may be secrets, unexpanded
    is_known: bool = True


class Command(NamedTuple):
    words: tuple[Word, ...]  # those of an array have their place in its definition
    end: int
    exported: Mapping[str, str]  # the variables that earlier commands exported
    folder: Path  # that relative paths start from


class Edit(NamedTuple):
    start: int
    end: int
    text: str


@dataclass
class Script:
    text: str = ""  # the input, as a shell would accept it
    commands: list[Command] = field(default_factory=list)
    rejoined: list[str] = field(default_factory=list)  # flags that a shell would have cut off

    def edited(self, edits: Iterable[Edit]) -> str:
        pieces, at = [], 0
        for edit in sorted(edits, key=lambda each: (each.start, each.end)):
            pieces += [self.text[at : edit.start], edit.text]
            at = edit.end
        return "".join([*pieces, self.text[at:]]).strip()

    def removal(self, first: Word, last: Word) -> Edit:
        """Takes the space or the line break before the words with them."""
        before = self.text[: first.start].rstrip(" \t")
        while before.endswith("\\\n"):  # a bare one, as in an array, may end a comment
            before = before[:-2].rstrip(" \t")
        return Edit(len(before), last.end, "")

    def gap_before(self, word: Word) -> str:
        return self.text[self.removal(word, word).start : word.start] or " "


def inner_script(word: Word) -> str:
    """The script in a word such as that after `bash -c`. `handed_over` is the way back."""
    if is_single_quoted(word):
        return word.value

    def unquoted(piece: str) -> str:
        if piece.startswith("'"):
            return for_inner_shell(piece[1:-1])
        text, escapable = (piece[1:-1], r'[$`"\\]') if piece.startswith('"') else (piece, ".")
        return re.sub(rf"\\({escapable})", lambda found: for_inner_shell(found[1]), text)

    return "".join(map(unquoted, _PIECE.findall(word.text)))


def is_single_quoted(word: Word) -> bool:
    """With nothing in it for the outer shell to expand."""
    others = [piece for piece in _PIECE.findall(word.text) if not piece.startswith("'")]
    return not word.text.startswith('"') and not re.search("[$`]", "".join(others))


def for_inner_shell(text: str) -> str:
    return text.translate(_FOR_INNER_SHELL)


def handed_over(script: str, like: Word) -> str:
    if is_single_quoted(like):
        return shlex.quote(script.translate(_IN_INNER_SHELL))
    return '"' + re.sub(r"\\(?!\n)", r"\\\\", script).translate(_IN_DOUBLE_QUOTES) + '"'


def unreadable(cause: str, fix: str) -> ForgeError:
    return ForgeError("launch-line-unreadable", f"The launch line {cause}.", fix)


def parse_script(text: str, environment: Mapping[str, str]) -> Script:
    """Read commands as they are pasted from a model card, a terminal or a script."""
    text = _DECORATION.sub("", "\n".join(text.lstrip("\ufeff").splitlines())).strip()
    if re.search(r"\s[`^][^\S\n]*\n", text):
        raise unreadable("is for PowerShell or cmd", "Write it for a POSIX shell, on one line.")
    script, shell = Script(), _Shell(dict(environment))
    words: list[Word] = []
    at, is_redirected = 0, False
    array: str | None = None  # the start of the assignment whose elements are being read
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            raise unreadable(
                f"has a quote that is not closed, {_place(text[:at])}",
                'Save the line in a file, and pass --command "$(cat FILE)".',
            )
        piece, at = token[0], token.end()
        ends_command = token.lastgroup == "separator"
        if piece.startswith("(") and words and _ARRAY_START.fullmatch(words[-1].text):
            array, words, ends_command = words[-1].text, [], False
        if token.lastgroup == "word" and _TYPOGRAPHY.search(piece):
            raise unreadable(
                "has a typographic dash or quote, which a shell takes as a letter, "
                + _place(script.text + piece.partition("=")[0]),
                "Type it again with -- and straight quotes.",
            )
        if array:
            if ")" in piece and token.lastgroup == "separator":
                shell.define_array(array, words)
                array, words = None, []
            elif token.lastgroup == "word":
                words.append(shell.word(piece, len(script.text)))
            script.text += piece
            continue
        if token.lastgroup == "gap":
            piece, ends_command = _mended_gap(piece, text[at:] if words else "", script)
        elif token.lastgroup == "word" and not is_redirected:
            words.append(shell.word(piece, len(script.text)))
        if token.lastgroup != "gap":
            is_redirected = token.lastgroup == "redirection"
        script.text += piece
        if words and (ends_command or at == len(text)):
            script.commands.append(shell.note(tuple(words)))
            words = []
    return script


def _place(before: str) -> str:
    """By the last flag. The text itself is not quoted, since it may be a key."""
    flags = re.findall(r"(?<!\S)--?[A-Za-z][\w.-]*", before)
    return f"after {flags[-1]}" if flags else "before its first flag"


def _mended_gap(gap: str, rest: str, script: Script) -> tuple[str, bool]:
    """The gap as a shell needs it, and whether it ends a command."""
    gap = re.sub(r"[^\S\n\t]", " ", gap)
    lines = gap.split("\n")
    if not rest or len(lines) == 1:
        return re.sub(r"\\ *$", "", gap, flags=re.M), len(lines) > 1
    if all(line.rstrip(" \t") == line and line.strip() == "\\" for line in lines[:-1]):
        return (gap if "#" not in lines[-1] else " "), False
    if not (rest.startswith("-") or (len(lines) == 2 and "\\" in lines[0].partition("#")[0])):
        return re.sub(r"\\ *$", "", gap, flags=re.M), True
    if "`#" not in gap:
        script.rejoined.append(rest.split()[0].partition("=")[0])
    return " \\\n" + lines[-1].partition("`")[0], False


@dataclass
class _Shell:
    """What earlier commands leave behind for later ones."""

    variables: dict[str, str]
    exported: dict[str, str] = field(default_factory=dict)
    folder: Path = Path()
    arrays: dict[str, list[Word] | None] = field(default_factory=dict)
    typed_in: set[str] = field(default_factory=set)  # variables whose values stand in the text
    expanded_characters: int = 0

    def _count(self, characters: int) -> None:
        self.expanded_characters += characters
        if self.expanded_characters > (most := limits.EXPANDED_CHARACTERS):
            raise files.past_limit(
                f"The launch line's variables expand to over {most:,} characters."
            )

    def define_array(self, start: str, words: list[Word]) -> None:
        """One that is set twice, or added to, depends on conditions that are not followed."""
        name = start.rstrip("+=")
        self.arrays[name] = None if name in self.arrays or start.endswith("+=") else words

    def _elements(self, word: Word) -> list[Word]:
        used = _ARRAY_USE.fullmatch(word.text)
        elements = self.arrays.get(used[1]) if used else None
        self._count(sum(len(each.value) + 1 for each in elements or ()))
        return [word] if elements is None else elements

    def word(self, text: str, start: int) -> Word:
        unknown: list[str] = []
        value, shown = (
            "".join(
                self._unquoted(piece, unknown, hides) for piece in _PIECE.findall(text)
            ).translate(_IN_INNER_SHELL)
            for hides in (False, True)
        )
        is_known = not unknown and not _INNER_VARIABLE.search(re.sub(r"'[^']*'", "", text))
        return Word(start, start + len(text), text, value, shown, is_known)

    def _unquoted(self, piece: str, unknown: list[str], hides: bool) -> str:
        if piece.startswith("'"):
            return piece[1:-1]
        is_quoted = piece.startswith('"')

        def expanded(found: re.Match[str]) -> str:
            if escaped := found["escaped"]:
                is_literal = is_quoted and escaped not in '$`"\\\n'
                return found[0] if is_literal else escaped.strip("\n")
            name = "PWD" if found[0] in ("$(pwd)", "`pwd`") else found["bare"] or found["braced"]
            value = self.variables.get(name) or found["default"]
            if name == "PWD":
                value = str(self.folder.absolute())
            # Without quotes, a value with spaces is several words, which cannot be edited singly.
            if value is None or "$" in value or (" " in value and piece == found[0]):
                unknown.append(found[0])
                return found[0]
            is_inherited = self.variables.get(name) and name not in self.typed_in
            if hides and is_inherited and not _HARMLESS.fullmatch(value):
                return found[0]
            self._count(0 if hides else len(value))
            return value

        return _EXPANSION.sub(expanded, piece[1:-1] if is_quoted else piece)

    def note(self, words: tuple[Word, ...]) -> Command:
        expanded = tuple(each for word in words for each in self._elements(word))
        command = Command(expanded or words, words[-1].end, dict(self.exported), self.folder)
        first, assigned = words[0].value, assignments(words)
        if first == "cd" and len(words) == 2:
            self.folder /= os.path.expanduser(words[1].value)  # noqa: PTH111  raises on ~nobody
        elif first in _DECLARATIONS or all(ASSIGNMENT.match(word.text) for word in words):
            self.variables |= assigned
            self.typed_in -= assigned.keys()
            self.typed_in |= assignments(w for w in words if w.shown == w.value).keys()
            self.exported |= assigned if first == "export" else {}
        return command


def assignments(words: Iterable[Word]) -> dict[str, str]:
    pairs = (word.value.partition("=") for word in words if ASSIGNMENT.match(word.value))
    return {name: value for name, _, value in pairs}
