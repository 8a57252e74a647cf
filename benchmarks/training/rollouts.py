"""Greedy rollouts of a target, as one trace of every layer that any drafter can train on.

python -m benchmarks.training.rollouts TRACE [--target ID] [--count N]
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.training.questions import questions
from dflash_forge.measure.texts import TextOptions, trace_output
from dflash_forge.measure.trace import every_layer
from dflash_forge.measure.tracer import Tracer
from dflash_forge.targets.load import load_target
from dflash_forge.targets.machine import PlacementOptions

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNT = 768
NEW_TOKENS = 96


def write_rollouts(path: Path, target: str, texts: Sequence[str]) -> None:
    facts = load_target(target)
    options = TextOptions.parse(list(texts), max_new_tokens=NEW_TOKENS)
    with Tracer(facts, options, PlacementOptions()) as tracer:
        tracer.record(every_layer(facts.num_hidden_layers), trace_output(path), "bfloat16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--count", type=int, default=COUNT)
    options = parser.parse_args()
    write_rollouts(options.trace, options.target, questions(options.count))


if __name__ == "__main__":
    main()
