"""Real draft-verify decoding, timed against plain decoding and checked to be lossless."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from math import exp
from statistics import median

import torch
from torch import Tensor

from dflash_forge.core.findings import info
from dflash_forge.core.progress import Progress
from dflash_forge.core.sampling import GREEDY
from dflash_forge.drafters.model import DraftModel
from dflash_forge.measure.decode import Decoding, Sampler, Speculator
from dflash_forge.measure.intervals import half_width
from dflash_forge.measure.lossless import LosslessCheck, PlainLogits
from dflash_forge.measure.score import Score
from dflash_forge.measure.texts import Text, Texts
from dflash_forge.measure.trace import TraceWriter
from dflash_forge.targets.model import TargetModel
from dflash_forge.targets.rewind import Verifier

STEPS_PER_TURN = 3  # a plain step always costs the same, so fewer of them will do
TIMING_ROUNDS = 9  # after one that warms up
FEWEST_TURNS = 6
GROUPS = 12  # a slow spell lasts for several turns, so neighbours count as one observation
WIDEST = 1.5  # an interval's upper end over its lower end


@dataclass(frozen=True)
class Turn:
    """Some draft-verify steps, and the one plain step that was timed right after them."""

    steps: int
    tokens: int
    seconds: float
    plain_seconds: float


@dataclass(frozen=True)
class Speed:
    """From timing both ways of decoding in turns, so that both meet the same load."""

    tokens_per_second: float | None = None
    baseline_tokens_per_second: float | None = None
    speedup: float | None = None  # None if there are too few turns, or too much noise
    speedup_interval: tuple[float, float] | None = None  # of the timing, on this text

    @classmethod
    def of(cls, turns: Sequence[Turn]) -> Speed:
        if not turns:
            return cls()
        steps, tokens = sum(t.steps for t in turns), sum(t.tokens for t in turns)
        seconds, plain_seconds = sum(t.seconds for t in turns), sum(t.plain_seconds for t in turns)
        rates = tokens / seconds, len(turns) / plain_seconds
        if len(turns) < FEWEST_TURNS:
            return cls(*rates)
        # How far each group pulls the logarithm of the ratio. A spell that slows both cancels.
        pulls = [0.0] * min(GROUPS, len(turns))
        for index, turn in enumerate(turns):
            plain = turn.plain_seconds / plain_seconds - 1 / len(turns)
            drafting = turn.seconds / seconds - turn.steps / steps
            pulls[index * len(pulls) // len(turns)] += plain - drafting
        ratio, factor = rates[0] / rates[1], exp(half_width(pulls))
        if factor**2 > WIDEST:
            return cls(*rates)
        return cls(*rates, ratio, (ratio / factor, ratio * factor))


@dataclass(frozen=True)
class LiveRun:
    texts: Texts
    score: Score  # with what there is to say about the run
    lossless: bool | None  # None when sampling
    speed: Speed


def run_live(
    speculator: Speculator,
    asked: Texts,
    stop_ids: Collection[int],
    progress: Progress,
    turn_after: Callable[[Text], Sequence[Text]],
    writing: Callable[[Texts], AbstractContextManager[TraceWriter]] | None = None,
    *,
    is_timed: bool = True,
) -> LiveRun:
    """The pass that checks each reply also gives a writer the states of that very text.

    It follows all decoding, so that the trace knows every turn, and takes only the room it needs.
    """
    model, check = speculator.model, LosslessCheck(speculator.model)
    drawing, drawing_plainly = (Sampler(asked.sampling, model.device) for _ in range(2))
    # Kernels are chosen on first use, which must not be timed.
    warm_up = Decoding(speculator, asked[0].tokens[-8:], 3, (), drawing)
    finish_in_turns(warm_up, drawing_plainly, lambda: progress("Warming up", 0, 1))
    texts, steps, plains, new_tokens = list(asked), [], [], asked.max_new_tokens
    total = new_tokens * sum(1 + len(each.later_turns) for each in asked.prompts)
    turns: list[Turn] = []
    for index, text in enumerate(texts):
        sampler, plain_sampler = (x.under(text.prompt.sampling) for x in (drawing, drawing_plainly))
        decoding = Decoding(speculator, text.tokens, new_tokens, stop_ids, sampler)

        def on_step(decoding: Decoding = decoding, before: int = index * new_tokens) -> None:
            done = before + 1 + sum(decoding.steps)
            progress("Drafting and verifying", done, total)

        timed, plain = finish_in_turns(decoding, plain_sampler, on_step)
        own = len(decoding.tokens) - text.prompt_length if sampler.greedy else None
        texts[index] = replace(text, tokens=decoding.tokens, own=own)
        texts += turn_after(texts[index])
        steps.append(decoding.steps)
        plains.append(plain)
        turns += timed if is_timed else ()
    with writing(asked.with_items(texts)) if writing else nullcontext() as writer:
        if writer:
            writer.lay_out(texts)
            writer.write_texts(texts)
        for index, text in enumerate(texts):
            progress("Checking the replies", index, len(texts))
            is_greedy = text.own is not None
            checking = check if is_greedy else LosslessCheck(model)  # for the states alone
            with model.capture(writer.info.layers if writer else (), _appending(writer, index)):
                if is_greedy or writer:
                    label = f"prompt {index + 1}"
                    checking.add(label, text.tokens, text.prompt_length, plains[index])
    speed, has_greedy = Speed.of(turns), len(asked.sampled) < len(asked)
    findings = [*speculator.finite.findings, *(check.findings if has_greedy else ())]
    findings += [_SAMPLED] if asked.sampled else []
    if turns and warm_up.verifier.reruns_target:
        findings.append(_RERUN)
    if turns and speed.speedup is None:
        is_short = len(turns) < FEWEST_TURNS
        cause = "too few steps were timed" if is_short else "the timings vary too much"
        fix = "Use more prompts or a larger --max-new-tokens, on an idle machine."
        findings.append(info("speedup-unclear", f"No speed-up is given, because {cause}.", fix))
    score = Score.of_steps(texts, steps, speculator.drafter.drafts_per_step, *findings)
    return LiveRun(asked.with_items(texts), score, check.passed if has_greedy else None, speed)


_SAMPLED = info(
    "sampled",
    "Sampled text cannot be compared with plain decoding, and the verdict's thresholds come from "
    "greedy runs, which usually accept more.",
    "Give --temperature 0 to judge the config.",
)
_RERUN = info(
    "rollback-by-rerun",
    "This target's recurrent state cannot be taken back alone, so each rejection costs a second "
    "pass. Acceptance is exact; the speed is understated.",
)


def _appending(writer: TraceWriter | None, index: int) -> Callable[[int, Tensor], None]:
    written: Counter[int] = Counter()

    def take(layer: int, states: Tensor) -> None:
        assert writer
        writer.write_states(index, layer, written[layer], states[0])
        written[layer] += states.shape[1]

    return take


@torch.inference_mode()
def finish_in_turns(
    decoding: Decoding, sampler: Sampler, on_step: Callable[[], None]
) -> tuple[list[Turn], list[PlainLogits]]:
    """Plain decoding follows the reply's own tokens, so its logits can be compared as well."""
    if decoding.is_finished:
        return [], []
    model, turns, plain = decoding.model, [], []
    position, cache = len(decoding.tokens) - 1, model.new_cache()
    model.prefill(torch.tensor([decoding.tokens[:position]]), cache)
    while not decoding.is_finished:
        done, seconds = len(decoding.steps), 0.0
        while len(decoding.steps) < done + STEPS_PER_TURN and not decoding.is_finished:
            began = _now(model)
            decoding.step()
            seconds += _now(model) - began
            on_step()
        began = _now(model)
        token = torch.full((1, 1), decoding.tokens[position], device=model.device)
        logits = model.forward(token, cache, position)[0]
        sampler.pick(logits)
        steps = decoding.steps[done:]
        turns.append(Turn(len(steps), sum(steps), seconds, _now(model) - began))
        plain.append(PlainLogits.of(logits[0], position))
        position += 1
    return turns, plain


@torch.inference_mode()
def step_seconds(
    model: TargetModel,
    drafters: Mapping[int, DraftModel],
    text: Sequence[int],
    progress: Progress,
) -> dict[int, float]:
    """By draft count, with 0 for plain decoding. The counts take turns, so all meet the same load.

    A step's time does not depend on what it drafts, so the features are zeros.
    """
    tokens, sampler, cache = list(text), Sampler(GREEDY), model.new_cache()
    model.prefill(torch.tensor([tokens[:-1]]), cache)
    verifier, drafting = Verifier(model, cache), {n: each.live() for n, each in drafters.items()}
    seen = dict.fromkeys(drafting, 0)
    times: dict[int, list[float]] = {count: [] for count in (0, *drafting)}
    for done in range(TIMING_ROUNDS + 1):
        progress("Timing steps", done, TIMING_ROUNDS + 1)
        for count, taken in times.items():
            began = time.perf_counter()
            block: Tensor = torch.tensor(tokens[-1:], device=model.device)
            if count:
                width = drafters[count].fc.in_features
                features = torch.zeros(len(tokens) - 1 - seen[count], width, device=model.device)
                drafts, _ = drafting[count].propose(
                    features, tokens, len(tokens) + count + 2, sampler.pick
                )
                block, seen[count] = torch.cat([block, drafts]), len(tokens) - 1
            tokens.append(int(verifier.verify(block, len(tokens) - 1).argmax(-1)[0]))
            verifier.keep(1)
            taken.append(time.perf_counter() - began)
    return {count: median(taken[1:]) for count, taken in times.items()}


def _now(model: TargetModel) -> float:
    """The time once the device has caught up. Every pass ends on this one."""
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)
    elif model.device.type == "mps":
        torch.mps.synchronize()
    return time.perf_counter()
