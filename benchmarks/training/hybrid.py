"""A small model with Qwen3.5's mix of linear and full attention, briefly trained on rollouts."""

from __future__ import annotations

import random
from pathlib import Path

import torch
import transformers as hf
from torch.nn import functional as F

from dflash_forge.measure.trace import Trace

HIDDEN, DEPTH, STEPS = 192, 12, 80
TEXTS_PER_STEP, TOKENS = 4, 64


def write_hybrid(folder: Path, rollouts: Trace) -> None:
    """It takes the tokenizer of the model that wrote the rollouts."""
    tokenizer = hf.AutoTokenizer.from_pretrained(rollouts.target)
    config = hf.Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=HIDDEN,
        intermediate_size=2 * HIDDEN,
        num_hidden_layers=DEPTH,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (DEPTH // 4),
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=48,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model, rng = hf.Qwen3_5ForCausalLM(config), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    texts = [text.tokens[-TOKENS:] for text in rollouts.texts if len(text.reply) >= TOKENS]
    used = torch.tensor(texts).unique()  # the whole head would cost more than the model
    for _ in range(STEPS):
        tokens = torch.tensor(rng.sample(texts, TEXTS_PER_STEP))
        states = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        logits = states.flatten(0, 1) @ model.lm_head.weight[used].T
        F.cross_entropy(logits, torch.searchsorted(used, tokens[:, 1:].flatten())).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
