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
from dflash_forge.targets.sanity import sample_loss, sample_tokens
from dflash_forge.targets.target_files import TargetFiles

DRAFTER = Path(__file__).parents[2] / "examples" / "smollm2-135m"


def loss_of(files):
    tokens, model = sample_tokens(files), files.weights.empty_model(torch.float32)
    with files.weights.loaded(model, model, "cpu", lazy=True):
        return sample_loss(tokens, model(torch.tensor([tokens])).logits[0])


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
    files = TargetFiles.fetch(load_target(target))
    start = f"| {Path(target).name} | {files.weights.nbytes / 1e6:.0f} | {loss_of(files):.2f}"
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
