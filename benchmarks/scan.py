"""`inspect --scan` of a full-size drafter against reading it. Needs 3.5 GB of temporary space."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import FORGE, measure
from dflash_forge.checkpoint.open import open_checkpoint
from tests.support.checkpoints import QWEN36_27B, drafter_shapes, write_sparse

_READ = """
import sys
buffer = bytearray(1 << 20)
with open(sys.argv[1], "rb", buffering=0) as stream:
    while stream.readinto(buffer):
        pass
"""
_EVICT = """
import os, sys
os.posix_fadvise(os.open(sys.argv[1], os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
"""
_BF16_NAN = b"\xc0\x7f"


def write_full_size(path: Path) -> Path:
    """The Qwen3.6-27B drafter's tensors, filled with BF16 noise."""
    write_sparse(path, drafter_shapes(**QWEN36_27B), metadata={"format": "pt"})
    noise = np.random.default_rng(0).normal(0, 0.05, 1 << 22).astype("<f4").view("<u2")[1::2]
    piece, size = noise.tobytes(), path.stat().st_size
    start = min(tensor.offset for tensor in open_checkpoint(path).tensors.values())
    with path.open("rb+") as stream:
        stream.seek(start)
        for position in range(start, size, len(piece)):
            stream.write(piece[: size - position])
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = write_full_size(Path(folder, "model.safetensors"))
        with path.open("rb+") as stream:
            stream.seek(-2, os.SEEK_END)
            stream.write(_BF16_NAN)
            stream.flush()
            os.fsync(stream.fileno())
        read = (sys.executable, "-S", "-c", _READ, path)
        scan = (*FORGE, "inspect", path, "--scan", "--json")
        rows = [("in the page cache", measure(read, runs=3), measure(scan, runs=3))]
        if hasattr(os, "posix_fadvise"):
            cold = []
            for command in (read, scan):
                measure((sys.executable, "-S", "-c", _EVICT, path))
                cold.append(measure(command))
            rows.append(("on disk", *cold))
        print(f"| {path.stat().st_size / 1e9:.2f} GB file | read | scan | ratio | memory | found |")
    print("|---|---|---|---|---|---|")
    for place, reading, scanning in rows:
        suspects = json.loads(scanning.stdout)["scan"]["suspects"]
        found = ", ".join(f"{each['nan']} NaN in {each['name']}" for each in suspects)
        print(
            f"| {place} | {reading.seconds:.2f} s | {scanning.seconds:.2f} s "
            f"| {scanning.seconds / reading.seconds:.1f} | {scanning.megabytes:.0f} MB | {found} |"
        )


if __name__ == "__main__":
    main()
