"""A short training run through SpecForge's own model, loss, optimizer and save code."""

from __future__ import annotations

import random
import time
from pathlib import Path
from typing import Any

import torch
from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
from specforge.algorithms.dflash.providers import resume_contract
from specforge.modeling.draft.dflash import DFlashDraftModel
from specforge.optimizer import BF16Optimizer
from specforge.training.backend import FSDPTrainingBackend, ParallelConfig
from specforge.training.controller import TrainerController, TrainerCore
from specforge.training.strategies.base import DFlashTrainStrategy
from torch import Tensor, nn
from transformers import Qwen3Config

from benchmarks.training.train import COMMON_TOKENS, RANDOM_TOKENS, ROLLOUTS_PER_STEP, Rollouts
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.drafters.loader import load_draft_model
from dflash_forge.drafters.reading import Reading
from dflash_forge.rules.case import Case

TAPS, MASK, BLOCK = (4, 9, 20), 13, 5  # none of them is what convention gives
TRUTH = {"target_layer_ids": TAPS, "mask_token_id": MASK, "block_size": BLOCK}
ANCHORS = 20


def new_model(embedding: Tensor, head: Tensor) -> Any:
    """SpecForge's training wrapper around a fresh drafter for SmolLM2-135M."""
    settings: dict[str, Any] = {
        "hidden_size": 576,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "intermediate_size": 576,
        "vocab_size": len(head),
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e5,
        "num_target_layers": 30,
        "block_size": BLOCK,
        "dflash_config": {"target_layer_ids": list(TAPS), "mask_token_id": MASK},
        "attn_implementation": "sdpa",
    }
    model = OnlineDFlashModel(
        DFlashDraftModel(Qwen3Config(**settings)),
        nn.Linear(1, 1, bias=False),
        nn.Embedding(1, 1),
        mask_token_id=MASK,
        block_size=BLOCK,
        attention_backend="sdpa",
        num_anchors=ANCHORS,
        loss_decay_gamma=3.0,
        objective_chunk_blocks=0,
    )
    _use_tables(model, embedding, head, MASK)
    return model


def _use_tables(model: Any, embedding: Tensor, head: Tensor, mask: int) -> None:
    model.embed_tokens.weight = nn.Parameter(embedding, requires_grad=False)
    model.lm_head.weight = nn.Parameter(head, requires_grad=False)
    model.mask_token_id = mask


def batch(data: Rollouts, rows: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, target states and the loss mask, as SpecForge takes them."""
    length = int(data.ends[rows].max()) - 1
    states = data.features[rows, :length].float().flatten(2)
    return data.tokens[rows, :length], states, data.in_reply[rows, :length].float()


def train(data: Rollouts, embedding: Tensor, head: Tensor, folder: Path, steps: int) -> None:
    """Leaves `folder`/run-latest, as `specforge train` does."""
    torch.manual_seed(0)
    rng, model = random.Random(0), new_model(embedding, head)
    backend = FSDPTrainingBackend(
        ParallelConfig(),
        optimizer_factory=lambda drafter: BF16Optimizer(
            drafter, lr=1.5e-3, total_steps=steps, warmup_ratio=0.05
        ),
    )
    backend.prepare_model(model, wrap=False, optimizer_target=model.draft_model)
    counts = data.tokens[:, 1:][data.in_reply].bincount(minlength=len(head))
    common = counts.argsort(descending=True, stable=True)[:COMMON_TOKENS]
    usable = (data.in_reply.sum(1) > 1).nonzero()[:, 0].tolist()
    for step in range(1, steps + 1):
        tokens, states, in_reply = batch(data, rng.sample(usable, ROLLOUTS_PER_STEP))
        # The whole head would cost five times the drafter, so each step sees a part of it.
        rare = torch.randint(len(head), (RANDOM_TOKENS,))
        wanted = torch.cat([tokens.flatten(), common, rare, torch.tensor([MASK])])
        rows, index = wanted.unique(return_inverse=True)
        _use_tables(model, embedding[rows], head[rows], int(index[-1]))
        loss = model(index[: tokens.numel()].view_as(tokens), states, in_reply)[0]
        backend.backward(loss)
        backend.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}, {time.process_time():.0f} s", flush=True)
    _use_tables(model, embedding, head, MASK)
    model.draft_model.bfloat16()  # as it is on a GPU; on a CPU float32 trains faster
    TrainerController(
        TrainerCore(DFlashTrainStrategy(model), backend),
        run_id="run",
        output_dir=str(folder),
        checkpoint_extra=resume_contract(None, model.draft_model, model),
    ).save_checkpoint(steps)


@torch.no_grad()
def draft_logits(
    checkpoint: Path, exported: Path, data: Rollouts, embedding: Tensor, head: Tensor
) -> tuple[Tensor, Tensor]:
    """SpecForge's from its own checkpoint, and ours from the export, for the same blocks."""
    model = new_model(embedding, head).eval()
    model.draft_model.load_state_dict(torch.load(checkpoint, weights_only=True)["draft_state_dict"])
    tokens, states, in_reply = batch(data, list(range(8)))
    anchors, is_real, hidden = model._forward_draft_blocks(tokens, states, in_reply)
    theirs = model.lm_head(hidden.unflatten(1, (-1, BLOCK))[is_real][:, 1:])

    spec = Case.open(exported).resolved
    drafter = load_draft_model(Reading(open_checkpoint(exported), spec), lambda: (embedding, head))
    context = drafter.context(drafter.fc(states))
    hidden = drafter(context, drafter.blocks(tokens.gather(1, anchors)), anchors)
    return theirs, drafter.logits(hidden[is_real])
