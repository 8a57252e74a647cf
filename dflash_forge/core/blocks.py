"""The blocks that a report or a model card is made of, and their Markdown.

A block holds plain text. Each printer escapes it for its own medium, so that a name or a prompt
never becomes markup.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dflash_forge.core.redaction import without_secrets

_MARKUP = re.compile(r"[\\`*\[\]<>|~&#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LONGEST_TEXT = 600


class Styled(NamedTuple):
    """Text with a Rich style, such as "bold red". Markdown leaves the style out."""

    text: str
    style: str


Cell = str | Styled


class Heading(NamedTuple):
    text: str
    level: int = 2
    style: str = "bold"


class Paragraph(NamedTuple):
    text: str
    style: str = ""
    whole: bool = False  # it names a path, so a terminal keeps it on one line


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    most: int | None = None  # further rows are only counted

    @property
    def shown(self) -> list[Sequence[Cell]]:
        rows = list(self.rows[: self.most])
        if hidden := len(self.rows) - len(rows):
            rows.append([Styled(f"{hidden} more; see --json", "dim")])
        return [[*row, *[""] * (len(self.headings) - len(row))] for row in rows]


class FactList(NamedTuple):
    """A label and a value on each row. A row without a value is left out."""

    rows: Mapping[str, Cell | None]
    whole: bool = False  # as in a paragraph


class Listing(NamedTuple):
    """Lines in a fixed-width font, each made of cells that follow one another."""

    lines: Sequence[Sequence[Cell]]


class ShellCommand(NamedTuple):
    """Lines to paste into a shell, already quoted."""

    text: str
    lead: str = ""  # what it is for
    as_typed: bool = False  # the user's own line, which would not start without the key in it

    @property
    def shown(self) -> str:
        return self.text if self.as_typed else str(without_secrets(self.text))


class FindingList(NamedTuple):
    findings: Sequence[Mapping[str, str]]  # as in a report's JSON


class RawMarkdown(NamedTuple):
    """Markup of our own, such as a link. It is written as it is, and a terminal leaves it out."""

    text: str


Block = Heading | Paragraph | Table | FactList | Listing | ShellCommand | FindingList | RawMarkdown


def printable(cell: Cell) -> str:
    """One line, with control characters and terminal escapes spelled out."""
    text = cell if isinstance(cell, str) else cell.text
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shortened(text: str, longest: int = 200) -> str:
    return text if len(text) <= longest else f"{text[:longest]}..."


def to_markdown(blocks: Iterable[Block]) -> str:
    """A block with nothing in it is left out."""
    return "\n\n".join(filter(None, map(_markdown, blocks))) + "\n"


def _markdown(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {_escaped(text)}"
        case Paragraph(text):
            return _escaped(text)
        case Table(headings):
            return _table(headings, block.shown)
        case FactList(rows):
            return _table(("", ""), [(label, value) for label, value in rows.items() if value])
        case Listing(lines):
            return _fenced("text", ["".join(map(printable, line)) for line in lines])
        case ShellCommand(_, lead):
            return f"{_escaped(lead)}\n\n{_fenced('sh', [block.shown])}".lstrip()
        case FindingList(findings):
            return "## Findings\n\n" + ("\n".join(map(_finding, findings)) or "None.")
        case RawMarkdown(text):
            return text


def _table(headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    head, *body = (f"| {' | '.join(map(_escaped, row))} |" for row in (headings, *rows))
    return "\n".join([head, "|---" * len(headings) + "|", *body]) if body else ""


def _fenced(language: str, lines: Sequence[str]) -> str:
    text = "\n".join(lines)
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"
    return text and f"{fence}{language}\n{text}\n{fence}"


def _finding(finding: Mapping[str, str]) -> str:
    severity, code, message, fix = (
        _escaped(finding[key]) for key in ("severity", "code", "message", "fix")
    )
    return f"- **{severity}** {code}: {message} {fix}".rstrip()


def _escaped(cell: Cell) -> str:
    return _MARKUP.sub(r"\\\g<0>", shortened(printable(cell), _LONGEST_TEXT))
