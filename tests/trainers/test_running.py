"""The commands that run a drafter give the same answer for a trainer's checkpoint."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from dflash_forge import smoke
from dflash_forge.config.zlab import write_zlab
from tests.support.models import random_drafter
from tests.support.targets import random_target, save_drafter, save_target

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_smoke_measures_a_pickle_and_a_distributed_step_as_their_safetensors(tmp_path):
    drafter, target = random_drafter(), save_target(random_target(), tmp_path / "target")
    state = {"model": drafter.state_dict(), "config": write_zlab(drafter.spec.as_stated())}
    torch.save(state, tmp_path / "checkpoint.pt")
    dcp.save(state, checkpoint_id=tmp_path / "step" / "model", no_dist=True)
    options = {"prompts": ["one prompt", "another"], "max_new_tokens": 12}
    plain = smoke(save_drafter(drafter, tmp_path / "plain"), target, **options)
    report = smoke(tmp_path / "checkpoint.pt", target, against=tmp_path / "step", **options)
    assert report.acceptance == report.against.acceptance == plain.acceptance
    for config in (report.config, report.against.config):
        assert config["dflash_config"].items() >= plain.config["dflash_config"].items()
