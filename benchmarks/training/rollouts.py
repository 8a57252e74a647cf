"""Greedy rollouts of a target, as one trace of every layer that any drafter can train on.

python -m benchmarks.training.rollouts TRACE [--target ID] [--count N]
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.training.questions import questions
from dflash_forge.measure.greedy import record_trace
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.trace import TraceInfo, trace_output
from dflash_forge.targets.chat import Chat
from dflash_forge.targets.load import load_target
from dflash_forge.targets.model import NORMED, loaded_target
from dflash_forge.targets.options import PlacementOptions
from dflash_forge.targets.target_files import TargetFiles, place

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNT = 768
NEW_TOKENS = 96


def write_rollouts(path: Path, target: str, texts: Sequence[str]) -> None:
    files = TargetFiles.fetch(load_target(target))
    prompts = tuple(map(Prompt.from_text, texts))
    layers = (*range(files.facts.num_hidden_layers), NORMED)
    info = TraceInfo(files.facts.name, files.fingerprint, layers, prompts, NEW_TOKENS)
    chat = Chat(files)
    encoded = chat.encode(prompts, NEW_TOKENS)
    with loaded_target(files, place(PlacementOptions(), files.facts, ())) as model:
        record_trace(model, info, encoded, chat.stop_ids, trace_output(path), dtype=torch.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--count", type=int, default=COUNT)
    options = parser.parse_args()
    write_rollouts(options.trace, options.target, questions(options.count))


if __name__ == "__main__":
    main()
