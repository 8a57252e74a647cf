"""What compare and tune cost beside smoke, and whether a short ranking holds on more text.

python -m benchmarks.compare cost
python -m benchmarks.compare ranking CONFIG CHECKPOINT...
"""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from itertools import combinations
from pathlib import Path

from benchmarks.llama_cpp import EXAMPLE, TARGET
from benchmarks.measure import FORGE, measure
from dflash_forge import compare
from dflash_forge.measure.prompts import built_in_questions

HELD_OUT = 96


def cost(work: Path) -> None:
    copies = [shutil.copytree(EXAMPLE, work / str(index)) for index in range(10)]
    trace = work / "trace.safetensors"
    traced = ["--trace", trace]
    runs = {
        "`smoke`": ["smoke", EXAMPLE],
        "`compare`, 10 drafters": ["compare", *copies],
        "`trace`": ["trace", "--target", TARGET, "-o", trace],
        "`compare`, 2 drafters, on that trace": ["compare", *copies[:2], *traced],
        "`compare`, 10 drafters, on it": ["compare", *copies, *traced],
        "`tune`, every count, on it": ["tune", EXAMPLE, *traced],
        "`compare --tree 8,16,32`, on it": ["compare", EXAMPLE, "--tree", "8,16,32", *traced],
    }
    print("| Run | Seconds | Peak MB | Target passes |\n|---|---|---|---|")
    for name, arguments in runs.items():
        run = measure([*FORGE, *arguments, "--device", "cpu", "--json"])
        passes = json.loads(run.stdout)["target_passes"]
        print(f"| {name} | {run.seconds:.1f} | {run.megabytes:.0f} | {passes} |")


def ranking(work: Path, config: Path, checkpoints: list[Path]) -> None:
    """The last checkpoint runs a second time, under a wrong theta."""
    first = work / "first"
    first.mkdir()
    shutil.copy(config, first / "config.json")
    (first / "model.safetensors").symlink_to(checkpoints[0].absolute())
    wrong = json.loads(config.read_text()) | {"rope_theta": 1e7}
    wrong.pop("rope_parameters", None)
    (work / "wrong theta.json").write_text(json.dumps(wrong))
    entries = [first, *checkpoints[1:], work / "wrong theta.json"]
    short = compare(entries, TARGET, device="cpu", budget=0)
    unseen = [prompt.messages[0]["content"] for prompt in built_in_questions()[-HELD_OUT:]]
    long = {e.name: e for e in compare(entries, TARGET, device="cpu", prompts=unseen).ranking}
    print(
        f"| Entry | 8 prompts | Tied with the best | {HELD_OUT} other prompts |\n|---|---|---|---|"
    )
    for each in short.ranking:
        tied, held_out = "yes" if each.tied_with_best else "", long[each.name].acceptance_length
        print(
            f"| {Path(each.name).stem} | {each.acceptance_length:.2f} | {tied} | {held_out:.2f} |"
        )
    swapped = [
        (a.name, b.name)
        for a, b in combinations(short.ranking, 2)
        if long[a.name].acceptance_length < long[b.name].acceptance_length
    ]
    print(f"Pairs that change places: {[[Path(n).stem for n in pair] for pair in swapped]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=("cost", "ranking"))
    parser.add_argument("files", type=Path, nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        if options.part == "cost":
            cost(Path(work))
        else:
            ranking(Path(work), options.files[0], options.files[1:])


if __name__ == "__main__":
    main()
