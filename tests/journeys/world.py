"""A tiny target, a drafter that works with it, and a vLLM stand-in that decodes with them."""

import json
import shlex
from pathlib import Path

import torch
import transformers as hf
from torch.nn import functional as F

from dflash_forge import smoke
from dflash_forge.layers.decoder import Vocabulary
from dflash_forge.runtime.weights import build_drafter
from tests.support.engine_servers import Vllm
from tests.support.models import HIDDEN, SPEC, VOCABULARY
from tests.support.targets import save_drafter, save_target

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
TEMPLATE = "Answer this: {{ messages[-1].content[:12] }}"


def build_pair(folder):
    torch.manual_seed(0)
    cycle = torch.randperm(MASK)
    model = _reciting_target(cycle)
    target = save_target(model, folder / "target")
    (target / "chat_template.jinja").write_text(TEMPLATE)
    return target, save_drafter(_trained_drafter(model, cycle), folder / "drafter")


def _reciting_target(cycle):
    """It goes round `cycle` from any token, and each layer holds the token in a code of its own."""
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
    return model


def _trained_drafter(model, cycle):
    """Its anchors are noise in training, so it can draft only from the right taps."""
    vocabulary = Vocabulary(model.get_input_embeddings().weight, model.lm_head.weight)
    drafter = build_drafter(TRUTH, vocabulary)
    states = model(torch.arange(VOCABULARY)[None], output_hidden_states=True).hidden_states
    features = torch.cat([states[tap + 1][0] for tap in TAPS], dim=-1)
    scale = features.std(0)  # or the deeper tap would drown the other
    features /= scale
    optimizer = torch.optim.Adam(drafter.parameters(), 1e-2)
    rows, prompt, reply, ahead = 12, 24, 64, 1 + torch.arange(drafter.drafts_per_step)
    for _ in range(250):
        recited = cycle[(torch.randint(MASK, (rows, 1)) + torch.arange(reply)) % MASK]
        tokens = torch.cat([torch.randint(MASK, (rows, prompt)), recited], dim=1)
        anchors = torch.randint(prompt + 1, prompt + reply - len(ahead), (rows, 4))
        blocks = drafter.blocks(torch.randint(MASK, anchors.shape))
        hidden = drafter(drafter.context(drafter.fc(features[tokens])), blocks, anchors)
        truth = tokens.gather(1, (anchors[..., None] + ahead).flatten(1))
        optimizer.zero_grad()
        F.cross_entropy(drafter.logits(hidden).flatten(0, 2), truth.flatten()).backward()
        optimizer.step()
    drafter.requires_grad_(False).fc.weight.div_(scale)
    return drafter


class DecodingVllm(Vllm):
    """Accepts what the line's drafter really gets right, given the taps that the release reads."""

    def __init__(self, launch_line, version):
        words = shlex.split(launch_line)
        settings = json.loads(words[words.index("--speculative-config") + 1])
        super().__init__(width=settings["num_speculative_tokens"])
        self.pages = {"/version": {"version": version}}
        config = json.loads(Path(settings["model"], "config.json").read_text())
        taps = config["dflash_config"]["target_layer_ids"]
        shifted = config.pop("eagle_aux_hidden_state_layer_ids", None)
        if version >= "0.22":  # v1/worker/gpu_model_runner.py of 0.21.0 and of 0.22.0
            shifted = shifted or [tap + 1 for tap in taps]
        config["dflash_config"]["target_layer_ids"] = [layer - 1 for layer in shifted or taps]
        Path("as-read.json").write_text(json.dumps(config))
        report = smoke(settings["model"], target=words[2], config="as-read.json", device="cpu")
        self.replies = {each.prompt.messages[-1]["content"]: each for each in report.prompts}

    def answer(self, path, body):
        if path == "/v1/chat/completions":
            reply = self.replies[body["messages"][-1]["content"]]
            steps, rates = reply.acceptance.steps, reply.acceptance.per_position[: self.width]
            reached = [round(rate * steps) for rate in rates]
            self.accepted = tuple(sum(step < count for count in reached) for step in range(steps))
            self.text = reply.text
        return super().answer(path, body)
