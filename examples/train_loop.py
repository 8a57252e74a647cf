"""A plain training loop that logs the acceptance length. Needs z-lab's `dflash` package.

    python examples/train_loop.py TARGET CONFIG PROMPTS [--steps N] [--every N]

PROMPTS has one on each line. The drafter learns the target's replies to them, and is evaluated on
dflash-forge's built-in prompts. Its layers must be of full attention.
"""

import argparse
import logging
import random
from pathlib import Path

import torch
from dflash.model import DFlashDraftModel
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

import dflash_forge

BATCH, ANCHORS, NEW_TOKENS = 8, 6, 64
logger = logging.getLogger("train")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("target", "config", "prompts"):
        parser.add_argument(name)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--every", type=int, default=50)
    options = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    logger.setLevel(logging.INFO)

    tokenizer = AutoTokenizer.from_pretrained(options.target, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)  # it is masked
    target = AutoModelForCausalLM.from_pretrained(options.target, device_map="auto")
    config = Qwen3Config.from_json_file(options.config)
    drafter = DFlashDraftModel(config).to(target.device)
    optimizer = torch.optim.AdamW(drafter.parameters(), lr=1e-3)
    prompts = Path(options.prompts).read_text().splitlines()
    samples = list(replies(target.requires_grad_(False), tokenizer, prompts, drafter))

    evaluator = dflash_forge.Evaluator(target, tokenizer)
    evaluator.score(drafter, config)  # from here, fc's change shows at once which taps are fed
    for step in range(1, options.steps + 1):
        with torch.autocast(target.device.type, torch.bfloat16):
            batch = random.choices(samples, k=BATCH)
            loss = sum(block_loss(drafter, target, *each) for each in batch) / BATCH
        loss.backward()
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % options.every == 0:
            length = evaluator.score(drafter, config).acceptance_length
            logger.info("step %d: loss %.2f, acceptance length %.2f", step, loss.item(), length)


def replies(target, tokenizer, prompts, drafter):
    """Each conversation's tokens, the states at the taps, and where its reply begins."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    asked = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(target.device)
    answered = target.generate(**asked, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
    for row, start in zip(answered, asked.attention_mask.sum(1).tolist(), strict=True):
        tokens = row[-start - NEW_TOKENS :]
        states = target(tokens[None], output_hidden_states=True, logits_to_keep=1).hidden_states
        # hidden_states[0] is the embedding, so layer k is at k + 1.
        yield tokens, torch.cat([states[k + 1] for k in drafter.target_layer_ids], -1), start


def block_loss(drafter, target, tokens, states, start):
    """Each block holds its anchor and masks, and sees itself and the states before its anchor."""
    size, context = drafter.block_size, torch.arange(len(tokens), device=tokens.device)
    anchors = context[random.sample(range(start, len(tokens) - size), ANCHORS)]
    anchor_of = anchors.repeat_interleave(size)
    places = anchor_of + context[:size].repeat(ANCHORS)
    is_masked = places > anchor_of
    sees = torch.cat([context < anchor_of[:, None], anchor_of == anchor_of[:, None]], 1)
    block = torch.where(is_masked, drafter.mask_token_id, tokens[places])
    hidden = drafter(
        position_ids=torch.cat([context, places])[None],
        attention_mask=sees[None, None],
        noise_embedding=target.get_input_embeddings()(block)[None],
        target_hidden=states,
    )
    logits = target.get_output_embeddings()(hidden[0, is_masked])
    return F.cross_entropy(logits, tokens[places[is_masked]])


if __name__ == "__main__":
    main()
