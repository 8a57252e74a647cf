"""The taps in fc and smoke's verdicts, checkpoint by checkpoint, as training goes on.

python -m benchmarks.recover_long FOLDER [NAME ...]

FOLDER keeps the rollouts and checkpoints, and a run that is cut off goes on from there.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import dflash_forge
from benchmarks.training.long import RUNS, WEIGHTS, trained
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.config.dialects import write_zlab
from dflash_forge.measure.texts import TextOptions
from dflash_forge.measure.trace import Trace
from dflash_forge.measure.tracer import Tracer
from dflash_forge.search.fingerprint import Directions, read_slots
from dflash_forge.search.taps import Peak
from dflash_forge.targets.load import load_target
from dflash_forge.targets.machine import PlacementOptions

HEADINGS = (
    *("Step", "Taps in fc", "Least times the null", "Least sharpness"),
    *("Taps in its last change", "True config", "Wrong taps"),
)


def rows(folder: Path, name: str) -> Iterator[list[str]]:
    """The wrong taps are one layer late, or those from before the fine-tune."""
    run = RUNS[name]
    trace = folder / f"built-in-{Path(run.target).name}.safetensors"
    if not trace.exists():
        dflash_forge.trace(run.target, trace, dtype="bfloat16")
    wrong = RUNS[run.parent].taps if run.parent else tuple(tap + 1 for tap in run.taps)
    configs = [write_zlab(run.config().replace(target_layer_ids=x)) for x in (run.taps, wrong)]
    facts, before = load_target(run.target), None
    with Tracer(facts, TextOptions.parse(None), PlacementOptions()) as tracer:
        directions = Directions.of(tracer, Trace.open(trace))
    for step, path in trained(folder, name).items():
        slots = torch.stack(read_slots(open_checkpoint(path / WEIGHTS), facts)).float()
        peaks = directions.peaks(list(slots))
        change = () if before is None else directions.peaks(list(slots - before))
        smoked = [dflash_forge.smoke(path, run.target, config=x, trace=trace) for x in configs]
        yield [
            f"{step:,}",
            _taps(peaks),
            f"{min(peak.score / peak.null for peak in peaks):.1f}",
            f"{min(peak.sharpness for peak in peaks):.2f}",
            _taps(change),
            *(f"{each.acceptance_length:.2f} {each.verdict}" for each in smoked),
        ]
        before = slots


def _taps(peaks: Sequence[Peak]) -> str:
    return " ".join(f"{peak.tap}{'' if peak.is_clear else '?'}" for peak in peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        trained(options.folder, name)
        print(f"\n{name}, trained on taps {list(RUNS[name].taps)}\n")
        print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
        for row in rows(options.folder, name):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
