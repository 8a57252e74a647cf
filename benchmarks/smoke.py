"""Smoke's figures on the example pair, as Markdown tables.

python -m benchmarks.smoke loop      our loop, z-lab's and trace replay, side by side
python -m benchmarks.smoke busy      what other processes cost, with fixed and with spare threads
python -m benchmarks.smoke command   the default command: wall time and peak memory
python -m benchmarks.smoke wrong     what wrong values cost, and whether --against sees it
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.measure import FORGE, measure
from benchmarks.zlab_loop import live_pair, race, zlab_loop
from dflash_forge.measure.decode import Reply
from dflash_forge.measure.greedy import record_trace
from dflash_forge.measure.live import Live
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.replay import replay
from dflash_forge.measure.statistics import Acceptance, paired_difference
from dflash_forge.measure.trace import Trace, TraceInfo, trace_output
from dflash_forge.measure.turns import finish_in_turns
from dflash_forge.measure.verdict import judge
from dflash_forge.targets.devices import Request

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[1] / "examples" / "smollm2-135m"
NEW_TOKENS = 48


@contextmanager
def traced(folder: Path, device: str) -> Iterator[tuple[Live, Trace]]:
    request = Request.parse(device=device, dtype="float32")
    with (
        tempfile.TemporaryDirectory() as scratch,
        live_pair(folder, TARGET, request, NEW_TOKENS) as live,
    ):
        fingerprint, layers = live.setup.files.fingerprint, tuple(range(live.target.depth))
        info = TraceInfo(TARGET, fingerprint, layers, BUILT_IN_PROMPTS, NEW_TOKENS)
        ids = live.chat.encode(BUILT_IN_PROMPTS, NEW_TOKENS)
        output = trace_output(Path(scratch, "trace"))
        yield live, record_trace(live.target, info, ids, live.chat.stop_ids, output)


def loop(folder: Path, device: str) -> None:
    stock = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32).to(device)
    with traced(folder, device) as (live, trace):
        loops = {
            "z-lab's loop, on the same target": zlab_loop(live, folder, live.target.model),
            "z-lab's loop, on transformers' own target": zlab_loop(live, folder, stock),
        }
        prompts = [rollout.tokens[: rollout.prompt_length] for rollout in trace.rollouts]
        print(f"float32, {device}, {torch.get_num_threads()} threads, prefill included\n")
        race(live, loops, prompts)
        began = time.process_time()
        replay(live.drafters[0], trace, live.setup.layers[0])
        seconds = time.process_time() - began
    new = sum(len(rollout.tokens) - rollout.prompt_length for rollout in trace.rollouts)
    print(f"| replay of a trace, in CPU time | {new / seconds:.1f} | | |")


def busy(folder: Path, device: str) -> None:
    request = Request.parse(device=device, dtype="float32")
    with live_pair(folder, TARGET, request, 16) as live:
        prompt, most = live.chat.encode(BUILT_IN_PROMPTS, 16)[1], live.threads.most

        def row(name: str, on_step: Callable[[], None]) -> None:
            reply = Reply(live.speculator, prompt, 16, (), live.sampler)
            turns = finish_in_turns(reply, live.sampler, on_step).turns
            step = sum(turn.seconds for turn in turns) / len(reply.steps)
            plain = sum(turn.plain_seconds for turn in turns) / len(turns)
            threads = torch.get_num_threads()
            print(f"| {name} | {threads} | {1000 * step:.0f} | {1000 * plain:.0f} |", flush=True)

        live.speculator.decode(prompt, 3, (), live.sampler)  # warms up
        print("| Host | Threads | Draft-verify step, ms | Plain step, ms |\n|---|---|---|---|")
        row("as it is", lambda: None)
        with ExitStack() as stack:
            for _ in range(most):
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            row(f"{most} more busy processes", lambda: None)
            live.threads.adjust()
            row("the same, with spare threads", live.threads.adjust)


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


def wrong(folder: Path, device: str) -> None:
    with traced(folder, device) as (live, trace):
        drafter = live.drafters[0]
        true, taps = drafter.spec, live.setup.layers[0]
        cases: dict[str, dict[str, Any]] = {
            "true": {},
            "taps one layer early": {"target_layer_ids": [tap - 1 for tap in taps]},
            "taps one layer late": {"target_layer_ids": [tap + 1 for tap in taps]},
            "taps 2, 5, 8, 11": {"target_layer_ids": [2, 5, 8, 11]},
            "mask 0 (end of text)": {"mask_token_id": 0},
            "mask 1000 (a word)": {"mask_token_id": 1000},
            "mask 11 (another unused token)": {"mask_token_id": 11},
            "theta 1e4": {"rope_theta": 1e4},
            "theta 1e7": {"rope_theta": 1e7},
        }
        print(
            "| Config | Length | Cost | Paired difference (95%) | `--against` sees it | Verdict |"
        )
        print("|---|---|---|---|---|---|")
        best = replay(drafter, trace, taps)
        for name, changes in cases.items():
            changed = drafter.with_config(true.replace(**changes))
            steps = replay(changed, trace, changed.spec.target_layer_ids)
            print(f"| {name} | {_cells(steps, best, drafter.drafts_per_step)} |")


def _cells(steps: list[list[int]], best: list[list[int]], drafts: int) -> str:
    acceptance, gap = Acceptance.of(chain(*steps), drafts), paired_difference(steps, best)
    code = (each for p, each in zip(BUILT_IN_PROMPTS, steps, strict=True) if p.kind == "code")
    verdict = judge(acceptance, code=Acceptance.of(chain(*code), drafts))
    return (
        f"{acceptance.length:.2f} | {-gap.value / (acceptance.length - gap.value) + 0:.0%} "
        f"| {gap.value:+.2f} ({gap.interval[0]:+.2f} to {gap.interval[1]:+.2f}) "
        f"| {'yes' if gap.is_clear else 'no'} | {verdict.name}"
    )


def main() -> None:
    tables: dict[str, Callable[[Path, str], None]] = {
        "loop": loop,
        "busy": busy,
        "command": command,
        "wrong": wrong,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--drafter", type=Path, default=EXAMPLE)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    tables[options.table](options.drafter, options.device)


if __name__ == "__main__":
    main()
