"""What `inspect --scan` adds to the screen."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dflash_forge.cli.output import styled, table

if TYPE_CHECKING:
    from rich.console import Console

    from dflash_forge.checkpoint.scan import Scan, TensorScan

_MOST_ROWS = 40


def render_scan(out: Console, scan: Scan) -> None:
    outcome = f"{len(scan.suspects)} stand out" if scan.suspects else "none stands out"
    out.print(styled(f"Scanned {scan.tensors} tensors ({scan.size:,} bytes): {outcome}.", "bold"))
    if scan.suspects:
        rows = table("tensor", "found")
        for suspect in scan.suspects[:_MOST_ROWS]:
            rows.add_row(styled(suspect.name), styled(_describe(suspect)))
        if len(scan.suspects) > _MOST_ROWS:
            rows.add_row(styled(f"{len(scan.suspects) - _MOST_ROWS} more; see --json", "dim"))
        out.print(rows)
    if scan.tap_norms:
        norms = ("not finite" if norm is None else f"{norm:.4g}" for norm in scan.tap_norms)
        out.print(styled(f"Norm of each tap's slice of fc: {', '.join(norms)}"))


def _describe(scan: TensorScan) -> str:
    parts = (
        scan.nan and f"{scan.nan:,} NaN",
        scan.inf and f"{scan.inf:,} infinite",
        scan.all_zero and "all zeros",
        scan.untrained and f"as initialised: {scan.untrained}",
    )
    return ", ".join(str(part) for part in parts if part)
