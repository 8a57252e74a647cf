"""Time and memory of validate and diff, for the Qwen3.6-27B drafter and its bundled target.

python -m benchmarks.validate
"""

from __future__ import annotations

import tempfile
from pathlib import Path

from benchmarks.measure import FORGE, measure
from tests.support.validate import FAULTS, TARGET, write_drafter


def main() -> None:
    print("| case | seconds | MB |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        true = write_drafter(Path(scratch, "true"))
        faulty = write_drafter(Path(scratch, "faulty"), FAULTS["four taps"].config)
        checked = ("validate", true, "--target", TARGET)
        cases = {
            "`validate`: weights, target, every engine": (checked, 0),
            "`validate --engine vllm`": ((*checked, "--engine", "vllm"), 0),
            "`validate --json`": ((*checked, "--json"), 0),
            "`validate`, a faulty config": (("validate", faulty, "--target", TARGET), 1),
            "`diff` with the nearest reference": (("diff", faulty), 1),
            "`diff` of two 3.3 GB folders": (("diff", true, faulty), 1),
            "`diff` with the target": (("diff", true, TARGET), 0),
            "`diff --values`, two equal sparse 3.3 GB files": (
                ("diff", true, faulty, "--values"),
                1,
            ),
        }
        for label, (arguments, status) in cases.items():
            runs = 1 if "--values" in arguments else 9
            result = measure((*FORGE, *arguments), runs, HF_HUB_OFFLINE="1")
            if result.status != status:
                raise SystemExit(f"{label} exited with {result.status}, not {status}.")
            print(f"| {label} | {result.seconds:.2f} | {result.megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
