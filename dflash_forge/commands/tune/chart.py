"""Acceptance and speed by draft count, as an SVG."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dflash_forge.core import files
from dflash_forge.core.writing import FileKind

SIGNATURE = "<!-- dflash-forge chart -->"
_WIDTH, _PANEL, _LEFT, _TOP, _PLOT = 640, 210, 56, 34, 130


def _is_chart(path: Path) -> bool:
    with files.open_binary(path) as stream:
        return stream.read(len(SIGNATURE)) == SIGNATURE.encode()


CHART = FileKind("a chart of dflash-forge", _is_chart)


def chart_svg(report: Mapping[str, Any]) -> str:
    """From tune's JSON. Only its numbers are drawn, so no text of the user's gets in."""
    if not (counts := report["counts"]):
        return ""
    series = {"acceptance_length": "Acceptance length (tokens a step)"}
    if any(count["speedup"] for count in counts):
        series["speedup"] = "Expected speed-up over plain decoding"
    elif any(count["tokens_per_second"] for count in counts):
        series["tokens_per_second"] = "Expected tokens a second"
    height = _PANEL * len(series)
    lines = [
        SIGNATURE,
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12" role="img">',
        "<title>Acceptance and speed by draft count</title>",
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
    ]
    for index, (key, title) in enumerate(series.items()):
        values = {int(count["drafts"]): float(count[key] or 0) for count in counts}
        bars = _panel(
            title, values, report["recommended_drafts"], level=1 if key == "speedup" else None
        )
        lines += [f'<g transform="translate(0 {index * _PANEL})">', *bars, "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def _panel(
    title: str, values: dict[int, float], best: int | None, level: float | None
) -> Iterator[str]:
    scale, slot = (
        _PLOT / max(*values.values(), level or 0, 1e-9),
        (_WIDTH - _LEFT - 16) / len(values),
    )
    base = _TOP + _PLOT + 10
    yield f'<text x="{_LEFT}" y="20" font-weight="bold">{title}</text>'
    for index, (drafts, value) in enumerate(values.items()):
        middle, top = _LEFT + (index + 0.5) * slot, base - value * scale
        colour = "#d9730d" if drafts == best else "#3b74b8"
        size = f'width="{0.7 * slot:.1f}" height="{base - top:.1f}"'
        yield f'<rect x="{middle - 0.35 * slot:.1f}" y="{top:.1f}" {size} fill="{colour}"/>'
        if value and slot > 30:
            yield _label(middle, top - 4, f"{value:.0f}" if value >= 100 else f"{value:.2f}")
        if slot > 16 or drafts % 5 == 0:
            yield _label(middle, base + 15, str(drafts))
    yield _label(_LEFT / 2, base + 15, "drafts")
    if level:
        y = base - level * scale
        yield f'<path d="M{_LEFT} {y:.1f}H{_WIDTH - 16}" stroke="#555" stroke-dasharray="4"/>'
        yield _label(_LEFT / 2, y + 4, "plain")


def _label(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="middle">{text}</text>'
