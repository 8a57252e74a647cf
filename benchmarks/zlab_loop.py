"""Our draft-verify loop against z-lab's, taking turns on the same prompts."""

from __future__ import annotations

import inspect
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import exp, log, sqrt
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import DynamicCache

from dflash_forge.core.sampling import GREEDY
from dflash_forge.measure.decode import Decoding, Sampler, Speculator
from dflash_forge.measure.intervals import student_t
from dflash_forge.measure.live import finish_in_turns
from dflash_forge.measure.lossless import LosslessCheck
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.targets.machine import PlacementOptions

OURS = "our loop"

Loop = Callable[[list[int]], list[int]]  # from a prompt to the prompt with its reply


@dataclass(frozen=True)
class LivePair:
    runner: Runner
    speculator: Speculator
    new_tokens: int

    def prompts(self) -> list[list[int]]:
        return [self.runner.chat.encode(prompt) for prompt in BUILT_IN_PROMPTS]


@contextmanager
def live_pair(
    drafter: Path, target: str, placement: PlacementOptions, new_tokens: int
) -> Iterator[LivePair]:
    """The pair, loaded as smoke loads it."""
    case = Case.open(drafter, target)
    reading = case.reading()
    with Runner(case.require_target(), TextOptions(), placement) as runner:
        planned = runner.planner.live([reading.checkpoint])
        yield LivePair(runner, runner.load_pair(reading, planned), new_tokens)


def zlab_loop(live: LivePair, folder: Path, target: Any) -> Loop:
    from dflash import model as zlab

    warnings.simplefilter("ignore", FutureWarning)
    placement = live.runner.placement
    drafter = zlab.DFlashDraftModel.from_pretrained(folder, dtype=placement.drafter_dtype)
    drafter.to(placement.home)

    def make_cache(config: Any) -> DynamicCache:
        """Its own keeps no recurrent states to go back to. transformers 5.17 cannot keep any."""
        cache = DynamicCache(config=config)
        if inspect.signature(cache.activate_past_recording).parameters:
            cache.activate_past_recording(recurrent_states_to_keep=drafter.block_size)
        else:
            cache.activate_past_recording()
        return cache

    def decode(prompt: list[int]) -> list[int]:
        ids = torch.tensor([prompt], device=placement.home)
        stops = list(live.runner.chat.stop_ids) or None
        with mock.patch.object(zlab, "_make_cache", make_cache):
            return zlab.dflash_generate(drafter, target, ids, live.new_tokens, stops)[0].tolist()

    return decode


def race(
    live: LivePair, others: Mapping[str, Loop], prompts: Sequence[list[int]]
) -> dict[str, float]:
    """Print a table. Gives how many times as fast ours may be as each correct loop."""
    model = live.speculator.model
    sampler = Sampler(GREEDY, model.device)

    def ours(prompt: list[int]) -> list[int]:
        stops = live.runner.chat.stop_ids
        return live.speculator.decode(prompt, live.new_tokens, stops, sampler).tokens

    # One thread's CPU time leaves out the waiting on a busy host.
    is_alone = model.device.type == "cpu" and live.runner.threads.most == 1
    clock = time.process_time if is_alone else time.perf_counter
    loops = {OURS: ours, **others}
    seconds: dict[str, list[float]] = {name: [] for name in loops}  # a token, for each prompt
    # These warm up, and plain decoding shows the checks how much rounding explains.
    first = Decoding(live.speculator, prompts[0], live.new_tokens, (), sampler)
    _, plain = finish_in_turns(first, sampler, live.runner.threads.adjust)
    for decode in others.values():
        decode(prompts[0])
    checks = {name: LosslessCheck(model) for name in loops}
    for check in checks.values():
        check.add(OURS, first.tokens, len(prompts[0]), plain)
    for turn, prompt in enumerate(prompts):
        live.runner.threads.adjust()
        for name in reversed(loops) if turn % 2 else loops:
            began = clock()
            tokens = loops[name](prompt)
            seconds[name].append((clock() - began) / (len(tokens) - len(prompt)))
            checks[name].add(name, tokens, len(prompt))
    print("| Run | Tokens/s | Ours is faster by (95%) | Lossless |\n|---|---|---|---|")
    most = {}
    for name, spent in seconds.items():
        lead = ""
        if name != OURS:
            low, ratio, high = _ratio(spent, seconds[OURS])
            lead = f"{ratio:.2f}x ({low:.2f} to {high:.2f})"
            most[name] = high
        lossless = "yes" if checks[name].passed else "no"
        print(f"| {name} | {1 / statistics.mean(spent):.1f} | {lead} | {lossless} |", flush=True)
    assert checks[OURS].passed, checks[OURS].findings
    return {name: high for name, high in most.items() if checks[name].passed}


def _ratio(theirs: list[float], ours: list[float]) -> tuple[float, float, float]:
    logs = [log(a / b) for a, b in zip(theirs, ours, strict=True)]
    mean, half = (
        statistics.mean(logs),
        student_t(len(logs) - 1) * statistics.stdev(logs) / sqrt(len(logs)),
    )
    return exp(mean - half), exp(mean), exp(mean + half)
