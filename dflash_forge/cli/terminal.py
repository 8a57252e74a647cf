"""Blocks and progress on a terminal. Text from a user's files always stays plain text."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import rich.table
from rich.console import Console
from rich.measure import measure_renderables
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.text import Text

from dflash_forge.core.blocks import (
    Block,
    Cell,
    FactList,
    FindingList,
    Heading,
    Listing,
    Paragraph,
    ShellCommand,
    Styled,
    Table,
    printable,
)
from dflash_forge.core.progress import Countdown, Notice, Progress
from dflash_forge.core.redaction import without_secrets

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}
_ASCII_BARS = str.maketrans("▁▂▃▄▅▆▇█", "_.:-=+*#")
_COLUMN_GAP = 2
_LONGEST_WORD = 28  # a longer one is a path, and may fold
_ESTIMATE_FROM_SECONDS = 300  # the past that a speed is averaged over

# Control characters but the tab, line separators, and what reverses the direction of text.
_CONTROLS = "\x00-\x08\n-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069"
_UNSAFE = re.compile(f"[{_CONTROLS}\ud800-\udfff]+")
_UNSAFE_IN_A_PATH = re.compile(f"[{_CONTROLS}\udc80-\udcff]+")  # with bytes that are not UTF-8
_QUOTED = re.compile(r"""(?<!\w)'[^']*(?:'"'"'[^']*)*'""")  # as shlex writes it


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def print_blocks(out: Console, blocks: Iterable[Block]) -> None:
    """A blank line parts the blocks, but not a heading from its body, nor two paragraphs."""
    previous: Block | None = None
    for block in filter(_has_content, blocks):
        runs_on = isinstance(previous, Paragraph) and isinstance(block, Paragraph)
        if previous and not (runs_on or isinstance(previous, Heading)):
            out.print()
        _print_block(out, block)
        previous = block


def _has_content(block: Block) -> bool:
    if isinstance(block, FactList):
        return any(block.rows.values())
    return bool(block.rows if isinstance(block, Table) else block[0])


def _print_block(out: Console, block: Block) -> None:
    match block:
        case Heading(text, _, style) | Paragraph(text, style, True):
            _print_whole(out, text, style)
        case Paragraph(text, style):
            out.print(_text(out, Styled(text, style)))
        case Table():
            _print_table(out, block)
        case FactList():
            _print_facts(out, block)
        case Listing(lines):
            joined = (Text.assemble(*(_text(out, cell) for cell in line)) for line in lines)
            out.print(Text("\n").join(joined), soft_wrap=True)
        case ShellCommand(_, lead, as_typed):
            if lead:
                out.print(lead)
            # Only the user's own line has several; in ours, a line break is part of a path.
            for line in block.shown.split("\n") if as_typed else [block.shown]:
                _print_whole(out, f"  {line}" if lead else line)
        case FindingList(findings):
            print_findings(out, findings)


def print_findings(out: Console, findings: Sequence[Mapping[str, str]]) -> None:
    for finding in findings:
        label = f"{finding['severity']}[{finding['code']}]"
        label_style = _SEVERITY_STYLES[finding["severity"]]
        _print_labelled(out, Styled(label, label_style), f": {finding['message']}", indent=2)
        if finding["fix"]:
            _print_whole(out, f"  fix: {finding['fix']}")


def _print_facts(out: Console, facts: FactList) -> None:
    rows = [(printable(without_secrets(f"{key}:")), v) for key, v in facts.rows.items() if v]
    indent = min(max(len(label) for label, _ in rows) + _COLUMN_GAP, out.width // 2)
    for label, value in rows:
        label = f"{label} ".ljust(indent)
        if facts.whole:
            _print_whole(out, label + (value if isinstance(value, str) else value.text))
        else:
            _print_labelled(out, Styled(label, "dim"), value, indent)


def _print_labelled(out: Console, label: Styled, value: Cell, indent: int) -> None:
    """Wrapped between words only, so that paths can be copied and searched for."""
    shown = _text(out, value)
    wrapper = textwrap.TextWrapper(
        out.width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    line = Text(wrapper.fill(label.text + shown.plain))
    line.stylize(label.style, 0, len(label.text))
    line.stylize(shown.style, len(label.text))
    out.print(line, soft_wrap=True)


def _print_table(out: Console, table: Table) -> None:
    """Rich narrows every column alike. This gives each its longest word, or else lists the rows."""
    rows = [[_text(out, cell) for cell in row] for row in table.shown]
    headings = [_text(out, heading) for heading in table.headings]
    sizes = [measure_renderables(out, out.options, c) for c in zip(headings, *rows, strict=True)]
    widths = [min(size.minimum, _LONGEST_WORD) for size in sizes]
    widths[0] = min(sizes[0].maximum, max(widths[0], out.width // 2))  # the name of the row
    spare = out.width - _COLUMN_GAP * (len(widths) - 1) - sum(widths)
    if spare < 0:
        for name, *cells in rows:
            out.print(name)
            for heading, cell in zip(headings[1:], cells, strict=True):
                if cell:
                    line = Text.assemble((f"{heading}: " if heading else "", "dim"), cell)
                    out.print(Padding(line, (0, 0, 0, 2), expand=False))
        return
    for wanted in ([size.minimum for size in sizes], [size.maximum for size in sizes]):
        while spare and (short := [at for at, most in enumerate(wanted) if widths[at] < most]):
            widths[min(short, key=widths.__getitem__)] += 1
            spare -= 1
    drawn = rich.table.Table(box=None, pad_edge=False, header_style="bold")
    for heading, width in zip(headings, widths, strict=True):
        drawn.add_column(heading, overflow="fold", width=width)
    for row in rows:
        drawn.add_row(*row)
    out.print(drawn)


def _text(out: Console, cell: Cell) -> Text:
    text = printable(cell)
    style = "" if isinstance(cell, str) else cell.style
    return Text(text.translate(_ASCII_BARS) if not out.encoding.startswith("utf") else text, style)


def _print_whole(out: Console, line: str, style: str = "") -> None:
    """One unbroken line, to be pasted. What a terminal would act on is written as bash's $'...'."""

    def spelled(found: re.Match[str]) -> str:
        octets = "".join(f"\\x{byte:02x}" for byte in found[0].encode(errors="surrogateescape"))
        return f"'$'{octets}''"

    line = _QUOTED.sub(lambda word: _UNSAFE_IN_A_PATH.sub(spelled, word[0]), line)
    line = _UNSAFE.sub(lambda found: printable(found[0]), line)
    # Segments, because Rich would turn a tab in a Text into spaces.
    segment = Segment(line, out.get_style(style or "none"))
    out.print(Segments([segment, Segment.line()]), soft_wrap=True)


@contextmanager
def shown_progress(*, log: bool = False) -> Iterator[Progress]:
    """A bar on stderr. With `log`, a line for each stage elsewhere: silence looks like a hang."""
    from rich import progress  # header commands seldom draw a bar

    errors = console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[left]}", style="progress.remaining"),
        console=errors,
        speed_estimate_period=_ESTIMATE_FROM_SECONDS,
        transient=True,
        redirect_stdout=False,
    )
    task_id, logged = bar.add_task("", left=""), set()
    (task,) = bar.tasks

    def show(stage: str, done: int, total: int) -> None:
        description = printable(without_secrets(str(stage)))
        if isinstance(stage, Notice):
            errors.print(description, soft_wrap=True)
            return
        # Stages that go on counting share one bar, and so one estimate.
        if done < task.completed:
            bar.reset(task_id)
        bar.update(task_id, description=description, completed=done, total=max(total, 1))
        left = total - done if isinstance(stage, Countdown) else task.time_remaining
        bar.update(task_id, left="" if left is None else timedelta(seconds=round(left)))
        if log and not errors.is_terminal and stage not in logged:
            logged.add(stage)
            errors.print(f"{description}..." + (f" about {left:.0f} s left" if left else ""))

    with bar if errors.is_terminal else nullcontext():
        yield show
