"""Small random targets of each family, and a small drafter trained on one."""

import json

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn import functional as F

from dflash_forge.config.dialects import write_zlab
from dflash_forge.drafters.loader import build_draft_model
from dflash_forge.drafters.model import Vocabulary
from tests.support.models import DEPTH, HIDDEN, SPEC, VOCABULARY

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,  # wide, so that the text varies and depends on its past
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
HYBRID = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}

FAMILIES = {
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**SIZES)),
    "qwen3-moe": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**SIZES, **_EXPERTS)),
    "qwen3.5": lambda: hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**SIZES, **HYBRID)),
    "qwen3.5-multimodal": lambda: hf.Qwen3_5ForConditionalGeneration(
        hf.Qwen3_5Config(
            text_config={**SIZES, **HYBRID},
            vision_config={**_VISION, "out_hidden_size": HIDDEN},
            tie_word_embeddings=False,
        )
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"tie_word_embeddings": True})),
    "gemma3": lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**SIZES, **SLIDING)),
    "gemma3-multimodal": lambda: hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(
            text_config={**SIZES, **SLIDING},
            vision_config={**_SIGLIP, "num_attention_heads": 2},
            tie_word_embeddings=False,
        )
    ),
    "gpt-oss": lambda: hf.GptOssForCausalLM(
        hf.GptOssConfig(**SIZES, **SLIDING, num_local_experts=4, num_experts_per_tok=2)
    ),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.content[-14:] }} {% endfor %}"
    "{% if enable_thinking %}think{% endif %}>"
)


def random_target(family="qwen3", seed=0):
    torch.manual_seed(seed)
    model = FAMILIES[family]().eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a recurrent state that forgets at once would hide its faults
            parameter.fill_(-4.0)
    return model


def save_target(model, folder, **options):
    """With a tokenizer of single characters."""
    model.save_pretrained(folder, **options)
    letters = {chr(code): code - 32 for code in range(32, 127)}
    core = Tokenizer(models.WordLevel({**letters, "<unk>": 95}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    core.add_special_tokens(["<unk>"])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder


def save_drafter(drafter, folder, **tensors):
    folder.mkdir(exist_ok=True)
    save_file({**drafter.state_dict(), **tensors}, folder / "model.safetensors")
    save_config(drafter.config, folder / "config.json")
    return folder


def save_config(spec, path, **changes):
    path.write_text(json.dumps(write_zlab(spec.replace(**changes).as_stated())))
    return path


def plain_text(model, prompt, new_tokens):
    """transformers' own greedy decoding."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False
    )
    return output[0].tolist()


def fitted_drafter(model, texts, steps, seed=0, taught=None, **changes):
    """A drafter that has partly learnt these texts, which are of one length, by heart.

    With `taught`, only so many drafts of a block count in the loss.
    """
    torch.manual_seed(seed)
    vocabulary = Vocabulary(
        model.get_input_embeddings().weight, model.get_output_embeddings().weight
    )
    drafter, tokens = build_draft_model(SPEC.replace(**changes), vocabulary), torch.tensor(texts)
    states = model(tokens, output_hidden_states=True).hidden_states
    features = torch.cat([states[tap + 1] for tap in drafter.config.target_layer_ids], dim=-1)
    ahead = 1 + torch.arange(drafter.drafts_per_step)
    optimizer = torch.optim.Adam(drafter.parameters(), 1e-2)
    for _ in range(steps):
        anchors = torch.randint(8, tokens.shape[1] - len(ahead), (len(texts), 12))
        blocks = drafter.blocks(tokens.gather(1, anchors))
        hidden = drafter(drafter.context(drafter.fc(features)), blocks, anchors)
        previous = tokens.gather(1, (anchors[..., None] + ahead - 1).flatten(1))
        logits = drafter.draft_logits(hidden, previous.view(hidden.shape[:-1]))
        truth = tokens.gather(1, (anchors[..., None] + ahead).flatten(1))
        optimizer.zero_grad()
        logits, truth = logits[:, :, :taught], truth.view(hidden.shape[:-1])[:, :, :taught]
        F.cross_entropy(logits.flatten(0, 2), truth.flatten()).backward()
        optimizer.step()
    return drafter.requires_grad_(False)
