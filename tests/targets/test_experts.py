"""Experts saved as linear layers, in every family that transformers holds stacked."""

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from dflash_forge import ForgeError
from tests.support.families import PUBLISHED, random_model
from tests.support.formats import target_at, wide_target
from tests.support.targets import SIZES

_FEW = {**SIZES, "num_local_experts": 4}
OTHERS = {
    "Qwen3-VL-MoE": lambda: wide_target("qwen3-vl-moe"),
    "Mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**_FEW)),
    "Llama-4": lambda: hf.Llama4ForCausalLM(hf.Llama4TextConfig(**_FEW, intermediate_size_mlp=48)),
}
MIXTURES = [name for name, (_, settings) in PUBLISHED.items() if "expert" in str(settings)]
QUICK = ("gemma-4-26B-A4B", "gpt-oss", *OTHERS)


def save_by_expert(model, folder, rename=str):
    """As the quantizers do: the model's own names, and each matrix as [out, in]."""
    stored, kind = {}, model.config.model_type
    for name, tensor in model.state_dict().items():
        path, _, leaf = name.rpartition(".")
        if not path.endswith(".experts") or "_proj" not in leaf:
            stored[name] = tensor
            continue
        for index, expert in enumerate(tensor):
            expert = expert.t() if kind in ("gpt_oss", "llama4_text") else expert
            halves = (expert[::2], expert[1::2]) if kind == "gpt_oss" else expert.chunk(2)
            parts = zip(("gate", "up"), halves, strict=True) if "up" in leaf else [("down", expert)]
            for part, values in parts:
                ending = "bias" if "bias" in leaf else "weight"
                stored[f"{path}.{index}.{part}_proj.{ending}"] = values
    stored = {rename(name): each.contiguous().clone() for name, each in stored.items()}
    model.config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors")
    return target_at(folder)


def assert_same_experts(target, model):
    stacks = {name: x for name, x in model.state_dict().items() if ".experts." in name}
    assert stacks and not target.weights.findings
    for name, stack in stacks.items():
        own = name if name in target.weights.by_name else name.replace("language_model.", "")
        assert torch.equal(target.weights.read(own, torch.float32), stack), name


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in (*MIXTURES, *OTHERS)],
)
def test_experts_are_stacked_as_the_model_holds_them(family, tmp_path):
    model = OTHERS[family]() if family in OTHERS else random_model(family)
    assert_same_experts(save_by_expert(model, tmp_path), model)


def test_gemmas_experts_may_have_vllms_name(tmp_path):
    model = wide_target("gemma4-moe")
    target = save_by_expert(model, tmp_path, lambda x: x.replace(".experts.", ".moe.experts."))
    assert_same_experts(target, model)


def test_an_expert_that_is_missing_is_refused(tmp_path):
    def rename(name):
        return name.replace("experts.1.up_proj", "experts.7.up_proj")

    with pytest.raises(ForgeError, match="do not fit together"):
        _ = save_by_expert(wide_target("gemma4-moe"), tmp_path, rename).weights
