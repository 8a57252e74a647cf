"""Small drafters of one recipe, each trained or altered to have one known flaw."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import dflash_forge
from benchmarks.training import train as trainer
from benchmarks.training.planted import BASE, shared_rollouts
from benchmarks.training.questions import questions
from benchmarks.training.rollouts import COUNT, DEFAULT_TARGET
from benchmarks.training.train import Recipe, Rollouts, read_rollouts, train
from dflash_forge.config.dialects import write_zlab
from dflash_forge.config.model import FULL, StatedConfig, resolve
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.trace import Trace
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target

OTHER_TARGET = "HuggingFaceTB/SmolLM2-135M"  # the target before its instruction tuning
WEIGHTS = "model.safetensors"
RATE = 2e-3
MEMORISED, WRITTEN = 16, 96  # replies in the two unsuitable training sets
_trace = partial(dflash_forge.trace, DEFAULT_TARGET)


def kind_of(question: str) -> str:
    if "Python" in question or "function" in question:
        return "code"
    return "maths" if any(map(str.isdigit, question)) else "chat"


@dataclass(frozen=True)
class Workshop:
    """Makes `folder/NAME/` on demand. The fields are all that two sets differ in."""

    folder: Path
    taps: tuple[int, ...]
    mask: int
    block: int
    seed: int
    steps: int
    prompts: slice  # of the questions that follow those trained on
    wrong_taps: tuple[int, ...]
    wrong_mask: int
    short_block: int
    dead_slot: int
    unseen_kind: str

    def __getitem__(self, name: str) -> Path:
        """A drafter, a run of checkpoints, a training set or a trace."""
        path = self.folder / name
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            MAKERS[name](self, path)
        return path

    @property
    def truth(self) -> StatedConfig:
        shape = {"num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 256}
        values = {"target_layer_ids": self.taps, "mask_token_id": self.mask, "rope_theta": 1e4}
        return BASE.replace(layer_types=(FULL,), block_size=self.block, **shape, **values)

    @property
    def held_out(self) -> list[dict[str, str]]:
        unseen = questions(COUNT + self.prompts.stop)[COUNT:][self.prompts]
        return [{"prompt": each, "kind": kind_of(each)} for each in unseen]

    @cached_property
    def rollouts(self) -> Rollouts:
        trace = Trace.open(shared_rollouts(self.folder.parent, DEFAULT_TARGET))
        return read_rollouts(trace, self.taps)

    @cached_property
    def table(self) -> Tensor:
        """The target's embedding, which is also its head."""
        return Target(load_target(DEFAULT_TARGET)).tables()[0]

    def trained(
        self,
        path: Path,
        data: Rollouts | None = None,
        *,
        tables: tuple[Tensor, Tensor] | None = None,
        seed: int = 0,
        share: float = 1.0,  # of the usual steps
        rate: float = RATE,
        resume: str | None = None,
        kept: int = 0,  # checkpoints to keep as `path/step_N`, all before the rate falls
        **changes: Any,
    ) -> Path:
        config, steps = self.truth.replace(**changes), int(share * self.steps)
        along = [steps // 2 * number // kept for number in range(1, kept + 1)]
        folders = {step: path / f"step_{step}" for step in along} or {steps: path}
        train(
            resolve(config),
            data or self.rollouts,
            *(tables or (self.table, self.table)),
            steps=steps,
            seed=self.seed + seed,
            resume=self[resume] / WEIGHTS if resume else None,
            recipe=Recipe(rate=rate, autocast=True),
            checkpoints={step: folder / WEIGHTS for step, folder in folders.items()},
        )
        for folder in folders.values():
            (folder / "config.json").write_text(json.dumps(write_zlab(config)))
        return path

    def altered(
        self, path: Path, source: Path, tensors: dict[str, Tensor] | None = None, **changes: Any
    ) -> None:
        path.mkdir(exist_ok=True)
        weights = load_file(source / WEIGHTS) | (tensors or {})
        save_file({name: each.bfloat16().clone() for name, each in weights.items()}, path / WEIGHTS)
        (path / "config.json").write_text(json.dumps(write_zlab(self.truth.replace(**changes))))

    def rows(self, chosen: slice | list[int]) -> Rollouts:
        return Rollouts(*(each[chosen] for each in vars(self.rollouts).values()))

    def noise(self, like: Tensor, typical: Tensor | slice = slice(None)) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        return torch.randn(like.shape, generator=generator) * like[typical].float().std()


def _questions() -> list[str]:
    """Those of `Workshop.rollouts`, row by row."""
    held_out = [each.texts[0] for each in BUILT_IN_PROMPTS]
    return [each for each in questions(COUNT) if each not in held_out]


def _write_chats(path: Path, replies: list[str]) -> None:
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        for question, reply in zip(_questions(), replies, strict=False)
    ]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def _own_replies(shop: Workshop, path: Path, count: int) -> None:
    data, tokenizer = shop.rows(slice(count)), AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    replies = [row[a:b] for row, a, b in zip(data.tokens, data.starts, data.ends, strict=True)]
    _write_chats(path, tokenizer.batch_decode(replies, skip_special_tokens=True))


def _written_replies(shop: Workshop, path: Path) -> None:
    """Text that people wrote: Python's reference manual."""
    words = " ".join(topics.values()).split()[1000 * shop.seed :]
    _write_chats(path, [" ".join(words[at : at + 60]) for at in range(0, 60 * WRITTEN, 60)])


def _on_written_text(shop: Workshop, path: Path) -> None:
    trace = shop.folder / "written.trace"
    _trace(trace, text=shop["written.jsonl"], layers=shop.taps, force=True)
    shop.trained(path, read_rollouts(Trace.open(trace), shop.taps))


def _without_a_kind(shop: Workshop, path: Path) -> None:
    kinds = enumerate(map(kind_of, _questions()))
    shop.trained(path, shop.rows([row for row, kind in kinds if kind != shop.unseen_kind]))


def _with_more_taps(shop: Workshop, path: Path) -> None:
    """Each repeats its neighbour, so that none is missed; and it is trained for less."""
    taps = tuple(tap + step for tap in shop.taps for step in (0, 1))
    replace(shop, taps=taps).trained(path, share=0.6)


def _with_short_block(shop: Workshop, path: Path) -> None:
    """On as many anchors as the others, which is how trainers count."""
    positions = trainer.POSITIONS_PER_ROLLOUT * shop.short_block // shop.block
    with patch.object(trainer, "POSITIONS_PER_ROLLOUT", positions):
        shop.trained(path, block_size=shop.short_block)


def _under_steep_decay(shop: Workshop, path: Path) -> None:
    def weigh(module: nn.Module, inputs: object, hidden: Tensor) -> None:
        if isinstance(module, DFlashModel):
            weights = torch.exp(-4.0 * torch.arange(hidden.shape[2]))[:, None]
            hidden.register_hook(lambda gradient: gradient * weights.to(gradient))

    with nn.modules.module.register_module_forward_hook(weigh):
        shop.trained(path)


def _fed_noise(shop: Workshop, path: Path) -> None:
    features = shop.rollouts.features.clone()
    slot = features[:, :, shop.dead_slot]
    slot.copy_(shop.noise(slot, shop.rollouts.in_reply))
    shop.trained(path, replace(shop.rollouts, features=features))


def _slot_zeroed(shop: Workshop, path: Path) -> None:
    fc = load_file(shop["sound"] / WEIGHTS)["fc.weight"].clone()
    fc.unflatten(1, (len(shop.taps), -1))[:, shop.dead_slot] = 0
    shop.altered(path, shop["sound"], {"fc.weight": fc})


def _with_noisy_table(shop: Workshop, path: Path, name: str, source: str = "sound") -> None:
    shop.altered(path, shop[source], {name: shop.table + shop.noise(shop.table)})


def _on_random_head(shop: Workshop, path: Path) -> None:
    """A tied head is in no file, so a trainer may leave its own as it was initialised."""
    head = shop.noise(shop.table)
    shop.altered(path, shop.trained(path, tables=(shop.table, head)), {"lm_head.weight": head})


def _on_other_target(shop: Workshop, path: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(OTHER_TARGET, dtype=torch.bfloat16)
    with torch.no_grad():
        batches = shop.rollouts.tokens[:, :-1].split(16)
        states = (model.model(each, output_hidden_states=True).hidden_states for each in batches)
        features = [torch.stack([each[tap + 1] for tap in shop.taps], 2) for each in states]
    table = model.get_input_embeddings().weight.detach()
    shop.trained(path, replace(shop.rollouts, features=torch.cat(features)), tables=(table, table))


MAKERS: dict[str, Callable[[Workshop, Path], object]] = {
    "held-out.trace": lambda s, p: _trace(p, prompts=s.held_out, by="kind", max_new_tokens=64),
    "eight.trace": lambda s, p: _trace(p),
    "sound": lambda s, p: s.trained(p),
    "seed-b": lambda s, p: s.trained(p, seed=1),
    "seed-c": lambda s, p: s.trained(p, seed=2),
    "brief": lambda s, p: s.trained(p, seed=3, share=0.4),
    "more-taps": _with_more_taps,
    "wrong-taps": lambda s, p: s.altered(p, s["sound"], target_layer_ids=s.wrong_taps),
    "wrong-mask": lambda s, p: s.altered(p, s["sound"], mask_token_id=s.wrong_mask),
    "own.jsonl": lambda s, p: _own_replies(s, p, COUNT),
    "few.jsonl": lambda s, p: _own_replies(s, p, MEMORISED),
    "written.jsonl": _written_replies,
    "written": _on_written_text,
    "memorised": lambda s, p: s.trained(p, s.rows(slice(MEMORISED)), share=0.5),
    "one-kind-unseen": _without_a_kind,
    "short-block": _with_short_block,
    "stretched-block": lambda s, p: s.altered(p, s["short-block"]),
    "steep-decay": _under_steep_decay,
    "fed-noise": _fed_noise,
    "slot-zeroed": _slot_zeroed,
    "own-embedding": lambda s, p: _with_noisy_table(s, p, "embed_tokens.weight"),
    "own-head": lambda s, p: _with_noisy_table(s, p, "lm_head.weight"),
    "random-head": _on_random_head,
    "other-target": _on_other_target,
    "rising": lambda s, p: s.trained(p, seed=4, share=0.8, kept=4),
    "flat": lambda s, p: s.trained(p, resume="brief", rate=1e-6, share=0.2, kept=4),
    "falling": lambda s, p: s.trained(p, s.rows(slice(8)), resume="seed-b", share=0.3, kept=4),
    "mask-and-kind": lambda s, p: s.altered(p, s["one-kind-unseen"], mask_token_id=s.wrong_mask),
    "head-and-block": lambda s, p: _with_noisy_table(s, p, "lm_head.weight", "short-block"),
}
