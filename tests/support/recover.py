"""A tiny drafter with a known truth, trained in seconds on a made-up trace.

The text is random, so only the target's features can predict it: every layer's state carries the
token five places ahead, in a code that drifts from layer to layer as a residual stream does.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers as hf

from benchmarks.training.train import Recipe, read_rollouts, train
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.trace import Trace, every_layer
from dflash_forge.search.taps import Peak
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target
from tests.support.models import HIDDEN, SPEC, VOCABULARY
from tests.support.targets import save_drafter, save_target
from tests.support.traces import write_trace

DEPTH, AHEAD, PROMPT, REPLY = 8, 5, 8, 48
MASK, ITS_TWIN = 40, 77  # two equal rows of the embedding
TRUTH = SPEC.replace(
    num_target_layers=DEPTH,
    num_hidden_layers=1,
    layer_types=("full_attention",),
    target_layer_ids=(3, 7),  # the last one raw
    mask_token_id=MASK,
    block_size=5,
    rope_theta=10_000,
)
FACTS = TargetFacts("target", "local", HIDDEN, DEPTH, VOCABULARY)


@dataclass(frozen=True)
class Planted:
    target: Path
    trace: Path
    drafter: Path  # a folder, with the true config

    @property
    def arguments(self):
        return "recover", self.drafter, "--target", self.target, "--trace", self.trace


def tiny_target(folder, seed=0):
    torch.manual_seed(seed)
    config = hf.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=16,
        num_hidden_layers=DEPTH,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        initializer_range=0.3,
        max_position_embeddings=512,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7},
    )
    model = hf.Qwen3ForCausalLM(config).requires_grad_(False)
    model.model.embed_tokens.weight[ITS_TWIN] = model.model.embed_tokens.weight[MASK]
    return save_target(model, folder)


def made_up_trace(path, target, count, seed):
    torch.manual_seed(0)
    codes = [torch.randn(VOCABULARY, HIDDEN)]
    for _ in range(DEPTH):
        codes.append(0.8 * codes[-1] + 0.6 * torch.randn(VOCABULARY, HIDDEN))
    torch.manual_seed(seed)
    texts = torch.randint(VOCABULARY, (count, PROMPT + REPLY + AHEAD))

    def states(index):
        exact = (code[texts[index, AHEAD:-1]] for code in codes)
        return [each + 0.5 * torch.randn_like(each) for each in exact]

    about = {"target": str(target), "fingerprint": Target(load_target(target)).fingerprint}
    write_trace(
        path, texts[:, :-AHEAD].tolist(), PROMPT, every_layer(DEPTH), states, HIDDEN, **about
    )
    return path


def trained(target, **changes):
    rollouts = Trace.open(target.with_name("rollouts.safetensors"))
    data = read_rollouts(rollouts, TRUTH.target_layer_ids)
    vocabulary = Target(load_target(target)).tables()
    spec = TRUTH.replace(**changes)
    return train(spec, data, *vocabulary, steps=300, seed=0, recipe=Recipe(rate=1e-2))


def plant(folder):
    target = tiny_target(folder / "target")
    made_up_trace(folder / "rollouts.safetensors", target, 200, seed=1)
    drafter = trained(target)
    trace = made_up_trace(folder / "trace.safetensors", target, 40, seed=2)
    return Planted(target, trace, save_drafter(drafter, folder / "drafter"))


def reading(**changes):
    """Of no weights."""
    return Reading(None, TRUTH.replace(**changes))


def clear_peak(tap, **changes):
    scores = tuple(1000.0 / (1 + abs(layer - tap)) for layer in range(DEPTH))
    peak = Peak(tap, None, 1000.0, scores, 50.0, 150.0, 0.8, (tap, tap), trained=True)
    return replace(peak, **changes)
