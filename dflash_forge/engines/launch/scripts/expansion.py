"""What bash makes of a word, as far as that can be told without running anything."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from dflash_forge.core import files
from dflash_forge.engines.launch.scripts.bash_tree import Node
from dflash_forge.engines.launch.scripts.nested import IN_INNER_SHELL
from dflash_forge.engines.launch.shell import Budget, Script, Text, Value, Variables, Word

ARGUMENTS = "@"  # among the variables; absent where they are the script's own
_SET_BY_ARITHMETIC = re.compile(r"\b\w+(?= *(?:[-+*/%&|^]?=[^=]|<<=|>>=|\+\+|--))|(?<=\+\+|--)\w+")
_SET_BY_BASH = re.compile(
    r"BASH.*|SLURM.*|.*UID|HOSTNAME|OSTYPE|RANDOM|OPT(ARG|IND)|REPLY|[^\w#]|0"
)
_IN_OUTER_SHELL = re.compile(r"(\$\w+|\$\{[^}]*\}|\$\()")
NOWHERE = Path("$PWD")  # a folder that cannot be told


@dataclass(frozen=True)
class State:
    """What earlier commands leave behind for later ones."""

    variables: Variables
    exported: frozenset[str] = frozenset()
    folder: Path = Path()
    detours: int = 0
    is_open: bool = False  # a file that was not read may have set any variable

    def setting(self, variables: Variables) -> State:
        return replace(self, variables={**self.variables, **variables})

    def without(self, *names: str) -> State:
        return replace(self, variables={n: v for n, v in self.variables.items() if n not in names})

    def exporting(self, *names: str) -> State:
        return replace(self, exported=self.exported.union(names))

    def off_course(self) -> State:
        return replace(self, detours=self.detours + 1)


def merged(*states: State) -> State:
    """What holds whichever of them is reached."""
    fewest = min(state.detours for state in states)
    return reduce(_common, (state for state in states if state.detours == fewest))


def _common(one: State, other: State) -> State:
    if one is other:
        return one
    variables = {}
    for name in one.variables.keys() | other.variables.keys():
        first, second = one.variables.get(name), other.variables.get(name)
        if isinstance(first, Text | None) or isinstance(second, Text | None) or first == second:
            variables[name] = first if first == second else None
        else:
            variables[name] = _common_words(first, second, Word.unknown_rest(name))
    folder = one.folder if one.folder == other.folder else NOWHERE
    exported, is_open = one.exported | other.exported, one.is_open or other.is_open
    return State(variables, exported, folder, one.detours, is_open)


def _common_words(one: Sequence[Word], other: Sequence[Word], rest: Word) -> tuple[Word, ...]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    shared = tuple(word for word, _ in pairs)
    return shared if rest in shared[-1:] else (*shared, rest)


class _Piece(NamedTuple):
    text: Text
    splits: bool = False  # it came from an expansion outside quotes
    word: Word | None = None  # the array's element that it is
    starts_word: bool = False


@dataclass
class Expander(Budget):
    script: Script
    state: State
    text: str  # that the nodes' offsets are in
    outer: Variables | None = None  # of the shell that hands this script over in double quotes
    # Where `text` is not the script's but is brought in by `eval` or `source`: the word that does.
    host: Word | None = None
    is_here: bool = False  # its files are those of this machine
    path: Path | None = None
    is_testing: bool = False

    def substitute(self, commands: Node) -> Text | None:
        raise NotImplementedError

    @contextmanager
    def using(self, **changes: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    def file(self, name: str) -> Path:
        """A script that needs a file from its own folder is run there."""
        path = self.state.folder / files.as_path(name)
        beside = self.path.parent / path if self.path else path
        return path if files.occupied(path) or not files.occupied(beside) else beside

    def placed(self, node: Node, text: Text) -> Word:
        if host := self.host:
            self.script.bundles.add((host.start, host.end))
            shown = text.shown if host.value == host.shown else host.content.part(text.value).shown
            return Word(host.start, host.end, host.text, text.value, shown, text.is_known)
        return Word(node.start, node.end, self.spelling(node), *text)

    def words(self, nodes: Sequence[Node]) -> tuple[Word, ...]:
        return tuple(word for node in nodes for word in self._fields(node))

    def string(self, parts: Sequence[Node], *, is_quoted: bool = False) -> Text:
        """Where a word is not split, as in an assignment."""
        pieces, space = self._pieces(parts, is_quoted), Text.typed(" ")
        return Text.joined([t for p in pieces for t in (*[space] * p.starts_word, p.text)])

    def document(self, redirection: Node) -> Text:
        text = self.string(redirection.parts[1].parts, is_quoted=True)
        tabs = re.compile(r"(?m)^\t+" if redirection.operator == "<<-" else "(?!)")
        return text.changed(partial(tabs.sub, ""))

    def spelling(self, node: Node) -> str:
        return self.text[node.start : node.end].translate(IN_INNER_SHELL)

    def calculate(self, node: Node) -> None:
        """Arithmetic is not done, so the variables that it sets are unknown."""
        names = _SET_BY_ARITHMETIC.findall(self.spelling(node))
        self.state = self.state.setting(dict.fromkeys(names))

    def _fields(self, node: Node) -> list[Word]:
        fields: list[list[_Piece]] = [[]]
        for piece in self._pieces(node.parts, is_quoted=False):
            if piece.starts_word:
                fields.append([])
            for at, part in enumerate(_split(piece)):
                if at:
                    fields.append([])
                if part.text.value or not part.splits:
                    fields[-1].append(part)
        fields = [each for each in fields if each]
        if len(fields) > 1 and any(len(each) > 1 or not each[0].word for each in fields):
            self.script.bundles.add(self.placed(node, Text.typed(""))[:2])
        return [
            (len(each) == 1 and each[0].word)
            or self.placed(node, Text.joined([piece.text for piece in each]))
            for each in fields
        ]

    def _pieces(self, parts: Sequence[Node], is_quoted: bool) -> Iterator[_Piece]:
        for part in parts:
            if part.kind in ("text", "escaped") or (part.kind == '"' and not part.parts):
                yield _Piece(Text.typed(part.value))
            elif part.kind == "'":
                yield _Piece(self._single_quoted(self.text[part.start + 1 : part.end - 1]))
            elif part.kind == '"':
                yield from self._pieces(part.parts, is_quoted=True)
            else:
                for piece in self._expansion(part, is_quoted):
                    self.spend(len(piece.text.value) + 1)
                    yield piece

    def _single_quoted(self, typed: str) -> Text:
        def meaning(spelling: str) -> Text:
            value = (self.outer or {}).get(spelling.strip("${}"))
            return value if isinstance(value, Text) else Text.unknown(spelling)

        is_literal = self.outer is None
        text = Text.typed(typed) if is_literal else Text.filled(typed, _IN_OUTER_SHELL, meaning)
        return text.changed(lambda each: each.translate(IN_INNER_SHELL))

    def _expansion(self, part: Node, is_quoted: bool) -> list[_Piece]:
        if part.kind == "substitution" and (text := self.substitute(part.parts[0])):
            return [_Piece(text, not is_quoted)]
        if part.kind == "parameter" and (pieces := self._parameter(part, is_quoted)) is not None:
            return pieces
        if part.kind == "arithmetic":
            self.calculate(part)
        return [_Piece(Text.unknown(self.spelling(part)))]

    def _parameter(self, part: Node, is_quoted: bool) -> list[_Piece] | None:
        (name, _, index), operator = part.value.rstrip("]").partition("["), part.operator
        is_outer = self.outer is not None and self.text[part.start] == "$" and not self.host
        variables = self.outer if self.outer is not None and is_outer else self.state.variables
        is_set, value = self.looked_up(name, index or "0", variables)
        if (value is None and is_set) or (is_quoted and "*" in (name, index)):
            return None
        if isinstance(value, Text):
            if is_outer and re.search(r"""['"\\;&|]""", value.value):
                return None  # the inner shell reads it as more than text
            shown = value.shown if value.shown != f"${{{name}}}" else self.spelling(part)
            pieces = [_Piece(value._replace(shown=shown), not is_quoted)]
        else:
            words = enumerate(value or ())
            pieces = [_Piece(word.content, not is_quoted, word, at > 0) for at, word in words]
        if operator in ("", "?", ":?"):
            return pieces if is_set else None
        is_given = is_set and any(p.text.value or operator[0] != ":" for p in pieces)
        if is_given and not any(p.text.is_known for p in pieces) and operator[-1] == "+":
            return None
        self.script.chose_branch |= operator[-1] == "+" and not is_given
        if is_given != (operator[-1] == "+"):
            return pieces
        other = part.parts[0].parts
        if operator[-1] == "=":
            self.state = self.state.setting({name: self.string(other, is_quoted=is_quoted)})
        if is_quoted and any(each.kind == "'" for each in other):
            return None
        return [  # in ${NAME:-WORD}, even what is typed is split
            piece._replace(splits=piece.splits or (each.kind == "text" and not is_quoted))
            for each in other
            for piece in self._pieces([each], is_quoted)
        ] or [_Piece(Text("", ""), not is_quoted)]

    def looked_up(self, name: str, index: str, variables: Variables) -> tuple[bool, Value]:
        """Whether it may be set, and its value if that is known."""
        if name == "PWD":
            folder = str(self.state.folder.absolute())
            return True, None if "$" in folder else Text.typed(folder)
        if name in ("@", "*", "#") or (name.isdigit() and name != "0"):
            if ARGUMENTS not in variables:
                return (True, Text.typed("0")) if name == "#" and self.is_testing else (False, None)
            name, index = ARGUMENTS, str(int(name) - 1) if name.isdigit() else name
        value = variables.get(name)
        if name not in variables:
            return self.state.is_open or bool(_SET_BY_BASH.fullmatch(name)), None
        if isinstance(value, Text | None):
            return True, value if index in ("0", "@", "*") else None
        if index in ("@", "*"):
            return True, value
        if index == "#":
            return True, Text.typed(str(len(value))) if all(w.is_known for w in value) else None
        if not index.isdigit() or any(
            "@" in w.text for w in value[: int(index) + 1] if not w.is_known
        ):
            return True, None
        return (True, value[int(index)].content) if int(index) < len(value) else (False, None)


def _split(piece: _Piece) -> list[_Piece]:
    text = piece.text
    if not piece.splits or not re.search(r"[ \t\n]", text.value):
        return [piece]
    # The spaces within an unknown $(command) are not the value's.
    values = re.split(r"[ \t\n]+" if text.is_known else r"[ \t\n]+(?![^(]*\))", text.value)
    return [
        _Piece(part if re.search("[$`]", part.value) else part._replace(is_known=True), splits=True)
        for part in map(text.part, values)
    ]
