"""What `inspect` costs on a 10 GB checkpoint with optimizer state, beside a tiny one. Linux only.

python -m benchmarks.trainers.large_checkpoint
"""

from __future__ import annotations

import re
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.measure import FORGE, measure
from tests.support.checkpoints import QWEN36_27B, drafter_shapes

# A shell's counters include those of the commands that it has waited for.
COUNTING_READS = ("sh", "-c", '"$@" && cat /proc/$$/io', "sh")


def write_checkpoint(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    """Weights and AdamW's two moments. The values are holes in the file, so it takes no disk."""

    def state_dict() -> dict[str, torch.Tensor]:
        return {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}

    moments = enumerate(zip(state_dict().values(), state_dict().values(), strict=True))
    state = {index: {"exp_avg": first, "exp_avg_sq": second} for index, (first, second) in moments}
    with torch.serialization.skip_data():
        torch.save({"model": state_dict(), "optimizer": {"state": state}, "step": 20000}, path)


def main() -> None:
    print(
        "| checkpoint | seconds | peak MB | MB read, imports included |\n| --- | --- | --- | --- |"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint.pt")
        for sizes in ({}, QWEN36_27B):
            write_checkpoint(path, drafter_shapes(**sizes))
            result = measure((*COUNTING_READS, *FORGE, "inspect", path), runs=2)
            if not (read := re.search(r"rchar: (\d+)", result.stdout)):
                sys.exit(f"inspect failed with status {result.status}")
            figures = f"{result.seconds:.1f} | {result.megabytes:.0f} | {int(read[1]) / 1e6:.1f}"
            print(f"| {path.stat().st_size / 1e6:,.1f} MB | {figures} |")


if __name__ == "__main__":
    main()
