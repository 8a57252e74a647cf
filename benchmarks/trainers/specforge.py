"""Train a drafter with SpecForge's code, and take its raw checkpoint through the commands.

python -m benchmarks.trainers.specforge FOLDER [--rollouts TRACE] [--steps N] [--budget SECONDS]

SpecForge comes from `python -m tests.oracles.install`. Rollouts and a checkpoint that FOLDER
already holds are used again.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks.training.questions import questions
from benchmarks.training.rollouts import COUNT, DEFAULT_TARGET, write_rollouts
from benchmarks.training.train import read_rollouts
from dflash_forge import export, recover, smoke
from dflash_forge.measure.trace import Trace
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target
from tests.oracles.install import HOME

STEPS = 900
TOLERANCE = 1e-3  # float32 sums in another order


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rollouts", type=Path)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--budget", type=float, help="for recover")
    options = parser.parse_args()
    sys.path += [str(HOME / name) for name in ("engines", "libraries")]
    from benchmarks.trainers import specforge_run as run

    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    rollouts = options.rollouts or folder / "rollouts.safetensors"
    if not rollouts.exists():
        write_rollouts(rollouts, DEFAULT_TARGET, questions(COUNT))
    data = read_rollouts(Trace.open(rollouts), run.TAPS)
    tables = [each.float() for each in Target(load_target(DEFAULT_TARGET)).tables()]
    checkpoint = folder / "run-latest" / "training_state.pt"
    if not checkpoint.exists():
        run.train(data, *tables, folder, options.steps)

    config = folder / "recovered.json"
    report = recover(checkpoint, DEFAULT_TARGET, budget=options.budget, output=config, force=True)
    found = report.fields
    for name, true in run.TRUTH.items():
        print(f"recover: {name} {found[name].value} ({found[name].source}); trained with {true}")
    measured = smoke(checkpoint, DEFAULT_TARGET)
    print(
        f"smoke: {measured.verdict}, acceptance length {measured.acceptance_length:.2f}, "
        f"lossless {measured.lossless}"
    )
    served = folder / "served"
    print("export:", export(checkpoint, served, engine="vllm", config=config, force=True).command)
    theirs, ours = run.draft_logits(checkpoint, served, data, *tables)
    gap, same = (theirs - ours).abs().max(), theirs.argmax(-1) == ours.argmax(-1)
    print(f"logits: at most {gap:.1e} apart; {same.sum()} of {same.numel()} drafts are the same")
    is_recovered = all(found[name].value == true for name, true in run.TRUTH.items())
    sys.exit(0 if is_recovered and measured.lossless and gap < TOLERANCE else 1)


if __name__ == "__main__":
    main()
