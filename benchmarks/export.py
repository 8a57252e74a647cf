"""`export` of a full-size drafter against a plain copy. Needs 7 GB of temporary space."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import FORGE, measure
from benchmarks.scan import write_full_size
from dflash_forge.commands.infer_config import infer_config
from tests.support.checkpoints import write_target

_VOCABULARY = 248_320
_RUNS = 3


def write_large_target(folder: Path) -> Path:
    """Qwen3.6-27B's sizes, with a made-up tokenizer as large as its own."""
    tokens = [f"Ġtok{number}" for number in range(248_044)]
    model = {
        "type": "BPE",
        "vocab": {token: number for number, token in enumerate(tokens)},
        "merges": [[token[:3], token[3:]] for token in tokens],
    }
    write_target(folder, hidden=5120, layers=64, vocab=_VOCABULARY)
    tokenizer = {"model": model, "decoder": {"type": "ByteLevel"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, indent=2, ensure_ascii=False))
    return folder


def prefix_one_tensor(weights: Path) -> None:
    """Make the header call for renaming, without moving the data."""
    with weights.open("rb+") as stream:
        header = stream.read(int.from_bytes(stream.read(8), "little"))
        changed = header.replace(b'"__metadata__":{"format":"pt"},"fc.', b'"model.fc.')
        assert changed != header
        stream.seek(8)
        stream.write(changed.ljust(len(header)))


def timed(command: Sequence[object], output: Path) -> tuple[float, float]:
    """Median seconds and peak megabytes, each run starting with nothing left to flush."""
    results = []
    for _ in range(_RUNS):
        output.mkdir()
        os.sync()
        results.append(measure(command))
        shutil.rmtree(output)
        if results[-1].status:
            sys.exit(results[-1].stdout)
    return statistics.median(r.seconds for r in results), max(r.megabytes for r in results)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        work, out = Path(name), Path(name, "out")
        weights = write_full_size(work / "drafter" / "model.safetensors")
        infer_config(weights, write_large_target(work / "target"), write=True)
        export = (*FORGE, "export", weights, "-o", out, "--json", "--for")
        rows = {
            "`cp --reflink=never`": timed(("cp", "--reflink=never", weights, out), out),
            "vllm, `--copy`": timed((*export, "vllm", "--copy"), out),
            "llama.cpp": timed((*export, "llama.cpp"), out),
        }
        prefix_one_tensor(weights)
        rows["vllm, tensors renamed"] = timed((*export, "vllm"), out)
        print(f"| {weights.stat().st_size / 1e9:.2f} GB drafter | time | ratio | memory |")
    print("|---|---|---|---|")
    copy_seconds, _ = next(iter(rows.values()))
    for label, (seconds, megabytes) in rows.items():
        print(f"| {label} | {seconds:.2f} s | {seconds / copy_seconds:.1f} | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
