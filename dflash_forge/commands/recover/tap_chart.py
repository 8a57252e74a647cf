"""The evidence for each tap: one row of bars per slot, one column per target layer."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from dflash_forge.commands.recover.report import Slot

_STEPS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)  # nats behind, at which a bar gets shorter
_BARS, _ASCII_BARS = "█▇▆▅▃▂▁", "#*+=-:."
_LABEL_WIDTH = 16


def print_tap_chart(out: Console, slots: Sequence[Slot]) -> None:
    """The last layer after the final norm has its own column, N, at the right end."""
    bars = _ASCII_BARS if out.options.ascii_only else _BARS
    tried = [each for slot in slots for each in (slot.layer, *(r.value for r in slot.rivals))]
    columns: list[int | str] = [
        *range(1 + max((x for x in tried if isinstance(x, int)), default=0))
    ]
    if "normed" in tried:
        columns.append("normed")
    out.print(Text("Score by target layer, with the other taps as found", "bold"))
    width = max(10, out.width - _LABEL_WIDTH)
    for at in range(0, len(columns), width):
        shown = columns[at : at + width]
        out.print(Text(" " * _LABEL_WIDTH + _axis(shown), "dim"), soft_wrap=True)
        for slot in slots:
            out.print(_row(slot, shown, bars), soft_wrap=True)
    scale = (
        f"{bars[0]} within {_STEPS[0]} nats of the tap found, {bars[-1]} over {_STEPS[-1]:g} behind"
    )
    out.print(Text(f"{scale}; ? not settled; N normed", "dim"))


def _axis(columns: Sequence[int | str]) -> str:
    marks = [" "] * len(columns)
    for at, layer in enumerate(columns):
        if layer == "normed":
            marks[at] = "N"
        elif isinstance(layer, int) and layer % 5 == 0 and at + len(str(layer)) < len(columns):
            marks[at : at + len(str(layer))] = str(layer)
    return "".join(marks)


def _row(slot: Slot, columns: Sequence[int | str], bars: str) -> Text:
    row = Text(f"tap at {slot.layer}{'' if slot.measured else '?'}".ljust(_LABEL_WIDTH))
    rivals = {rival.value: rival for rival in slot.rivals}
    for layer in columns:
        if layer == slot.layer:
            row.append(bars[0], "green")
        elif rival := rivals.get(layer):
            row.append(bars[bisect(_STEPS, rival.margin)], "" if rival.beaten else "yellow")
        else:
            row.append(" ")
    row.rstrip()
    return row
