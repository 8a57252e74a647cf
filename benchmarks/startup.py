"""Header commands against a minimal typer command that prints a rich table, taking turns.

python -m benchmarks.startup

It needs HuggingFaceTB/SmolLM2-135M-Instruct in the hub cache.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import FORGE, measure
from tests.support.checkpoints import QWEN36_27B, drafter_shapes, write_sparse

ROUNDS = 15
EXAMPLE = Path(__file__).parents[1] / "examples/smollm2-135m/model.safetensors"
CACHED_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINIMAL = """
import typer
from rich.console import Console
from rich.table import Table

def main(name: str):
    table = Table("field", "value")
    table.add_row("name", name)
    Console().print(table)

typer.run(main)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        weights = write_sparse(Path(folder, "model.safetensors"), drafter_shapes(**QWEN36_27B))
        infer = (*FORGE, "infer-config", "-o", "-")
        commands = {
            "the minimal command": (sys.executable, "-c", MINIMAL, "x"),
            "`inspect`": (*FORGE, "inspect", weights),
            "`infer-config`, bundled target": (*infer, weights, "-t", "Qwen/Qwen3.6-27B"),
            "`infer-config`, target in the hub cache": (*infer, EXAMPLE, "-t", CACHED_TARGET),
        }
        times = {label: [] for label in commands}
        for _ in range(1 + ROUNDS):  # the first round warms the caches
            for label, command in commands.items():
                result = measure(command, HF_HUB_OFFLINE="1")
                if result.status:
                    sys.exit(f"{label}: exit status {result.status}")
                times[label].append((result.seconds, result.cpu_seconds))
    medians = {
        label: [statistics.median(column) for column in zip(*rounds[1:], strict=True)]
        for label, rounds in times.items()
    }
    least_wall, least_cpu = medians["the minimal command"]
    print("| Command | Seconds | Ratio | CPU seconds | Ratio |")
    print("| --- | --- | --- | --- | --- |")
    for label, (wall, cpu) in medians.items():
        ratios = f"{wall:.2f} | {wall / least_wall:.2f} | {cpu:.2f} | {cpu / least_cpu:.2f}"
        print(f"| {label} | {ratios} |")


if __name__ == "__main__":
    main()
