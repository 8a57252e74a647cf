"""The example drafter's acceptance on copies of its target: a row of the manual's table for each.

python -m benchmarks.formats.acceptance BASE COPY...
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from dflash_forge import ForgeError, smoke, trace
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target

DRAFTER = Path(__file__).parents[2] / "examples" / "smollm2-135m"


def loss_of(target):
    model = target.weights.empty_model(torch.float32)
    with target.weights.loaded(model, model, "cpu", lazy=True):
        return target.easy_loss(model(torch.tensor([target.easy_text])).logits[0])


def on_own_replies(target):
    taps = json.loads((DRAFTER / "config.json").read_text())["dflash_config"]["target_layer_ids"]
    with tempfile.TemporaryDirectory() as folder:
        trace(target, Path(folder, "trace"), layers=taps, device="cpu")
        return smoke(DRAFTER, target, trace=Path(folder, "trace"), device="cpu")


def conversations(report):
    return [
        {"messages": [*each.prompt.messages, {"role": "assistant", "content": each.text}]}
        for each in report.prompts
    ]


def on_text(target, text):
    """With the text held fixed, only the change in the hidden states is left."""
    report = smoke(DRAFTER, target, text=text, device="cpu").to_json()
    return f"{report['acceptance_length']:.2f} | {report['own_share']:.0%}"


def row(target, text):
    opened = Target(load_target(target))
    start = f"| {Path(target).name} | {opened.weights.nbytes / 1e6:.0f} | {loss_of(opened):.2f}"
    try:
        own = on_own_replies(target).to_json()
    except ForgeError as refusal:
        return f"{start} | refused: `{refusal.finding.code}` | | |"
    low, high = own["acceptance_interval"]
    length = f"{own['acceptance_length']:.2f} ({low:.2f} to {high:.2f})"
    return f"{start} | {length} | {on_text(target, text)} |"


if __name__ == "__main__":
    base_replies = conversations(on_own_replies(sys.argv[1]))
    for each in sys.argv[1:]:
        print(row(each, base_replies), flush=True)
