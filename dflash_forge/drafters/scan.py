"""Every value read once: NaN, infinity, zeros, untrained tensors, and the weight of each tap."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core.findings import Finding, error, info, listed, warning
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.typed_json import HIDDEN, JsonObject, json_property
from dflash_forge.drafters.drafter import require_local

_MOST_READERS = 4


@dataclass(frozen=True)
class TensorScan:
    name: str
    nan: int = 0
    inf: int = 0
    all_zero: bool = False
    untrained: str | None = None  # the initialiser that the values cannot be told from

    @property
    def suspect(self) -> bool:
        return bool(self.nan or self.inf or self.all_zero or self.untrained)


@dataclass(frozen=True)
class Scan(JsonObject):
    tensors: int  # how many were read
    size: int = field(metadata=HIDDEN)
    suspects: tuple[TensorScan, ...]
    tap_norms: tuple[float | None, ...]  # of each tap's columns of fc; None if not finite
    findings: tuple[Finding, ...] = field(metadata=HIDDEN)  # the report lists them

    @json_property
    def _bytes(self) -> int:
        return self.size


def scan_checkpoint(checkpoint: Checkpoint, anatomy: Anatomy, progress: Progress = silent) -> Scan:
    # Not at the top: these load logging and numpy, and inspect imports this module for `Scan`.
    from concurrent.futures import ThreadPoolExecutor

    from dflash_forge.checkpoint import values
    from dflash_forge.drafters import statistics

    require_local(checkpoint)
    readable = {name: t for name, t in checkpoint.tensors.items() if values.can_decode(t.dtype)}
    in_order = sorted(readable.items(), key=lambda item: (str(item[1].file), item[1].offset))
    total, done, scans = sum(tensor.nbytes for tensor in readable.values()), 0, []
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS))
    try:
        pending_norms = pool.submit(statistics.tap_norms, readable, anatomy)
        found = pool.map(lambda item: TensorScan(item[0], *statistics.oddities(*item)), in_order)
        for scan in found:
            scans.append(scan)
            done += readable[scan.name].nbytes
            progress("Scanning", done, total)
        tap_norms = pending_norms.result()
    finally:
        pool.shutdown(cancel_futures=True)
    suspects = tuple(scan for scan in scans if scan.suspect)
    skipped = [name for name in checkpoint.tensors if name not in readable]
    findings = _findings(checkpoint.source, suspects, tap_norms, skipped)
    return Scan(len(scans), total, suspects, tap_norms, tuple(findings))


def _findings(
    source: str, scans: Sequence[TensorScan], norms: Sequence[float | None], skipped: list[str]
) -> Iterator[Finding]:
    redo = "No config can repair this. Compare the file's checksum, or use an earlier checkpoint."
    if names := [f"{scan.name} ({scan.nan:,})" for scan in scans if scan.nan]:
        yield error("tensor-nan", f"{source} has NaN in {listed(names)}.", redo)
    if names := [f"{scan.name} ({scan.inf:,})" for scan in scans if scan.inf]:
        yield error("tensor-inf", f"{source} has infinity in {listed(names)}.", redo)
    zero = [scan.name for scan in scans if scan.all_zero]
    if zero:
        message = f"{source} has nothing but zeros in {listed(zero)}."
        fix = "An interrupted download or a sharded save leaves zeros: fetch or save it again."
        yield warning("tensor-all-zero", message, fix)
    if "fc.weight" not in zero and (dead := [str(i) for i, n in enumerate(norms) if n == 0]):
        message = f"fc.weight is zero for tap {listed(dead)} (counting from 0): it is never read."
        yield warning("tap-unused", message, "Check how fc was trained and saved.")
    ones = [s.name for s in scans if "norm" in s.name and s.untrained == "constant 1"]
    others = [f"{s.name} ({s.untrained})" for s in scans if s.untrained and s.name not in ones]
    if others:
        message = f"{listed(others)} cannot be told from freshly initialised values."
        fix = "Check that training updated them and that this is the trained checkpoint."
        yield warning("tensor-untrained", message, fix)
    if ones:
        message = f"Every value is still exactly 1, as initialised, in {listed(ones)}."
        fix = "Check that the norms were trained: in pure BF16, small updates to 1.0 round away."
        yield info("norm-untrained", message, fix)
    if skipped:
        message = f"The values of {listed(skipped)} were not read: their type is not supported."
        yield warning("tensor-not-scanned", message, "Scan the unquantized checkpoint.")
