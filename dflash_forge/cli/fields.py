"""The table of config fields and their sources."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dflash_forge.cli.output import plain, show_value, styled, table
from dflash_forge.config.provenance import Sourced

if TYPE_CHECKING:
    from rich.console import Console

_SOURCE_STYLES = {"assumed": "yellow", "reference": "cyan", "user": "magenta", "trainer": "blue"}


def print_fields(out: Console, fields: Mapping[str, Sourced]) -> None:
    rows = table("field", "value", "source", "why")
    rows.columns[0].no_wrap = rows.columns[2].no_wrap = True
    rows.columns[1].max_width = max(19, out.width // 4)
    for name, field in fields.items():
        why = styled(field.reason)
        if field.alternatives and field.source == "assumed":
            others = " or ".join(plain(show_value(other)) for other in field.alternatives)
            why.append(f"; or {others}", "dim")
        source = styled(field.source, _SOURCE_STYLES.get(field.source, "green"))
        rows.add_row(styled(name), styled(show_value(field.value), "bold"), source, why)
    out.print(rows)
