"""A report as one page of Markdown, with tune's chart beside it."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from dflash_forge import __version__
from dflash_forge.cli.chart import CHART_SIGNATURE, CHART_TITLE, chart_lines
from dflash_forge.cli.doctor_view import for_a_bug_report
from dflash_forge.cli.header_views import Json
from dflash_forge.cli.views import conclusion, view
from dflash_forge.core import files
from dflash_forge.core.blocks import (
    Block,
    FactList,
    FindingList,
    Heading,
    Paragraph,
    RawMarkdown,
    Table,
    to_markdown,
)
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.redaction import for_a_page
from dflash_forge.core.writing import FileKind, Output
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.suites import suite_of

_MOST_ROWS = 12
_MEANING = (
    "Acceptance length is the tokens committed per verify step, the target's own included. "
    "1.0 is a dead drafter."
)
# A server's error may repeat the request, and a stored report's findings may quote its start.
_QUOTES_A_PROMPT = re.compile(
    r"(?<=with HTTP \d{3}): .*|(?<=refuses it): .*|"
    r'(?<=\d) \(".*"\)(?= failed)| to ".*"(?= is )',
    re.DOTALL,
)
_QUOTES_A_GROUP = re.compile(r'(?<=the group )"(?:[^"\\]|\\.)*"')
_LOGGED_PROMPT = re.compile(r"\b(prompt|content)\W?[=:] ?['\"].*")
# The arguments that name a file which the page must not replace.
_FILES = ("prompts", "text", "config", "against", "smoke", "trace", "save_trace", "output")
_FILE_LISTS = ("drafters", "timings", "things")


def markdown_report(
    command: str, report: Mapping[str, Any], *, include_prompts: bool = False
) -> str:
    """One page of Markdown from a command's JSON, of this release or an earlier one.

    It names no folder, host or secret, and none of your prompts unless `include_prompts` is set.
    """
    report = for_a_page(report if include_prompts else _without_own_prompts(report))
    return to_markdown(_page(command, report))


def _without_own_prompts(report: Json) -> Json:
    public = {prompt.label for prompt in BUILT_IN_PROMPTS}

    def kind(prompt: Json) -> dict[str, str]:
        return {} if suite_of([prompt.get("kind") or ""]) else {"kind": ""}

    numbered = [
        each if each["label"] in public else {**each, "label": f"Prompt {number}"} | kind(each)
        for number, each in enumerate(report.get("prompts") or (), 1)
    ]
    numbers: defaultdict[str, str] = defaultdict(lambda: f"#{len(numbers) + 1}")

    def parts(measured: Json) -> list[Json]:
        return [
            {**x, "name": numbers[json.dumps(x["name"], ensure_ascii=False)]}
            if x["by"] == "group"
            else x
            for x in measured.get("breakdown") or ()
        ]

    def unquoted(finding: Json) -> Json:
        message = _QUOTES_A_GROUP.sub(lambda x: numbers[x[0]], finding["message"])
        return {**finding, "message": _QUOTES_A_PROMPT.sub("", message)}

    breakdown = parts(report)
    ranking = [{**each, "breakdown": parts(each)} for each in report.get("ranking") or ()]
    findings = [*map(unquoted, report.get("findings") or ())]
    quotes = [{**x, "text": _LOGGED_PROMPT.sub("…", x["text"])} for x in report.get("evidence", ())]
    cause = report.get("cause") and unquoted(report["cause"])
    changed = {"findings": findings, "prompts": numbered, "evidence": quotes, "cause": cause}
    changed |= {"breakdown": breakdown, "ranking": ranking}
    return {**report, **{key: value for key, value in changed.items() if value}}


def _page(command: str, report: Json) -> Iterator[Block]:
    yield Heading(f"dflash-forge {command} report", level=1)
    yield conclusion(report)
    more = for_a_bug_report(report) if "cause" in report else ()
    for block in (*view(command, report), *more):
        if isinstance(block, FindingList):
            if chart := report.get("chart"):
                yield RawMarkdown(f"![{CHART_TITLE}]({quote(chart)})")
            yield from _worst_first(block)
        elif isinstance(block, Table) and block.most:
            yield block._replace(most=_MOST_ROWS)
        else:
            yield block
    yield Heading("Method")
    yield Paragraph(_MEANING)
    versions = {"dflash-forge": __version__, **(report.get("versions") or {})}
    settings = report.get("settings") or {}
    yield FactList({"Versions": _pairs(versions, " "), "Settings": _pairs(settings, "=")})
    if isinstance(config := report.get("config"), dict) and config:
        # Every line starts with a quoted key, so none can close the fence.
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(v)}" for key, v in config.items())
        fenced = f"```json\n{{\n{lines}\n}}\n```"
        yield RawMarkdown(f"<details><summary>config.json</summary>\n\n{fenced}\n\n</details>")


def _worst_first(block: FindingList) -> Iterator[Block]:
    found = sorted(block.findings, key=lambda f: ("error", "warning", "info").index(f["severity"]))
    yield FindingList(found[:_MOST_ROWS])
    if len(found) > _MOST_ROWS:
        yield Paragraph(f"{len(found) - _MOST_ROWS} more are in the JSON report.")


def _pairs(values: Json, sign: str) -> str:
    return ", ".join(f"{key}{sign}{value}" for key, value in values.items() if value is not None)


def _starting_with(title: str, start: str) -> FileKind:
    def matches(path: Path) -> bool:
        with files.open_binary(path) as stream:
            return re.match(start.encode(), stream.read(64)) is not None

    return FileKind(title, matches)


_PAGE = _starting_with("a report of dflash-forge", r"# dflash-forge \S+ report\r?\n")
_CHART = _starting_with("a chart of dflash-forge", CHART_SIGNATURE)


class PageFile:
    """What --report writes. It is made before the work, so that a refusal costs nothing."""

    def __init__(self, command: str, given: Mapping[str, Any]) -> None:
        self.command, self.include_prompts = command, "include_prompts" in given
        named = [*map(given.get, _FILES), *(n for key in _FILE_LISTS for n in given.get(key, ()))]
        inputs, force = [files.as_path(name) for name in named if name], "force" in given
        path = files.as_path(given["report"])
        self.page = Output(path, _PAGE, force=force, inputs=inputs)
        self.chart = None
        if command == "tune":
            self.chart = Output(
                path.with_suffix(".svg"), _CHART, force=force, inputs=[*inputs, path]
            )

    def write(self, report: Any) -> Any:
        """The report, with the findings of the writing. A failure never costs the measurement."""
        shown, findings = report.to_json(), list(report.findings)
        try:
            if self.chart and shown["counts"]:
                self.chart.write_text("\n".join(chart_lines(shown)))
                shown["chart"] = self.chart.path.name
                findings += self.chart.findings
            page = markdown_report(self.command, shown, include_prompts=self.include_prompts)
            self.page.write_text(page)
            findings += self.page.findings
        except ForgeError as failure:
            findings.append(failure.finding)
        return replace(report, findings=tuple(findings))
