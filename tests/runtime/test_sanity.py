"""The loss on built-in text, with a real model."""

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from dflash_forge import ForgeError
from dflash_forge.targets.sanity import check_loss, sample_loss, sample_tokens
from tests.support.formats import files_of
from tests.support.targets import random_target, save_target

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


def checked(folder):
    files = files_of(folder)
    tokens, model = sample_tokens(files), files.weights.empty_model(torch.float32)
    with files.weights.loaded(model, model, "cpu", lazy=True):
        logits = model(torch.tensor([tokens])).logits[0]
    return sample_loss(tokens, logits), check_loss(files, tokens, logits)


@pytest.mark.model
def test_a_real_model_passes_and_wrong_weights_do_not(tmp_path):
    patterns = ["*.json", "model.safetensors"]
    folder = snapshot_download(TARGET, allow_patterns=patterns, ignore_patterns="*/*")
    source = files_of(folder).folder
    loss, findings = checked(source)
    assert (loss < 1, findings) == (True, [])

    for file in source.glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    stored, name = load_file(source / "model.safetensors"), "model.layers.0.mlp.down_proj.weight"
    save_file(stored | {name: stored[name] * 448}, tmp_path / "model.safetensors")
    assert [(x.code, x.severity) for x in checked(tmp_path)[1]] == [("target-garbled", "warning")]

    eight_bits = {name: stored[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(448.0)}
    save_file(stored | eight_bits, tmp_path / "other.safetensors")
    (tmp_path / "other.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(ForgeError, match="cannot predict simple built-in text"):
        checked(tmp_path)


def test_a_toy_tokenizer_is_not_judged(tmp_path):
    assert sample_tokens(files_of(save_target(random_target(), tmp_path))) == []
