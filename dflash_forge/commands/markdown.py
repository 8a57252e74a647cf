"""One page of Markdown from the JSON report of a command that measures."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from dflash_forge import __version__
from dflash_forge.core.redaction import for_a_page
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS

_MOST_ROWS = 12
_MOST_FINDINGS = 12
_LONGEST_TEXT = 600
_SPECIAL = re.compile(r"[\\`*\[\]<>|~&#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
# A server's error may repeat the request, and a stored report's findings may quote its start.
_QUOTES_A_PROMPT = re.compile(
    r'(?<=with HTTP \d{3}): .*|(?<=\d) \(".*"\)(?= failed)| to ".*"(?= is )', re.DOTALL
)

_SETUP = {
    "drafter": "Drafter",
    "target": "Target",
    "url": "Server",
    "engine": "Engine",
    "model": "Model",
    "checked_config": "Served config",
    "watched_seconds": "Seconds watched",
}
_FIGURES = {
    "verdict": "Verdict",
    "diagnosis": "Diagnosis",
    "recommended_drafts": "Recommended drafts a step",
    "acceptance_length": "Acceptance length",
    "steps": "Verify steps",
    "logged_as": "As the engine logs it",
    "per_position": "Accepted at each draft position",
    "complete": "The search ran to its end",
    "lossless": "Every token is the target's own choice",
    "tokens_per_second": "Tokens per second",
    "baseline_tokens_per_second": "Tokens per second without the drafter",
    "speedup": "Speed-up",
}
_INTERVALS = {"acceptance_length": "acceptance_interval", "speedup": "speedup_interval"}
_COMPARISONS = {
    "smoke": "Acceptance length in smoke",
    "against": "Acceptance length of the other drafter",
    "start": "Acceptance length before the search",
}


def markdown_report(
    command: str, report: Mapping[str, Any], *, include_prompts: bool = False
) -> str:
    """A page that is safe to publish, unless it includes the prompts. No text becomes markup."""
    report = for_a_page(report if include_prompts else _without_own_prompts(report))
    sections = [
        f"# dflash-forge {_text(command)} report",
        _table(("Setup", ""), _setup(report)),
        _section("Figures", _figures(report)),
        _section("Ranking", _ranking(report.get("ranking") or ())),
        _section("Draft counts", _counts(report)),
        _section("Findings", _findings(report.get("findings") or ())),
        _section("Prompts", _prompts(report.get("prompts"))),
        _section("Changes", _changes(report.get("changes") or ())),
        _section("Fields", _fields(report.get("fields") or {})),
        _section("Config", _config(report.get("config"))),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _without_own_prompts(report: Mapping[str, Any]) -> dict[str, Any]:
    prompts = report.get("prompts")
    public = {prompt.label for prompt in BUILT_IN_PROMPTS}
    numbered = [
        each if each["label"] in public else {**each, "label": f"Prompt {number}"}
        for number, each in enumerate(prompts if isinstance(prompts, list) else (), 1)
    ]
    findings = [
        {**each, "message": _QUOTES_A_PROMPT.sub("", each["message"])}
        for each in report.get("findings") or ()
    ]
    return {**report, "prompts": numbered, "findings": findings}


def _setup(report: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
    yield from ((label, _text(report[key])) for key, label in _SETUP.items() if report.get(key))
    versions = {"dflash-forge": __version__, **(report.get("versions") or {})}
    yield "Versions", _pairs(versions, " ")
    if settings := report.get("settings"):
        yield "Settings", _pairs(settings, "=")


def _figures(report: Mapping[str, Any]) -> str:
    rows = [
        (label, _estimate(report[key], report.get(_INTERVALS.get(key, ""))))
        for key, label in _FIGURES.items()
        if report.get(key) not in (None, [])
    ]
    rows += [
        (label, _length(report[key])) for key, label in _COMPARISONS.items() if report.get(key)
    ]
    if (other := report.get("against") or {}).get("speed_ratio"):
        ratio = _estimate(other["speed_ratio"], other.get("speed_interval"))
        rows.append(("Speed over the other run's", ratio))
    if not rows:
        return ""
    meaning = (
        "Acceptance length is the tokens committed per verify step, the target's own included."
    )
    return f"{_table(('Figure', 'Value'), rows)}\n\n{meaning} 1.0 is a dead drafter."


def _length(measured: Mapping[str, Any]) -> str:
    shown = _estimate(measured.get("acceptance_length"), measured.get("acceptance_interval"))
    if outcome := measured.get("outcome"):
        shown += f"; this drafter against it: {_text(outcome)}"
    return shown


def _estimate(value: Any, interval: Any) -> str:
    match interval:
        case [low, high]:
            return f"{_figure(value)} (95% interval {_figure(low)} to {_figure(high)})"
    return _figure(value)


def _ranking(ranking: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        (
            _text(each["name"]),
            _figure(each["drafts_per_step"]),
            _length(each),
            _estimate(each["against_best"]["value"], each["against_best"]["interval"]),
            _figure(each["tied_with_best"]),
            ", ".join(f"{_text(kind)} {length:.2f}" for kind, length in each["by_kind"].items()),
        )
        for each in ranking
    ]
    headings = ("Drafter", "Drafts", "Acceptance length", "Against the best", "Tied", "By kind")
    return _table(headings, rows)


def _counts(report: Mapping[str, Any]) -> str:
    rows = [
        (
            _figure(each["drafts"]),
            _length(each),
            _figure(each["tokens_per_second"]),
            _figure(each["speedup"]),
        )
        for each in report.get("counts") or ()
    ]
    parts = [_table(("Drafts", "Acceptance length", "Tokens per second", "Speed-up"), rows)]
    if sources := dict.fromkeys(each["source"] for each in report.get("timings") or ()):
        parts.append(f"Step costs are from {_text(', '.join(sources))}.")
    if chart := report.get("chart"):
        parts.append(f"![Acceptance and speed by draft count]({quote(chart)})")
    return "\n\n".join(filter(None, parts))


def _changes(changes: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        (
            _pairs(change["given"], " "),
            _pairs(change["found"], " "),
            _estimate(change["cost"]["value"], change["cost"]["interval"]),
        )
        for change in changes
    ]
    return _table(("Given", "Found", "Acceptance length that the given value cost"), rows)


def _findings(findings: Sequence[Mapping[str, Any]]) -> str:
    ordered = sorted(findings, key=lambda f: ("error", "warning", "info").index(f["severity"]))
    lines = [
        f"- **{_text(f['severity'])}** {_text(f['code'])}: {_text(f['message'])} {_text(f['fix'])}"
        for f in ordered[:_MOST_FINDINGS]
    ]
    if len(ordered) > _MOST_FINDINGS:
        lines.append(f"- {len(ordered) - _MOST_FINDINGS} more are in the JSON report.")
    return "\n".join(line.rstrip() for line in lines) or "None."


def _prompts(prompts: Any) -> str:
    if not isinstance(prompts, list):
        return ""
    rows = [
        (_text(each["label"]), _figure(each.get("acceptance_length")), _figure(each.get("steps")))
        for each in prompts[:_MOST_ROWS]
    ]
    if len(prompts) > _MOST_ROWS:
        rows.append((f"{len(prompts) - _MOST_ROWS} more", "", ""))
    return _table(("Prompt", "Acceptance length", "Steps"), rows)


def _fields(fields: Mapping[str, Mapping[str, Any]]) -> str:
    """What the shapes and the target settle is in the config, and needs no discussion."""
    rows = [
        (
            _text(name),
            _text(json.dumps(field["value"])),
            _text(field["source"]),
            _text(field["reason"]),
        )
        for name, field in fields.items()
        if field["source"] not in ("shape", "target")
    ]
    return _table(("Field", "Value", "Source", "Why"), rows)


def _config(config: Any) -> str:
    """Every line starts with a quoted key, so none can close the fence."""
    if not isinstance(config, dict) or not config:
        return ""
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in config.items())
    block = f"```json\n{{\n{lines}\n}}\n```"
    return f"<details><summary>config.json</summary>\n\n{block}\n\n</details>"


def _section(title: str, body: str) -> str:
    return body and f"## {title}\n\n{body}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    head = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    return "\n".join(head + lines) if lines else ""


def _pairs(values: Mapping[str, Any], sign: str) -> str:
    return _text(", ".join(f"{k}{sign}{v}" for k, v in values.items() if v is not None)) or "unset"


def _figure(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(_figure, value))
    if value is None:
        return "none"
    return f"{value:.2f}" if isinstance(value, float) else _text(value)


def _text(value: object) -> str:
    """One line that renders as exactly these characters."""
    text = str(value)
    text = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
    printable = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return _SPECIAL.sub(lambda special: "\\" + special[0], printable)
