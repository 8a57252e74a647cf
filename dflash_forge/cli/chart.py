"""tune's figures for each draft count, as an SVG of bars."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dflash_forge.cli.header_views import Json

CHART_SIGNATURE = "<!-- dflash-forge chart -->"
CHART_TITLE = "Acceptance and speed by draft count"
_WIDTH, _PANEL, _LEFT, _TOP, _PLOT = 640, 210, 56, 34, 130


def chart_lines(report: Json) -> Iterator[str]:
    """Only numbers are drawn, so no text of the user's gets in."""
    counts, series = report["counts"], {"acceptance_length": "Acceptance length (tokens a step)"}
    if any(count["speedup"] for count in counts):
        series["speedup"] = "Expected speed-up over plain decoding"
    elif any(count["tokens_per_second"] for count in counts):
        series["tokens_per_second"] = "Expected tokens a second"
    height = _PANEL * len(series)
    yield CHART_SIGNATURE
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12" role="img">'
    )
    yield f"<title>{CHART_TITLE}</title>"
    yield f'<rect width="{_WIDTH}" height="{height}" fill="white"/>'
    for index, (key, title) in enumerate(series.items()):
        yield f'<g transform="translate(0 {index * _PANEL})">'
        yield f'<text x="{_LEFT}" y="20" font-weight="bold">{title}</text>'
        values = {count["drafts"]: count[key] or 0 for count in counts}
        yield from _bars(values, report["recommended_drafts"], marks_plain=key == "speedup")
        yield "</g>"
    yield "</svg>\n"


def _bars(values: Mapping[int, float], best: int | None, marks_plain: bool) -> Iterator[str]:
    scale = _PLOT / max(*values.values(), 1 if marks_plain else 1e-9)
    slot, base = (_WIDTH - _LEFT - 16) / len(values), _TOP + _PLOT + 10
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
    if marks_plain:
        y = base - scale
        yield f'<path d="M{_LEFT} {y:.1f}H{_WIDTH - 16}" stroke="#555" stroke-dasharray="4"/>'
        yield _label(_LEFT / 2, y + 4, "plain")


def _label(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="middle">{text}</text>'
