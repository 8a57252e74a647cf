"""Running a job and printing its outcome. Text from a user's files always stays plain text."""

from __future__ import annotations

import json
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import typer

from dflash_forge.commands.report import Report
from dflash_forge.core.findings import Finding, ForgeError, error
from dflash_forge.core.jsontext import dump_json
from dflash_forge.core.redaction import without_secrets
from dflash_forge.core.writing import exit_on_termination

# Rich is imported only when something is drawn, so --json starts faster.
if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

R = TypeVar("R", bound=Report)

INTERRUPTED = error("interrupted", "Interrupted.", "Run it again.")

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}
# Control characters but the tab, line separators, and what reverses the direction of text.
_CONTROLS = "\x00-\x08\n-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069"
_UNSAFE = re.compile(f"[{_CONTROLS}\ud800-\udfff]+")
_UNSAFE_IN_A_PATH = re.compile(f"[{_CONTROLS}\udc80-\udcff]+")  # with bytes that are not UTF-8
_QUOTED = re.compile(r"""(?<!\w)'[^']*(?:'"'"'[^']*)*'""")  # as shlex writes it


def run(job: Callable[[], R], render: Callable[[Console, R], None], as_json: bool) -> NoReturn:
    """Print the report, as JSON or through `render`, and exit with its status.

    `render` places the findings itself, with `print_findings`.
    """
    try:
        with exit_on_termination():
            report = job()
    except ForgeError as failure:
        print_failure(failure.finding, as_json=as_json)
        raise typer.Exit(2) from None
    except OSError as failure:
        place = f"{failure.filename}: " if failure.filename else ""
        message = f"{place}{failure.strerror or failure}."
        finding = error("file-unreadable", message, "Check the path and its permissions.")
        print_failure(finding, as_json=as_json)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        print_failure(INTERRUPTED, as_json=as_json)
        raise typer.Exit(130) from None
    if as_json:
        sys.stdout.write(dump_json(report.to_json()))
    else:
        render(console(), report)
    raise typer.Exit(0 if report.ok else 1)


def print_failure(finding: Finding, *, as_json: bool) -> None:
    if as_json:
        sys.stdout.write(dump_json(Report(findings=(finding,)).to_json()))
    else:
        print_findings(console(stderr=True), [finding])


def console(*, stderr: bool = False) -> Console:
    """Markup, emoji codes and highlighting are off: style text with `styled`."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def plain(value: object) -> str:
    """The value as one line, with control characters and terminal escapes spelled out."""
    text: str = without_secrets(str(value))
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def styled(value: object, style: str = "") -> Text:
    from rich.text import Text

    return Text(plain(value), style)


def table(*headings: str) -> Table:
    """A borderless table whose cells wrap rather than lose their ends. Fill it with `styled`."""
    from dflash_forge.cli.tables import FittedTable

    built = FittedTable(box=None, pad_edge=False, show_header=any(headings), header_style="bold")
    for heading in headings:
        built.add_column(heading, overflow="fold")
    return built


def show_value(value: Any) -> str:
    """A config value, briefly: `4 sliding, 1 full` for layer types, `unset` for None."""
    if value is None:
        return "unset"
    if isinstance(value, list | tuple) and value and str(value[0]).endswith("_attention"):
        runs = groupby(str(item).removesuffix("_attention") for item in value)
        return ", ".join(f"{len(list(items))} {name}" for name, items in runs)
    return value if isinstance(value, str) else json.dumps(without_secrets(value))


def estimate(value: float, interval: Sequence[float] | None, style: str = ".2f") -> str:
    if interval is None:
        return f"{value:{style}}"
    return f"{value:{style}} (95%: {interval[0]:{style}} to {interval[1]:{style}})"


def print_findings(out: Console, findings: Sequence[Finding], *, gap: bool = False) -> None:
    """With `gap`, a blank line comes first if there are any."""
    if gap and findings:
        out.print()
    for finding in findings:
        label = styled(f"{finding.severity}[{finding.code}]", _SEVERITY_STYLES[finding.severity])
        lines = _wrap(f"{label.plain}: {plain(finding.message)}", out.width)
        out.print(label.append(lines[len(label.plain) :]), soft_wrap=True)
        if finding.fix:
            print_command(out, f"  fix: {finding.fix}")


def print_facts(out: Console, facts: Iterable[tuple[str, str | None]]) -> None:
    """A label and a value on each row, after a blank line. Empty values are left out."""
    rows = table("", "")
    for label, value in facts:
        if value:
            rows.add_row(styled(label, "dim"), styled(value))
    out.print()
    out.print(rows)


def print_command(out: Console, command: str, style: str = "") -> None:
    """One unbroken line, so that a command or a path in it can be copied into a shell."""
    print_as_typed(out, without_secrets(command), style)


def print_as_typed(out: Console, command: str, style: str = "") -> None:
    """For the user's own launch line, which would not start without a key that they put in it."""
    from rich.segment import Segment, Segments

    # Segments, because Rich would turn a tab in a Text into spaces.
    line = Segment(_pasteable(command), out.get_style(style or "none"))
    out.print(Segments([line, Segment.line()]), soft_wrap=True)


def _pasteable(command: str) -> str:
    """A path keeps its odd spaces. What a terminal would act on is written as bash's $'...'."""

    def spelled(found: re.Match[str]) -> str:
        octets = "".join(f"\\x{byte:02x}" for byte in found[0].encode(errors="surrogateescape"))
        return f"'$'{octets}''"

    quoted = _QUOTED.sub(lambda word: _UNSAFE_IN_A_PATH.sub(spelled, word[0]), command)
    return _UNSAFE.sub(lambda found: plain(found[0]), quoted)


def _wrap(text: str, width: int) -> str:
    # Paths stay whole, so that they can be copied and searched for.
    return textwrap.fill(
        text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
