"""The example drafter's acceptance on copies of its target: a row of the manual's table for each.

python -m benchmarks.formats.acceptance TARGET...
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from dflash_forge import ForgeError, smoke, trace
from dflash_forge.runtime.sanity import sample_loss, sample_tokens
from dflash_forge.runtime.target_files import TargetFiles
from dflash_forge.targets.load import load_target

DRAFTER = Path(__file__).parents[2] / "examples" / "smollm2-135m"


def loss_of(files):
    tokens, model = sample_tokens(files), files.weights.empty_model(torch.float32)
    with files.weights.loaded(model, model, "cpu", lazy=True):
        return sample_loss(tokens, model(torch.tensor([tokens])).logits[0])


def measured(target):
    taps = json.loads((DRAFTER / "config.json").read_text())["dflash_config"]["target_layer_ids"]
    with tempfile.TemporaryDirectory() as folder:
        trace(target, Path(folder, "trace"), layers=taps, device="cpu")
        report = smoke(DRAFTER, target, trace=Path(folder, "trace"), device="cpu").to_json()
    low, high = report["acceptance_interval"]
    return f"{report['acceptance_length']:.2f} ({low:.2f} to {high:.2f}), {report['verdict']}"


def row(target):
    files = TargetFiles.fetch(load_target(target))
    try:
        result = measured(target)
    except ForgeError as refusal:
        result = f"refused: `{refusal.finding.code}`"
    size, loss = f"{files.weights.nbytes / 1e6:.0f}", f"{loss_of(files):.2f}"
    return f"| {Path(target).name} | {files.facts.quantization} | {size} | {loss} | {result} |"


if __name__ == "__main__":
    for each in sys.argv[1:]:
        print(row(each), flush=True)
