"""Drafters that are trained for long, for a larger target, or onto other taps, with checkpoints."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path

import dflash_forge
from benchmarks.training.planted import one_layer, shared_rollouts
from benchmarks.training.questions import questions
from benchmarks.training.rollouts import DEFAULT_TARGET, NEW_TOKENS
from benchmarks.training.train import Recipe, read_rollouts, train
from dflash_forge.config.dialects import write_zlab
from dflash_forge.config.model import StatedConfig, resolve
from dflash_forge.measure.trace import Trace
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target

LARGE_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# How many questions each target answers, and the layers that are kept.
ROLLOUTS = {
    DEFAULT_TARGET: (2500, (3, 8, 12, 17, 22, 27)),
    LARGE_TARGET: (384, (2, 5, 9, 13, 17, 21)),
}
EARLY = (0, 10, 25, 50, 100, 250, 500, 1000, 2500)
LATE_EVERY = 2500
WEIGHTS = "model.safetensors"
FROM_SCRATCH = Recipe(
    6e-4, scales_taps=False, autocast=True, warm_up_steps=200, rollouts_per_step=2
)


@dataclass(frozen=True)
class Run:
    taps: tuple[int, ...]
    steps: int
    target: str = DEFAULT_TARGET
    recipe: Recipe = FROM_SCRATCH
    parent: str | None = None  # the run whose last weights it is fine-tuned from

    def checkpoints(self, folder: Path) -> dict[int, Path]:
        steps = {*EARLY, *range(0, self.steps, LATE_EVERY), self.steps}
        return {step: folder / f"step_{step}" for step in sorted(steps) if step <= self.steps}

    def config(self) -> StatedConfig:
        depth = load_target(self.target).num_hidden_layers
        return one_layer(self.target, self.taps, num_target_layers=depth, intermediate_size=512)


FINE_TUNE = replace(FROM_SCRATCH, rate=2e-4, warm_up_steps=10)
RUNS = {
    "1.7b": Run((2, 9, 17, 21), 2500, LARGE_TARGET),
    "135m": Run((3, 12, 22, 27), 20000),
    "moved": Run((8, 17, 22, 27), 2500, recipe=FINE_TUNE, parent="135m"),
    "shifted": Run((4, 13, 23, 28), 2500, recipe=FINE_TUNE, parent="135m"),
}


def trained(folder: Path, name: str) -> dict[int, Path]:
    """Its checkpoints by step, each with the true config. Only what is missing is trained."""
    run = RUNS[name]
    checkpoints = run.checkpoints(folder / name)
    if (checkpoints[run.steps] / WEIGHTS).exists():
        return checkpoints
    start = trained(folder, run.parent)[RUNS[run.parent].steps] / WEIGHTS if run.parent else None
    data, config = read_rollouts(_rollouts(folder, run), run.taps), run.config()
    for path in checkpoints.values():
        path.mkdir(parents=True, exist_ok=True)
        (path / "config.json").write_text(json.dumps(write_zlab(config), indent=2))
    train(
        resolve(config),
        data,
        *Target(load_target(run.target)).tables(),
        steps=run.steps,
        seed=0,
        resume=start,
        recipe=run.recipe,
        checkpoints={step: path / WEIGHTS for step, path in checkpoints.items()},
        state=folder / f"{name}.state",
    )
    return checkpoints


def _rollouts(folder: Path, run: Run) -> Trace:
    count, layers = ROLLOUTS[run.target]
    if not set(run.taps) <= set(layers):  # these are fewer, and have every layer
        (folder / "planted").mkdir(exist_ok=True)
        return Trace.open(shared_rollouts(folder / "planted", run.target))
    path = folder / f"rollouts-{Path(run.target).name}.safetensors"
    if not path.exists():
        options = {"limit": count, "max_new_tokens": NEW_TOKENS, "dtype": "bfloat16"}
        dflash_forge.trace(run.target, path, prompts=questions(count), layers=layers, **options)
    return Trace.open(path)
