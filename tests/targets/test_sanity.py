"""The loss on built-in text, with a real model."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from dflash_forge import ForgeError
from dflash_forge.targets.machine import PlacementOptions
from tests.support.formats import logits_of, target_at
from tests.support.targets import random_target, save_target

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


def checked(folder):
    target = target_at(folder)
    with target.load(target.planner(PlacementOptions(device="cpu")).streamed(100)) as model:
        return model.findings


@pytest.mark.slow
@pytest.mark.model
def test_a_real_model_passes_and_wrong_weights_do_not(tmp_path):
    patterns = ["*.json", "model.safetensors"]
    source = Path(snapshot_download(TARGET, allow_patterns=patterns, ignore_patterns="*/*"))
    target = target_at(source)
    assert (target.easy_loss(logits_of(source, torch.tensor([target.easy_text]))[0])) < 1
    assert checked(source) == []

    for file in source.glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    stored, name = load_file(source / "model.safetensors"), "model.layers.0.mlp.down_proj.weight"
    save_file(stored | {name: stored[name] * 448}, tmp_path / "model.safetensors")
    assert [(x.code, x.severity) for x in checked(tmp_path)] == [("target-garbled", "warning")]

    eight_bits = {name: stored[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(448.0)}
    save_file(stored | eight_bits, tmp_path / "other.safetensors")
    (tmp_path / "other.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(
        ForgeError,
    ) as refusal:
        checked(tmp_path)
    assert refusal.value.finding.code == "target-garbled"


def test_a_toy_tokenizer_is_not_judged(tmp_path):
    assert target_at(save_target(random_target(), tmp_path)).easy_text == []
