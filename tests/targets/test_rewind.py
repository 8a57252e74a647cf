from functools import cache

import pytest
import torch
import transformers as hf

from dflash_forge.targets import rewind
from dflash_forge.targets.model import TargetModel
from dflash_forge.targets.rewind import Verifier
from tests.support.models import VOCABULARY
from tests.support.simulated_gpus import simulated_gpus
from tests.support.targets import random_target

BLOCK, PROMPT = 6, 7
KEPT = [3, 1, 6, 2, 5, 4, 1, 1, 6, 6, 2]
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
# Hybrids beyond Qwen3.5. Falcon-H1 has attention and a recurrent state in one layer.
OTHER_HYBRIDS = {
    "lfm2": lambda: hf.Lfm2Config(**_SIZES, layer_types=["conv", "full_attention"]),
    "bamba": lambda: hf.BambaConfig(**_SIZES, **_MAMBA, attn_layer_indices=[1]),
    "falcon-h1": lambda: hf.FalconH1Config(**_SIZES, **_MAMBA, mamba_d_ssm=64),
}


@cache
def model_of(family):
    if family not in OTHER_HYBRIDS:
        return random_target(family)
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(OTHER_HYBRIDS[family]()).eval()


@torch.inference_mode()
def verified(target):
    """The kept tokens' logits after rollbacks, the same from one pass, and the verifier."""
    torch.manual_seed(0)
    text = torch.randint(VOCABULARY, (PROMPT + sum(KEPT),)).to(target.device)
    cache, start, logits = target.new_cache(), PROMPT, []
    target.prefill(text[None, :PROMPT], cache)
    verifier = Verifier(target, cache)
    for kept in KEPT:
        block = torch.cat([text[start : start + kept], text.new_full((BLOCK - kept,), 3)])
        logits.append(verifier.verify(block, start)[:kept])
        verifier.keep(kept)
        start += kept
    expected = target.model(text[None], use_cache=False).logits[0, PROMPT:]
    return torch.cat(logits).cpu(), expected.cpu(), verifier


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3", *OTHER_HYBRIDS])
def test_rejected_tokens_leave_no_mark(family):
    target = TargetModel(model_of(family))
    logits, expected, verifier = verified(target)
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=2e-3)
    assert verifier.reruns_target == (family == "falcon-h1")
    assert verifier.reruns_target or target.passes == 1 + len(KEPT)


def test_the_test_sees_a_state_that_is_not_taken_back(monkeypatch):
    monkeypatch.setattr(rewind, "_copy_of", lambda layer: layer)
    logits, expected, _ = verified(TargetModel(model_of("qwen3.5")))
    assert (logits - expected).abs().max() > 0.1


def test_a_state_whose_owner_is_unknown_is_taken_back_by_a_second_pass(monkeypatch):
    monkeypatch.setattr(rewind, "_recurrent_module", lambda *_: None)
    logits, expected, verifier = verified(TargetModel(model_of("qwen3.5")))
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=2e-3)
    assert verifier.reruns_target


def test_a_gpu_advances_the_state_rarely(monkeypatch):
    monkeypatch.setattr(rewind, "GPU_RECURRENT_TOKENS", 14)
    model, lengths = random_target("qwen3.5"), []
    projection = model.model.layers[0].linear_attn.in_proj_qkv
    projection.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    with simulated_gpus([1 << 30]):
        logits, expected, _ = verified(TargetModel(model.to("cuda:0"), "cuda:0"))
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=2e-3)
    # Between the prefill and the whole text: each block with what is pending, and one catching up.
    assert lengths[1:-1] == [6, 9, 10, 6, 8, 13, 11, 6, 7, 8, 6, 6]


def test_the_linear_attention_kernel_is_never_given_zero_tokens(monkeypatch):
    """fla's Triton kernel stands in for this function where it is installed."""
    module = hf.models.qwen3_5.modeling_qwen3_5
    kernel, lengths = module.torch_chunk_gated_delta_rule, []

    def counted(query, *args, **kwargs):
        lengths.append(query.shape[1])
        return kernel(query, *args, **kwargs)

    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", counted)
    verified(TargetModel(model_of("qwen3.5")))
    assert BLOCK in lengths and 0 not in lengths
