"""The evidence for each tap: one row of bars per slot, one column per target layer."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from dflash_forge.commands.recover.peak import Peak
from dflash_forge.commands.recover.report import Slot

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_LABEL_WIDTH = 16


def print_tap_chart(out: Console, slots: Sequence[Slot]) -> None:
    bars = _ASCII_BARS if out.options.ascii_only else _BARS
    rows = [(_label(slot, slot.peak), slot.peak) for slot in slots if slot.peak]
    depth, width = len(rows[0][1].scores), max(10, out.width - _LABEL_WIDTH)
    out.print(Text("How well each target layer explains each slot of fc", "bold"))
    for first in range(0, depth, width):
        layers = range(first, min(first + width, depth))
        out.print(Text(" " * _LABEL_WIDTH + _axis(layers), "dim"), soft_wrap=True)
        for label, peak in rows:
            out.print(label + _row(peak, layers, bars), soft_wrap=True)
    out.print(Text(f"{bars[0]} as by chance, {bars[-1]} the peak; ? not measured", "dim"))


def _label(slot: Slot, peak: Peak) -> Text:
    layer = f"{len(peak.scores) - 1} normed" if slot.layer == "normed" else f"at {slot.layer}"
    text = f"tap {layer}{'' if slot.measured else '?'}"
    return Text((text if peak.stands_out or slot.rivals else "no peak").ljust(_LABEL_WIDTH))


def _axis(layers: range) -> str:
    marks = [" "] * len(layers)
    for at, layer in enumerate(layers):
        if layer % 5 == 0 and at + len(str(layer)) <= len(layers):
            marks[at : at + len(str(layer))] = str(layer)
    return "".join(marks).rstrip()


def _row(peak: Peak, layers: range, bars: str) -> Text:
    row, top = Text(), max(peak.score, peak.bar)
    for layer in layers:
        share = (peak.scores[layer] - peak.null) / (top - peak.null)
        # Rounded down, so that only the peak has the full bar.
        bar = bars[max(0, int(share * (len(bars) - 1)))]
        is_peak = peak.stands_out and layer == peak.tap
        row.append(bar, ("green" if peak.is_clear else "yellow") if is_peak else "")
    return row
