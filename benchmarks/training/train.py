"""Train a drafter under any true config on saved rollouts.

python -m benchmarks.training.train CONFIG ROLLOUTS OUTPUT [--steps N] [--seed N]
"""

from __future__ import annotations

import argparse
import math
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.loader import build_draft_model
from dflash_forge.drafters.model import Vocabulary
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.trace import Trace
from dflash_forge.rules.case import Case
from dflash_forge.targets.cpu import has_native_bfloat16
from dflash_forge.targets.facts import layers_for
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target

ROLLOUTS_PER_STEP = 4
POSITIONS_PER_ROLLOUT = 128  # anchors times block size
LEARNING_RATE = 1e-3
WARM_UP_STEPS = 30
COMMON_TOKENS = 1024
RANDOM_TOKENS = 384
STEPS_BETWEEN_STATES = 500


@dataclass(frozen=True)
class Recipe:
    rate: float = LEARNING_RATE
    scales_taps: bool = True  # to one size; real trainers feed them as they are
    muon: bool = False  # for the matrices, in place of AdamW
    autocast: bool = False  # products in bfloat16, on a CPU that is faster at them
    warm_up_steps: int = WARM_UP_STEPS
    rollouts_per_step: int = ROLLOUTS_PER_STEP


USUAL = Recipe()


@dataclass(frozen=True)
class Rollouts:
    tokens: Tensor  # [rollouts, length]
    starts: Tensor  # where each reply begins
    ends: Tensor
    features: Tensor  # [rollouts, length - 1, taps, hidden]

    @property
    def in_reply(self) -> Tensor:
        positions = torch.arange(self.features.shape[1])
        return (positions >= self.starts[:, None]) & (positions < self.ends[:, None] - 1)


def read_rollouts(trace: Trace, layers: Sequence[int]) -> Rollouts:
    """All but the replies to smoke's own prompts, which are never trained on."""
    held_out = [prompt.messages for prompt in BUILT_IN_PROMPTS]
    kept = [i for i, prompt in enumerate(trace.texts.prompts) if prompt.messages not in held_out]
    rollouts = [trace.texts[index] for index in kept]
    features = pad_sequence([trace.features(index, layers) for index in kept], batch_first=True)
    return Rollouts(
        pad_sequence([torch.tensor(rollout.tokens) for rollout in rollouts], batch_first=True),
        torch.tensor([rollout.prompt_length for rollout in rollouts]),
        torch.tensor([len(rollout.tokens) for rollout in rollouts]),
        features.unflatten(2, (len(layers), -1)),
    )


def train(
    spec: ResolvedConfig,
    data: Rollouts,
    embedding: Tensor,
    head: Tensor,
    *,
    steps: int,
    seed: int,
    resume: Path | None = None,
    recipe: Recipe = USUAL,
    checkpoints: Mapping[int, Path] = {},  # by step
    state: Path | None = None,  # kept along the way, so that a run that is cut off goes on
) -> DFlashModel:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    drafter = build_draft_model(spec, Vocabulary(embedding.float(), head.float()))
    for module in drafter.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)
    # Deep layers are far larger than shallow ones, and would drown them early in training.
    scale = data.features[:64][data.in_reply[:64]].float().square().mean((0, 2)).rsqrt()
    if not recipe.scales_taps:
        scale = torch.ones_like(scale)
    columns = scale.repeat_interleave(data.features.shape[-1])
    if resume:
        drafter.load_state_dict(load_file(resume))
        drafter.fc.weight.data /= columns
    counts = data.tokens[:, 1:][data.in_reply].bincount(minlength=len(head))
    common = counts.argsort(descending=True, stable=True)[:COMMON_TOKENS]
    usable = data.in_reply.any(1).nonzero()[:, 0].tolist()
    optimizers = _optimizers(drafter, recipe)
    recent, autocast = 0.0, recipe.autocast and has_native_bfloat16()
    done = _restore(state, [drafter, *optimizers], rng) if state and state.exists() else 0
    if not done and 0 in checkpoints:
        _save(drafter, columns, checkpoints[0])
    for step in range(done + 1, steps + 1):
        rows = rng.sample(usable, recipe.rollouts_per_step)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = _loss(drafter, data, rows, scale, common)
        loss.backward()
        nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        rate = recipe.rate * _share_of_rate(step - 1, steps, recipe.warm_up_steps)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        if step in checkpoints:
            _save(drafter, columns, checkpoints[step])
        if state and step % STEPS_BETWEEN_STATES == 0:
            _keep(state, [drafter, *optimizers], rng, step)
        recent += loss.item()
        if step % 100 == 0:
            print(f"step {step}: loss {recent / 100:.3f}, {time.process_time():.0f} s", flush=True)
            recent = 0.0
    drafter.fc.weight.data *= columns
    return drafter.requires_grad_(False)


def _save(drafter: DFlashModel, columns: Tensor, path: Path) -> None:
    weights = drafter.state_dict() | {"fc.weight": drafter.fc.weight.data * columns}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({k: v.bfloat16() for k, v in weights.items()}, path, metadata={"format": "pt"})


def _keep(path: Path, parts: Sequence[Any], rng: random.Random, step: int) -> None:
    states = [part.state_dict() for part in parts]
    torch.save((step, states, rng.getstate(), torch.get_rng_state()), path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def _restore(path: Path, parts: Sequence[Any], rng: random.Random) -> int:
    """Returns the steps that are done."""
    step, states, own_random, torch_random = torch.load(path, weights_only=True)
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    rng.setstate(own_random)
    torch.set_rng_state(torch_random)
    return int(step)


def _optimizers(drafter: DFlashModel, recipe: Recipe) -> list[torch.optim.Optimizer]:
    matrices = [each for each in drafter.parameters() if recipe.muon and each.dim() == 2]
    others = [each for each in drafter.parameters() if not (recipe.muon and each.dim() == 2)]
    adam = torch.optim.AdamW(others, recipe.rate, (0.9, 0.95), fused=True)
    if not matrices:
        return [adam]
    return [adam, torch.optim.Muon(matrices, recipe.rate, adjust_lr_fn="match_rms_adamw")]


def _share_of_rate(step: int, steps: int, warm_up_steps: int) -> float:
    """Warm up, hold, then fall to zero over the second half."""
    return min((step + 1) / warm_up_steps, 1.0, 2 * (1 - step / steps))


def _loss(
    drafter: DFlashModel, data: Rollouts, rows: list[int], scale: Tensor, common: Tensor
) -> Tensor:
    tokens, ends = data.tokens[rows], data.ends[rows]
    count = min(
        math.ceil(POSITIONS_PER_ROLLOUT / drafter.config.block_size), data.features.shape[1]
    )
    anchors = (data.in_reply[rows] + 1e-9).multinomial(count)
    features = (data.features[rows, : anchors.max()].float() * scale[:, None]).flatten(2)
    context = drafter.context(drafter.fc(features))
    hidden = drafter(context, drafter.blocks(tokens.gather(1, anchors)), anchors)

    offsets = torch.arange(hidden.shape[2])
    positions = anchors[:, :, None] + 1 + offsets
    labels = tokens.gather(1, positions.flatten(1).clamp(max=tokens.shape[1] - 1)).flatten()
    weights = torch.exp(-2 * offsets / drafter.config.block_size) * (
        positions < ends[:, None, None]
    )
    # The full head would cost five times the drafter. Random rows keep the rare tokens down.
    rare = torch.randint(len(drafter.head), (RANDOM_TOKENS,))
    vocabulary, index = torch.cat([labels, common, rare]).unique(return_inverse=True)
    previous = tokens.gather(1, (positions - 1).flatten(1).clamp(max=tokens.shape[1] - 1))
    logits = drafter.draft_logits(hidden, previous.view_as(positions), vocabulary).flatten(0, 2)
    losses = F.cross_entropy(logits, index[: len(labels)], reduction="none")
    return (losses * weights.flatten()).sum() / weights.sum()


def train_to_file(
    spec: ResolvedConfig,
    rollouts: Path,
    output: Path,
    *,
    steps: int,
    seed: int,
    raw_last: bool,
    resume: Path | None = None,
    recipe: Recipe = USUAL,
    save_every: int = 0,
) -> None:
    trace = Trace.open(rollouts)
    files = Target(load_target(trace.target))
    trace.require_target(files)
    taps, depth = spec.target_layer_ids, files.facts.num_hidden_layers
    data = read_rollouts(trace, layers_for(taps, depth, raw_last=raw_last))
    along = range(save_every, steps, save_every) if save_every else ()
    paths = {step: output.with_name(f"step_{step}.safetensors") for step in along}
    options = {"resume": resume, "recipe": recipe, "checkpoints": paths | {steps: output}}
    train(spec, data, *files.tables(), steps=steps, seed=seed, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("rollouts", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--raw-last", action="store_true", help="tap the last layer before the norm"
    )
    parser.add_argument("--resume", type=Path, help="weights to go on from")
    parser.add_argument("--save-every", type=int, default=0, help="steps between checkpoints")
    options = parser.parse_args()
    spec = Case.open(options.config).resolved
    train_to_file(
        spec,
        options.rollouts,
        options.output,
        steps=options.steps,
        seed=options.seed,
        raw_last=options.raw_last,
        resume=options.resume,
        save_every=options.save_every,
    )


if __name__ == "__main__":
    main()
