"""A checkpoint that SpecForge's own trainer saves, against SpecForge's own forward pass."""

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.training.train import Rollouts
from dflash_forge import export, infer_config, validate
from tests.support.checkpoints import write_target

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:flash_attn is not found")]


def test_its_raw_checkpoint_is_configured_exported_and_gives_its_logits(tmp_path):
    from benchmarks.trainers import specforge_run as run

    torch.manual_seed(0)
    starts, ends = torch.full((8,), 4), torch.full((8,), 24)
    data = Rollouts(torch.randint(200, (8, 24)), starts, ends, torch.randn(8, 23, 3, 576))
    tables = (0.1 * torch.randn(2, 200, 576)).unbind()
    run.train(data, *tables, tmp_path, steps=2)
    step = tmp_path / "run-latest"
    target = write_target(tmp_path / "target", hidden=576, layers=30, rope_theta=1e5)

    fields = infer_config(step, target).fields
    assert {n: f.value for n, f in fields.items() if f.source == "trainer"} == run.TRUTH
    export(step, tmp_path / "served", engine="vllm", target=target)
    theirs, ours = run.draft_logits(step / "training_state.pt", tmp_path / "served", data, *tables)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_its_training_wrapper_exports_as_its_drafter_does_once_saved(tmp_path):
    from benchmarks.trainers import specforge_run as run

    embedding, head = torch.randn(200, 576), torch.randn(200, 576)
    target = write_target(tmp_path / "target", hidden=576, layers=30, rope_theta=1e5)
    tables = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    save_file(tables, target / "model.safetensors")
    wrapper = run.new_model(embedding, head)
    report = validate(wrapper, target=target)
    assert report.ok, report.findings
    export(wrapper, tmp_path / "a", engine="vllm", target=target)
    wrapper.draft_model.save_pretrained(tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "b", engine="vllm", target=target)
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
