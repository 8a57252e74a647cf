"""The Evaluator: its cost, and its word in two real training loops.

    python -m benchmarks.trainers.in_the_loop cost|plain|specforge FOLDER [--rollouts TRACE]

`specforge` runs SpecForge's own command twice, the second time on states from one layer earlier
than its config states. SpecForge comes from `python -m tests.oracles.install`.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file

import dflash_forge
from benchmarks.measure import FORGE
from benchmarks.training.planted import shared_rollouts
from benchmarks.training.questions import questions
from benchmarks.training.rollouts import DEFAULT_TARGET
from benchmarks.training.train import Rollouts, read_rollouts
from dflash_forge.measure.trace import Trace
from tests.oracles.install import HOME

EXAMPLES = Path(__file__).parents[2] / "examples"
DRAFTER = EXAMPLES / "smollm2-135m"
CALLS, STEPS, EVERY = 100, 150, 50


def cost(trace: Path) -> None:
    weights, config = load_file(DRAFTER / "model.safetensors"), DRAFTER / "config.json"
    began = time.perf_counter()
    line = [*FORGE, "smoke", str(DRAFTER), "--trace", str(trace), "--json"]
    smoked = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
    whole = time.perf_counter() - began
    evaluator, seconds, sizes = dflash_forge.Evaluator(DEFAULT_TARGET, trace=trace), [], []
    for call in range(CALLS + 1):
        began = time.perf_counter()
        report = evaluator.score(weights, config)
        seconds.append(time.perf_counter() - began)
        sizes.append(psutil.Process().memory_info().rss / 1e6)
        if not call:
            print(f"smoke {smoked['acceptance_length']}, Evaluator {report.acceptance_length}")
        for each in weights.values():  # as training would
            each += 0.003 * each.std() * torch.randn_like(each)
    later = statistics.median(seconds[1:])
    print(f"smoke {whole:.1f} s, first call {seconds[0]:.1f} s, later {later:.2f} s")
    print(f"that is {later / whole:.1%}; the slowest took {max(seconds[1:]):.2f} s")
    print("most MB, by 20 calls:", *(f"{max(sizes[n : n + 20]):.0f}" for n in range(1, CALLS, 20)))


def plain(folder: Path) -> None:
    (prompts := folder / "prompts.txt").write_text("\n".join(questions(64)))
    line = [EXAMPLES / "train_loop.py", DEFAULT_TARGET, DRAFTER / "config.json", prompts]
    subprocess.run([sys.executable, *line], check=True)


def specforge(
    folder: Path, target: str, trace: Path, config: dict[str, Any], data: Rollouts, **training: Any
) -> subprocess.CompletedProcess[str]:
    """Runs the example on saved states, as `specforge train` takes them offline."""
    (states := folder / "states").mkdir(parents=True, exist_ok=True)
    for row, end in enumerate((data.ends - 1).tolist()):
        sample = {
            "input_ids": data.tokens[row, :end],
            "loss_mask": data.in_reply[row, :end].long(),
            "hidden_states": data.features[row, :end].flatten(1).bfloat16(),
        }
        if sample["loss_mask"].sum() > 1:
            torch.save({k: v.clone() for k, v in sample.items()}, states / f"{row}.ckpt")
    (drafter := folder / "drafter.json").write_text(json.dumps(config))
    run = {
        "model": {"target_model_path": target, "draft_model_config": str(drafter)},
        "data": {"hidden_states_path": str(states), "dataloader_num_workers": 0},
        "training": {
            "strategy": "dflash",
            "attention_backend": "sdpa",
            "fsdp_sharding": "FULL_SHARD" if torch.cuda.is_available() else "NO_SHARD",
            "num_epochs": 1000,
            "batch_size": 2,
            "num_anchors": 16,
            "learning_rate": 6e-4,
            **training,
        },
        "output_dir": str(folder / "output"),
    }
    (settings := folder / "run.json").write_text(json.dumps(run))
    # Appended, so that the project's own torch, transformers and numpy win.
    path = os.pathsep.join([*sys.path, str(HOME / "engines"), str(HOME / "libraries")])
    line = [sys.executable, EXAMPLES / "specforge_train.py", target, trace, "--config", settings]
    return subprocess.run(
        line, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["cost", "plain", "specforge"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rollouts", type=Path)
    options = parser.parse_args()
    folder, trace = options.folder, options.folder / "built-in.trace"
    folder.mkdir(parents=True, exist_ok=True)
    if options.job == "plain":
        return plain(folder)
    if not trace.exists():
        dflash_forge.trace(DEFAULT_TARGET, trace)
    if options.job == "cost":
        return cost(trace)
    config = json.loads((DRAFTER / "config.json").read_text())
    rollouts = Trace.open(options.rollouts or shared_rollouts(folder, DEFAULT_TARGET))
    for name, shift in {"stated": 0, "earlier": -1}.items():
        fed = [tap + shift for tap in config["dflash_config"]["target_layer_ids"]]
        data, steps = read_rollouts(rollouts, fed), {"max_steps": STEPS, "log_interval": EVERY}
        done = specforge(folder / name, DEFAULT_TARGET, trace, config, data, **steps)
        print(f"Fed layers {fed}:\n{done.stdout}{done.stderr}")
    return None


if __name__ == "__main__":
    main()
