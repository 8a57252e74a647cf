"""A tiny target that recites a cycle of tokens, and drafters that learn it in seconds."""

from functools import cache

import torch
import transformers as hf
from torch.nn import functional as F

from dflash_forge.drafters.loader import build_draft_model
from dflash_forge.drafters.model import Vocabulary
from tests.support.models import CHAINED, DFLASH2, HIDDEN, SPEC, VOCABULARY
from tests.support.targets import save_target

DEPTH, TAPS, MASK = 6, (1, 4), VOCABULARY - 1
TRUTH = SPEC.replace(
    num_hidden_layers=1,
    layer_types=("full_attention",),
    num_target_layers=DEPTH,
    target_layer_ids=TAPS,
    mask_token_id=MASK,
    block_size=8,
    rope_theta=10_000.0,
    max_position_embeddings=512,
)
# How each differs from TRUTH, so that infer-config's conventions are right for it.
VARIANTS = {
    "dflash": {},
    "dflash2": DFLASH2
    | {"layer_types": ("sliding_attention",), "sliding_window": 2048, "is_causal": False},
    "dspark": CHAINED["vanilla"] | {"block_size": 7},
}
TEMPLATE = "Answer this: {{ messages[-1].content[:12] }}"


@cache
def reciting_target():
    """It goes round the cycle from any token. Each layer holds the token in a code of its own."""
    torch.manual_seed(0)
    cycle = torch.randperm(MASK)
    config = hf.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=48,
        num_hidden_layers=DEPTH,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        initializer_range=0.3,
        max_position_embeddings=512,
        rms_norm_eps=1e-5,
        tie_word_embeddings=False,
    )
    model = hf.Qwen3ForCausalLM(config).eval().requires_grad_(False)
    for depth, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.mul_(2.0**depth)
    head = model.lm_head.weight.zero_()
    head[cycle.roll(-1)] = model.model(cycle[None]).last_hidden_state[0]
    return model, cycle


def save_reciting_target(folder, stops=False):
    """With `stops`, a token of the cycle ends the reply."""
    model, cycle = reciting_target()
    save_target(model, folder)
    if stops:
        hf.GenerationConfig(eos_token_id=int(cycle[0])).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def trained_drafter(mask_row=None, wrong_with=None, **changes):
    """Its anchors are noise in training, so it can draft only from the right taps.

    `wrong_with` are config values under which it learns to fail, where it would hardly notice them.
    """
    model, cycle = reciting_target()
    torch.manual_seed(1)
    tables = model.get_input_embeddings().weight, model.lm_head.weight
    drafter = build_draft_model(TRUTH.replace(**changes), Vocabulary(*tables, mask_row=mask_row))
    readings = [drafter]
    if wrong_with:
        readings.append(build_draft_model(drafter.config.replace(**wrong_with), drafter.vocabulary))
        readings[1].load_state_dict(drafter.state_dict(keep_vars=True), assign=True)
    states = model(torch.arange(VOCABULARY)[None], output_hidden_states=True).hidden_states
    features = torch.cat([states[tap + 1][0] for tap in drafter.config.target_layer_ids], dim=-1)
    scale = features.std(0)  # or the deeper tap would drown the other
    features /= scale
    optimizer = torch.optim.Adam(drafter.parameters(), 1e-2)
    rows, prompt, reply, ahead = 12, 24, 104, 1 + torch.arange(drafter.drafts_per_step)
    for _ in range(400):
        recited = cycle[(torch.randint(MASK, (rows, 1)) + torch.arange(reply)) % MASK]
        tokens = torch.cat([torch.randint(MASK, (rows, prompt)), recited], dim=1)
        anchors = torch.randint(prompt + 1, prompt + reply - len(ahead), (rows, 4))
        blocks = drafter.blocks(torch.randint(MASK, anchors.shape))
        places = (anchors[..., None] + ahead).flatten(1)
        truth, previous = tokens.gather(1, places).flatten(), tokens.gather(1, places - 1)
        optimizer.zero_grad()
        for error, each in enumerate(readings):
            hidden = each(each.context(each.fc(features[tokens])), blocks, anchors)
            logits = each.draft_logits(hidden, previous.view(hidden.shape[:-1]))
            F.cross_entropy(logits.flatten(0, 2), truth if not error else truth * 0).backward()
        optimizer.step()
    drafter.requires_grad_(False).fc.weight.div_(scale)
    return drafter
