"""Time and memory of the header commands on large inputs, and past the limits.

python -m benchmarks.headers
"""

from __future__ import annotations

import json
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import FORGE, measure
from dflash_forge.core import limits
from tests.support.checkpoints import QWEN36_27B, drafter_shapes, write_shards, write_sparse

Case = tuple[str, tuple[object, ...], int]  # label, command, expected status

READ_PROMPTS = """import sys, dflash_forge.measure.prompt_files as p
p.read_prompts(sys.argv[1], limit=10_000)"""
UNDER_1_GB = ("sh", "-c", 'ulimit -v 1000000; exec "$@"', "sh")


def scaled(folder: Path) -> Iterator[Case]:
    for layers in (50, 500):
        shapes = drafter_shapes(**QWEN36_27B | {"layers": layers})
        weights = write_sparse(folder / f"{layers}/model.safetensors", shapes)
        label = f"`inspect`, {weights.stat().st_size / 2**30:.0f} GB, {len(shapes):,} tensors"
        yield label, (*FORGE, "inspect", weights), 0
    for count in (4, 40, 400):
        index = write_shards(folder / f"s{count}", drafter_shapes(layers=50), count)
        yield f"`inspect`, 553 tensors in {count} shards", (*FORGE, "inspect", index), 0
    for count in (100, 1000, 10_000):
        path = folder / f"{count}.jsonl"
        path.write_text((json.dumps({"prompt": "word " * 100}) + "\n") * count)
        yield f"reading {count:,} prompts", (sys.executable, "-c", READ_PROMPTS, path), 0


def past_limits(folder: Path) -> Iterator[Case]:
    def framed(name: str, header: bytes) -> Path:
        (folder / name).write_bytes(struct.pack("<Q", len(header)) + header)
        return folder / name

    many = {f"t{n}": (0,) for n in range(limits.TENSORS + 1)}
    (folder / "deep.json").write_text("[" * 1_000_000)
    (folder / "large.json").write_text(" " * 200_000_000)
    cases = {
        "header past 100 MB": ("inspect", framed("a", b"{" + b" " * limits.HEADER_BYTES)),
        "99 MB header of empty lists": ("inspect", framed("b", b'{"a":[' + b"[]," * 33_000_000)),
        f"{len(many):,} tensors": ("inspect", write_sparse(folder / "c", many)),
        "config nested a million deep": ("validate", folder / "deep.json"),
        "200 MB config": ("validate", folder / "large.json"),
    }
    for label, arguments in cases.items():
        yield f"refusing, under a 1 GB cap: {label}", (*UNDER_1_GB, *FORGE, *arguments), 2


def main() -> None:
    print("| case | seconds | MB |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        for cases, runs in ((scaled, 3), (past_limits, 1)):
            for label, command, status in cases(Path(name)):
                result = measure(command, runs, HF_HUB_OFFLINE="1")
                if result.status != status:
                    sys.exit(f"{label}: exit status {result.status}, not {status}")
                print(f"| {label} | {result.seconds:.2f} | {result.megabytes:.0f} |")


if __name__ == "__main__":
    main()
