"""A table that never breaks a number or a name across lines."""

from __future__ import annotations

from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import measure_renderables
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_GAP = 2
_LONGEST_WORD = 28  # a longer one is a path, and may fold


class FittedTable(Table):
    """Rich narrows every column alike. This gives each its longest word, or else lists the rows."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        sizes = [
            measure_renderables(console, options, [column.header, *column.cells])
            for column in self.columns
        ]
        widths = [
            size.maximum if column.no_wrap else min(size.minimum, _LONGEST_WORD)
            for column, size in zip(self.columns, sizes, strict=True)
        ]
        spare = options.max_width - _GAP * (len(widths) - 1) - sum(widths)
        if spare < 0:
            yield from self._as_list()
            return
        for wanted in ([size.minimum for size in sizes], [size.maximum for size in sizes]):
            while spare and (short := [at for at, most in enumerate(wanted) if widths[at] < most]):
                widths[min(short, key=widths.__getitem__)] += 1
                spare -= 1
        for column, width in zip(self.columns, widths, strict=True):
            column.width = width
        yield from super().__rich_console__(console, options)

    def _as_list(self) -> RenderResult:
        for first, *others in zip(*(column.cells for column in self.columns), strict=True):
            yield first
            for column, cell in zip(self.columns[1:], others, strict=True):
                if isinstance(cell, Text | str) and str(cell):
                    label = f"{column.header}: " if column.header else ""
                    yield Padding(Text.assemble((label, "dim"), cell), (0, 0, 0, 2), expand=False)
