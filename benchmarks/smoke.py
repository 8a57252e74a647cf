"""Smoke's figures on the example pair, as Markdown tables.

python -m benchmarks.smoke loop      our loop, z-lab's and trace replay, side by side
python -m benchmarks.smoke busy      what other processes cost, with fixed and with spare threads
python -m benchmarks.smoke command   the default command: wall time and peak memory
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.measure import FORGE, measure
from benchmarks.zlab_loop import live_pair, race, zlab_loop
from dflash_forge.core.sampling import GREEDY
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.decode import Decoding, Sampler
from dflash_forge.measure.live import finish_in_turns
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.texts import TextOptions
from dflash_forge.measure.trace import every_layer
from dflash_forge.rules.case import Case
from dflash_forge.targets.machine import PlacementOptions

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[1] / "examples" / "smollm2-135m"
NEW_TOKENS = 48


@contextmanager
def traced(folder: Path, device: str) -> Iterator[tuple[Runner, Reading]]:
    case, placement = (
        Case.open(folder, TARGET),
        PlacementOptions.parse(device=device, dtype="float32"),
    )
    with Runner(case.require_target(), TextOptions(), placement) as runner:
        runner.prepare([case.reading()], every_layer(case.require_target().num_hidden_layers))
        yield runner, case.reading()


def loop(folder: Path, device: str) -> None:
    stock = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32).to(device)
    placement = PlacementOptions.parse(device=device, dtype="float32")
    with live_pair(folder, TARGET, placement, NEW_TOKENS) as live:
        loops = {
            "z-lab's loop, on the same target": zlab_loop(
                live, folder, live.speculator.model.model
            ),
            "z-lab's loop, on transformers' own target": zlab_loop(live, folder, stock),
        }
        print(f"float32, {device}, {torch.get_num_threads()} threads, prefill included\n")
        race(live, loops, live.prompts())
    with traced(folder, device) as (runner, reading):
        runner.load(reading)
        began = time.process_time()
        runner.score(reading)
        seconds = time.process_time() - began
    new = sum(len(text.reply) for text in runner.trace.texts)
    print(f"| replay of a trace, in CPU time | {new / seconds:.1f} | | |")


def busy(folder: Path, device: str) -> None:
    placement = PlacementOptions.parse(device=device, dtype="float32")
    with live_pair(folder, TARGET, placement, 16) as live:
        prompt, threads = live.prompts()[1], live.runner.threads
        sampler = Sampler(GREEDY, live.speculator.model.device)

        def row(name: str, on_step: Callable[[], None]) -> None:
            decoding = Decoding(live.speculator, prompt, 16, (), sampler)
            turns, _ = finish_in_turns(decoding, sampler, on_step)
            step = sum(turn.seconds for turn in turns) / len(decoding.steps)
            plain = sum(turn.plain_seconds for turn in turns) / len(turns)
            count = torch.get_num_threads()
            print(f"| {name} | {count} | {1000 * step:.0f} | {1000 * plain:.0f} |", flush=True)

        live.speculator.decode(prompt, 3, (), sampler)  # warms up
        print("| Host | Threads | Draft-verify step, ms | Plain step, ms |\n|---|---|---|---|")
        row("as it is", lambda: None)
        with ExitStack() as stack:
            for _ in range(threads.most):
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            row(f"{threads.most} more busy processes", lambda: None)
            threads.adjust()
            row("the same, with spare threads", threads.adjust)


def command(folder: Path, device: str) -> None:
    result = measure([*FORGE, "smoke", folder, "--target", TARGET, "--device", device, "--json"])
    report = json.loads(result.stdout)
    print("| Seconds | Peak MB | Verdict | Acceptance length | Tokens/s | Plain tokens/s |")
    print("|---|---|---|---|---|---|")
    print(
        f"| {result.seconds:.1f} | {result.megabytes:.0f} | {report['verdict']} "
        f"| {report['acceptance_length']:.2f} | {report['tokens_per_second']:.1f} "
        f"| {report['baseline_tokens_per_second']:.1f} |"
    )


def main() -> None:
    tables: dict[str, Callable[[Path, str], None]] = {
        "loop": loop,
        "busy": busy,
        "command": command,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--drafter", type=Path, default=EXAMPLE)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    tables[options.table](options.drafter, options.device)


if __name__ == "__main__":
    main()
