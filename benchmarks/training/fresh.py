"""Briefly trained drafters, chosen after the reading of taps and its bars were fixed.

To keep the test fair, replace any that the method is tuned on.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import dflash_forge
from benchmarks.training.hybrid import write_hybrid
from benchmarks.training.planted import DFLASH2, one_layer, shared_rollouts
from benchmarks.training.rollouts import DEFAULT_TARGET
from benchmarks.training.train import Recipe, train_to_file
from dflash_forge.config.model import resolve
from dflash_forge.measure.trace import Trace

LARGER, HYBRID = "HuggingFaceTB/SmolLM2-360M-Instruct", "hybrid"
TEXTS = 64  # of the shared rollouts, which the other targets read
GROUP = 32
SCALED, RAW = Recipe(autocast=True), Recipe(scales_taps=False, autocast=True)
MUON = Recipe(rate=4e-3, scales_taps=False, muon=True, autocast=True)
SLOW = Recipe(rate=2e-4, scales_taps=False, autocast=True)


@dataclass(frozen=True)
class Fresh:
    taps: tuple[int, ...]
    recipe: Recipe
    target: str = DEFAULT_TARGET
    steps: int = 150
    raw_last: bool = False
    four_bits: bool = False  # fc is stored as packed integers
    fields: dict[str, Any] = field(default_factory=dict)


FRESH = {
    "raw-adjacent": Fresh((0, 6, 7, 16, 28), RAW),
    "scaled-normed": Fresh((2, 13, 24, 29), SCALED),
    "muon": Fresh((5, 17, 25), MUON),
    "low-rate": Fresh((3, 12, 19, 25), SLOW, steps=500),
    "dflash2-raw-last": Fresh((9, 14, 23, 29), RAW, raw_last=True, fields=DFLASH2),
    "360m-scaled": Fresh((0, 12, 22, 31), SCALED, LARGER),
    "360m-4-bit": Fresh((3, 18, 19, 27), RAW, LARGER, four_bits=True),
    "hybrid-raw": Fresh((0, 3, 4, 8, 11), RAW, HYBRID, steps=300),
    "hybrid-muon": Fresh((2, 6, 9), MUON, HYBRID, steps=300),
}


def plant_fresh(folder: Path, name: str) -> tuple[Path, str]:
    """Its weights and its target, made now unless `folder` already holds them."""
    fresh, weights = FRESH[name], folder / name / "model.safetensors"
    target = str(folder / HYBRID) if fresh.target == HYBRID else fresh.target
    if weights.exists():
        return weights, target
    rollouts = _rollouts(folder, target)
    truth = one_layer(target, fresh.taps, intermediate_size=256, **fresh.fields)
    train_to_file(
        resolve(truth),
        rollouts,
        weights,
        steps=fresh.steps,
        seed=100 + list(FRESH).index(name),
        raw_last=fresh.raw_last,
        recipe=fresh.recipe,
    )
    if fresh.four_bits:
        pack_fc(weights)
    return weights, target


def _rollouts(folder: Path, target: str) -> Path:
    """Other targets read the shared rollouts, which is far quicker than writing their own."""
    shared = Trace.open(shared_rollouts(folder, DEFAULT_TARGET))
    path = folder / f"rollouts-{Path(target).name}.safetensors"
    if path.exists():
        return path
    if target != LARGER:
        write_hybrid(Path(target), shared)
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    replies = [
        tokenizer.decode(x.reply, skip_special_tokens=True) for x in shared.texts.items[:TEXTS]
    ]
    text = [
        {"messages": [*prompt.messages, {"role": "assistant", "content": reply}]}
        for prompt, reply in zip(shared.texts.prompts, replies, strict=False)
    ]
    dflash_forge.trace(target, path, text=text, dtype="bfloat16" if target == LARGER else None)
    return path


def pack_fc(path: Path) -> None:
    """Rounded to the nearest, in compressed-tensors' layout."""
    tensors = load_file(path)
    weight = tensors.pop("fc.weight").float()
    groups = weight.unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True) / 7
    codes = (groups / scales).round().flatten(1).unflatten(1, (-1, 8)).long() + 8
    tensors["fc.weight_packed"] = (codes << 4 * torch.arange(8)).sum(-1).int()
    tensors["fc.weight_scale"] = scales[..., 0].bfloat16()
    tensors["fc.weight_shape"] = torch.tensor(weight.shape)
    save_file({name: value.clone() for name, value in tensors.items()}, path)
