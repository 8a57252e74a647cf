"""Drafters with a known, unconventional truth, for testing `recover` and `smoke`.

python -m benchmarks.training.planted FOLDER [NAME ...]
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path

from benchmarks.training.questions import openings, questions
from benchmarks.training.rollouts import COUNT, DEFAULT_TARGET, write_rollouts
from benchmarks.training.train import Recipe, train_to_file
from dflash_forge.config.model import FULL, SLIDING, StatedConfig, resolve
from dflash_forge.drafters.registry import TABLE
from dflash_forge.targets.load import load_target

STEPS, LONGER = 600, 1200
SECOND_TARGET = "distilbert/distilgpt2"
SECOND_COUNT = 256

BASE = TABLE.stated(
    variant="dflash",
    hidden_size=576,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=64,
    intermediate_size=768,
    rms_norm_eps=1e-5,
    max_position_embeddings=32768,
    layer_types=(FULL, FULL),
)
DFLASH2 = {
    "variant": "dflash2",
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 8,
    "selector_top_k": 16,
}


@dataclass(frozen=True)
class Planted:
    truth: StatedConfig
    target: str = DEFAULT_TARGET
    raw_last: bool = False  # the last layer is tapped before the target's final norm
    steps: int = STEPS
    save_every: int = 0  # steps between the checkpoints that are kept


def _truth(
    taps: tuple[int, ...], mask: int, theta: float, block: int, **rest: object
) -> StatedConfig:
    fields = {"target_layer_ids": taps, "mask_token_id": mask, "rope_theta": theta, **rest}
    return BASE.replace(block_size=block, **fields)  # type: ignore[arg-type]


# The method and its bars were settled on these. fresh.py has those that they were not.
PLANTED = {
    "a": Planted(_truth((3, 8, 22), 27182, 5e5, 7, layer_types=(SLIDING, FULL), sliding_window=16)),
    "b": Planted(
        _truth(
            (0, 6, 13, 17, 26),
            11,
            1e4,
            10,
            num_attention_heads=4,
            num_key_value_heads=1,
            head_dim=128,
        ),
        save_every=STEPS // 5,
    ),
    "c": Planted(
        _truth(
            (7, 11, 19, 29), 4, 1e7, 5, num_attention_heads=12, num_key_value_heads=4, head_dim=32
        ),
        raw_last=True,
    ),
    "d": Planted(
        _truth(
            (2, 5, 12, 18, 21, 27), 45678, 1e6, 12, layer_types=(FULL, SLIDING), sliding_window=32
        )
    ),
    "e": Planted(
        _truth((0, 3, 4), 12345, 1e5, 8, hidden_size=768, intermediate_size=512),
        target=SECOND_TARGET,
    ),
    # More for smoke's verdicts and the block size.
    "f": Planted(_truth((1, 14, 27), 13, 1e6, 16), steps=LONGER),
    "g": Planted(_truth((4, 12, 20, 28), 9, 1e4, 8, is_causal=True), steps=LONGER),
    "h": Planted(
        _truth((5, 15, 25), 40000, 1e7, 8, layer_types=(SLIDING, SLIDING), sliding_window=48),
        steps=LONGER,
    ),
    "i": Planted(_truth((2, 10, 18, 26), 7, 5e5, 8, vocab_size=49152, **DFLASH2), steps=LONGER),
    "j": Planted(_truth((6, 16, 23, 28), 16, 2.5e4, 6), steps=LONGER),
}


def one_layer(target: str, taps: tuple[int, ...], **rest: object) -> StatedConfig:
    """A drafter for any target that is quick to train."""
    facts = load_target(target)
    sizes = {"hidden_size": facts.hidden_size, "vocab_size": facts.vocab_size}
    layer = {"num_hidden_layers": 1, "layer_types": (FULL,), "num_attention_heads": 4}
    return _truth(taps, 11, 1e5, 8, **sizes, **layer, **rest)


def shared_rollouts(folder: Path, target: str) -> Path:
    path = folder / f"rollouts-{target.rpartition('/')[2]}.safetensors"
    if not path.exists():
        texts = openings(SECOND_COUNT) if target == SECOND_TARGET else questions(COUNT)
        write_rollouts(path, target, texts)
    return path


def plant(folder: Path, name: str) -> Path:
    """The weights of one planted drafter, trained now unless `folder` already holds them."""
    planted, weights = PLANTED[name], folder / name / "model.safetensors"
    if not weights.exists():
        rollouts = shared_rollouts(folder, planted.target)
        seed = list(PLANTED).index(name) + 1
        train_to_file(
            resolve(planted.truth),
            rollouts,
            weights,
            steps=planted.steps,
            seed=seed,
            raw_last=planted.raw_last,
            recipe=Recipe(autocast=True),
            save_every=planted.save_every,
        )
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(PLANTED))
    options = parser.parse_args()
    for name in options.names:
        print(plant(options.folder, name))


if __name__ == "__main__":
    main()
