"""A trainer's checkpoints at the size of Qwen3.6-27B's drafter. Linux only; writes 3.5 GB.

python -m benchmarks.trainers.large_checkpoint
"""

from __future__ import annotations

import re
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.measure import FORGE, measure
from dflash_forge import infer_config
from tests.support.checkpoints import QWEN36_27B, drafter_shapes, write_sparse, write_target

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


def row(label: str, *arguments: object, runs: int = 1) -> None:
    result = measure((*COUNTING_READS, *FORGE, *arguments), runs)
    if not (read := re.search(r"rchar: (\d+)", result.stdout)):
        sys.exit(f"{label}: exit status {result.status}")
    figures = f"{result.cpu_seconds:.1f} | {result.megabytes:.0f} | {int(read[1]) / 1e6:,.1f}"
    print(f"| {label} | {figures} |", flush=True)


def inspect_with_optimizer_state(folder: Path) -> None:
    path = folder / "checkpoint.pt"
    for sizes in ({}, QWEN36_27B):
        write_checkpoint(path, drafter_shapes(**sizes))
        row(f"`inspect`, {path.stat().st_size / 1e6:,.1f} MB", "inspect", path, runs=2)


def export_with_copied_tables(folder: Path) -> None:
    vocab, hidden = 248320, QWEN36_27B["hidden"]
    tables = dict.fromkeys(("embed_tokens.weight", "lm_head.weight"), (vocab, hidden))
    target, served = write_target(folder / "target", hidden, 64, vocab), folder / "served"
    write_sparse(target / "model.safetensors", tables)
    drafter = write_sparse(
        folder / "own" / "model.safetensors", drafter_shapes(**QWEN36_27B) | tables
    )
    infer_config(drafter, target, overrides={"mask_token_id": 5}, write=True)
    row(
        f"`export`, {drafter.stat().st_size:,} bytes",
        "export",
        drafter,
        "--for",
        "vllm",
        "-o",
        served,
    )
    print(f"\nThe export has {(served / 'model.safetensors').stat().st_size:,} bytes.")


def main() -> None:
    print("| case | processor seconds | peak MB | MB read |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        inspect_with_optimizer_state(Path(folder))
        export_with_copied_tables(Path(folder))


if __name__ == "__main__":
    main()
