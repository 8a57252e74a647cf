from pathlib import Path

import pytest

from dflash_forge import inspect
from dflash_forge.drafters.reference import find_reference
from tests.support.checkpoints import shapes_of_reference, write_sparse, write_target
from tests.support.cli import assert_fits_schema, forge

FORMATS = Path(__file__).parents[1] / "fixtures" / "formats"
MODEL = {"model.embed_tokens.weight": (200, 32), "model.layers.1.mlp.up_proj.weight": (4, 32)}


def test_a_known_target_lists_its_drafters_without_the_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    report = inspect("Qwen/Qwen3.6-27B")
    assert_fits_schema(report.to_json(), "inspect")
    assert report.target.has_mtp_head
    drafter = next(d for d in report.target.drafters if d.name == "z-lab/Qwen3.6-27B-DFlash")
    assert {"vllm", "sglang", "llama.cpp"} <= set(drafter.engines)
    write_sparse(tmp_path / "model.safetensors", shapes_of_reference(find_reference(drafter.name)))
    assert drafter.backbone_parameters == inspect(tmp_path).parameters
    assert inspect(tmp_path).target is None
    assert drafter.name in forge("inspect", "Qwen/Qwen3.6-27B").stdout


def test_a_quantized_copy_has_the_drafters_of_its_model_and_a_sibling_does_not(tmp_path):
    def names(folder):
        return [each.name for each in inspect(write_target(tmp_path / folder)).target.drafters]

    assert "z-lab/Qwen3.6-27B-DFlash" in names("Qwen3.6-27B-AWQ")
    assert names("Qwen3.6-27B-Base") == []


@pytest.mark.parametrize(
    ("declared", "tensors", "answer"),
    [
        (None, None, None),
        (1, None, True),
        (0, None, False),
        (1, MODEL, False),  # a quantizer dropped it
        (None, MODEL | {"mtp.fc.weight": (32, 64)}, True),
    ],
)
def test_the_weights_settle_the_mtp_head_before_the_config(tmp_path, declared, tensors, answer):
    write_target(tmp_path, mtp_num_hidden_layers=declared)
    if tensors:
        write_sparse(tmp_path / "model.safetensors", tensors)
    assert inspect(tmp_path).target.has_mtp_head is answer


def test_a_split_gguf_file_is_judged_whole():
    assert inspect(FORMATS / "hybrid-gguf").target.mtp_evidence.startswith("its weights hold")
