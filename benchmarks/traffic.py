"""Time and memory of drawing 200 turns from a 1 GB log, in each kind of file.

python -m benchmarks.traffic [MEGABYTES [FILE...]]
"""

from __future__ import annotations

import csv
import gzip
import json
import random
import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow
import pyarrow.parquet

from benchmarks.measure import measure
from tests.support.traffic import chat, gateway

SAMPLE = """
import hashlib, sys
from dflash_forge.measure.prompt_files import read_conversations
prompts = read_conversations(sys.argv[1], 200).prompts
print(len(prompts), hashlib.sha256(repr(prompts).encode()).hexdigest()[:8])
"""
ROW_BYTES = 3700  # about


def log(count: int) -> Iterator[dict]:
    """A gateway's rows. Each text is another slice of random words, so none compresses away."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyzé语", k=6)) for _ in range(5000)]
    text = " ".join(rng.choices(words, k=2_000_000))
    for _ in range(count):
        starts = (rng.randrange(len(text) - 800) for _ in range(4))
        yield gateway(chat(*(text[at : at + 800] for at in starts), temperature=0.7))[-1]


def write(path: Path, rows: Iterable[dict]) -> None:
    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    if path.suffix == ".parquet":
        parts = iter(lambda: list(islice(rows, 1000)), [])
        table = pyarrow.concat_tables(map(pyarrow.Table.from_pylist, parts))
        pyarrow.parquet.write_table(table, path)  # as one row group, the hardest to stream
        return
    is_packed = path.suffix == ".gz"
    with gzip.open(path, "wt", 1, "utf-8") if is_packed else path.open("w", -1, "utf-8") as file:
        if path.suffix == ".csv":
            file.write("request,response\n")
            cells = ([json.dumps(x, ensure_ascii=False) for x in row.values()] for row in rows)
            csv.writer(file).writerows(cells)
        elif path.suffix == ".json":
            file.writelines(("," if at else "[") + line for at, line in enumerate(lines))
            file.write("]")
        else:
            file.writelines(line + "\n" for line in lines)


def main(megabytes: str = "1000", *names: str) -> None:
    print("| file | MB on disk | seconds | of CPU | MB | turns, digest |\n" + "| --- " * 6 + "|")
    for name in names or ("log.jsonl", "log.jsonl.gz", "log.json", "log.parquet", "log.csv"):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, name), log(int(megabytes) * 10**6 // ROW_BYTES))
            run = measure((sys.executable, "-c", SAMPLE, path))
            if run.status:
                sys.exit(f"{name}: exit status {run.status}")
            figures = path.stat().st_size / 1e6, run.seconds, run.cpu_seconds, run.megabytes
            cells = (name, *(f"{figure:,.0f}" for figure in figures), run.stdout.strip())
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
