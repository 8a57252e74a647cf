"""Decoding with the drafter and without it in turns, so that both meet the same load."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from dflash_forge.measure.decode import Reply
from dflash_forge.measure.lossless import PlainLogits
from dflash_forge.measure.sampler import Sampler
from dflash_forge.measure.speed import Turn
from dflash_forge.targets.model import Target

STEPS_PER_TURN = 3  # a plain step always costs the same, so fewer of them will do


@dataclass
class Timed:
    turns: list[Turn] = field(default_factory=list)
    plain: list[PlainLogits] = field(default_factory=list)  # at each turn's token of the reply


@torch.inference_mode()
def finish_in_turns(reply: Reply, sampler: Sampler, on_step: Callable[[], None]) -> Timed:
    """Plain decoding follows the reply's own tokens, so its logits can be compared as well."""
    target, timed = reply.target, Timed()
    if reply.is_finished:
        return timed
    position, cache = len(reply.tokens) - 1, target.new_cache()
    target.prefill(torch.tensor([reply.tokens[:position]]), cache)
    while not reply.is_finished:
        done, seconds = len(reply.steps), 0.0
        while len(reply.steps) < done + STEPS_PER_TURN and not reply.is_finished:
            began = _now(target)
            reply.step()
            seconds += _now(target) - began
            on_step()
        began = _now(target)
        token = torch.full((1, 1), reply.tokens[position], device=target.device)
        logits = target.forward(token, cache, position)[0]
        sampler.pick(logits)
        steps = reply.steps[done:]
        timed.turns.append(Turn(len(steps), sum(steps), seconds, _now(target) - began))
        timed.plain.append(PlainLogits.of(logits[0], position))
        position += 1
    return timed


def _now(target: Target) -> float:
    """The time once the device has caught up. Every pass ends on this one."""
    if target.device.type == "cuda":
        torch.cuda.synchronize(target.device)
    elif target.device.type == "mps":
        torch.mps.synchronize()
    return time.perf_counter()
