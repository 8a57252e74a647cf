"""How often the intervals cover, and --max-loss passes, on samples of a large trace's prompts.

python -m benchmarks.intervals TRACE DRAFTER... [--theta N] [--cache FOLDER]

benchmarks.training.rollouts writes such a trace. Each drafter also runs under a wrong theta.
"""

from __future__ import annotations

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import fmean, median

from dflash_forge.core.findings import has_error
from dflash_forge.core.progress import silent
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.score import Score
from dflash_forge.measure.texts import TextOptions
from dflash_forge.measure.trace import Trace
from dflash_forge.rules.case import Case
from dflash_forge.rules.gates import Gates
from dflash_forge.rules.replies import slow_parts
from dflash_forge.targets.machine import PlacementOptions

DRAWS = 2000
SIZES = (8, 32)
LOOKS = (8, 32, 128, 296)  # compare's rounds, given the time
CONTEXTS = (30, 30, 30, 200, 230, 300, 600, 1500)  # dealt to the prompts, so any finding is false


def replayed(trace: Path, drafter: Path, theta: float, cache: Path) -> tuple[Score, Score]:
    """Under its config, and under a wrong theta."""
    opened = Trace.open(trace)
    (case,) = Case.open_each([drafter], opened.target, download=True, progress=silent)
    true, kept = case.reading(), cache / f"{trace.stem}-{drafter.name}-{theta:g}.json"
    wrong = true.changed(rope_theta=theta)
    if not kept.exists():
        options, placement = TextOptions.parse(trace=trace), PlacementOptions.parse(device="cpu")
        with Runner(case.require_target(), options, placement, silent) as runner:
            runner.prepare([true])
            kept.write_text(json.dumps([runner.score(each).lengths for each in (true, wrong)]))
    drafts = true.config.drafts_per_step
    first, second = (Score.of_steps(opened.texts, x, drafts) for x in json.loads(kept.read_text()))
    return first, second


def samples(size: int, *scores: Score) -> Iterator[list[Score]]:
    """The same prompts of each score. One that is drawn twice stands for two like it."""
    chance = random.Random(size)
    pools = [[replace(each, key=None) for each in score.counted] for score in scores]
    for _ in range(DRAWS):
        drawn = chance.choices(range(len(pools[0])), k=size)
        yield [Score(tuple(pool[at] for at in drawn)) for pool in pools]


def coverage(true: Score, wrong: Score, size: int) -> list[str]:
    lengths, gaps, widths, alarms = [], [], [], []
    length, gap = true.length, wrong.length - true.length
    for ours, theirs in samples(size, true, wrong):
        (low, high), (least, most) = ours.interval, theirs.against(ours).interval
        lengths.append(low <= length <= high)
        gaps.append(least <= gap <= most)
        widths.append((high - low) / 2 / length)
        moved = (replace(x, prompt_length=at) for x, at in zip(ours.prompts, cycle(CONTEXTS)))
        alarms.append(any(slow_parts(Score(tuple(moved)))))
    return [f"{each:.1%}" for each in (fmean(lengths), median(widths), fmean(gaps), fmean(alarms))]


def passes(true: Score, wrong: Score, looks: tuple[int, ...]) -> float:
    """The limit lies as far below the true loss as 10% lies below 15%."""
    if wrong.length > true.length:
        true, wrong = wrong, true
    gates, passed = Gates(max_loss=10), []
    scale = 0.85 / (wrong.length / true.length)
    for sides in samples(looks[-1], true, wrong):
        for size in looks:
            ours, theirs = (Score(each.prompts[:size]) for each in sides)
            gap = theirs.against(ours)
            low, high = (scale * end for end in gap.ratio_interval)
            gap = replace(gap, ratio=scale * gap.ratio, ratio_interval=(low, high))
            if not gates.loss_is_open(gap):
                break
        passed.append(not has_error(gates.on_loss("wrong", "true", gap)))
    return fmean(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("drafters", type=Path, nargs="+")
    parser.add_argument("--theta", type=float, default=1e6, help="the wrong one")
    parser.add_argument("--cache", type=Path, help="keeps the replayed steps")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        trace, cache = options.trace, options.cache or Path(work)
        pairs = {x.name: replayed(trace, x, options.theta, cache) for x in options.drafters}
    print("| Drafter | Length | Prompts | Covered | Half width | Difference covered ", end="")
    print("| False context findings | Loss of 15% passes --max-loss 10 |\n" + "|---" * 8 + "|")
    for name, (true, wrong) in pairs.items():
        start = f"| {name} | {true.length:.2f} (wrong theta {wrong.length:.2f})"
        for size in SIZES:
            figures = " | ".join(coverage(true, wrong, size))
            print(f"{start} | {size} | {figures} | {passes(true, wrong, (size,)):.2%} |")
        print(f"{start} | compare's rounds | | | | | {passes(true, wrong, LOOKS):.2%} |")
    left_out = sum(each.is_degenerate for each in true.prompts)
    print(f"\n{left_out} of {len(true.prompts)} replies are left out as degenerate.")


if __name__ == "__main__":
    main()
