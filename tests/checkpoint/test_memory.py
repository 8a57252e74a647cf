"""Weights in memory are opened as their saved file is, and are left as they were."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from dflash_forge import ForgeError
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.values import PIECE_BYTES, read_values, sample_digest
from dflash_forge.drafters.loader import load_draft_model
from dflash_forge.rules.case import Case
from dflash_forge.rules.subject import subject_of
from dflash_forge.targets.load import load_target
from tests.support.checkpoints import write_target
from tests.support.export import drafter_config
from tests.support.real_gpu import REAL


@pytest.fixture
def target(tmp_path):
    return write_target(tmp_path / "target")


@pytest.fixture
def module():
    from dflash.model import DFlashDraftModel
    from transformers import Qwen3Config

    torch.manual_seed(0)
    return DFlashDraftModel(Qwen3Config(**drafter_config(architectures=None)))


def loaded(case):
    return load_draft_model(case.reading(), lambda: torch.zeros(2, 200, 32)).state_dict()


def test_a_module_opens_as_the_folder_that_it_saves(module, target, tmp_path):
    copy.deepcopy(module).save_pretrained(tmp_path / "saved")
    saved = Case.open(tmp_path / "saved", target)
    config, facts = json.loads((tmp_path / "saved/config.json").read_text()), load_target(target)
    for case in (
        Case.open(module, facts),
        Case.open(torch.nn.DataParallel(module), target),
        Case.open(module.state_dict(), facts, config=module.config),
        Case.open(dict(module.named_parameters()), facts, config=tmp_path / "saved/config.json"),
        *Case.open_each([module.state_dict(), config], facts, config=config, download=True),
    ):
        assert subject_of(case, reading=case.reading()) == subject_of(saved)
        torch.testing.assert_close(loaded(case), module.state_dict(), rtol=0, atol=0)


def test_two_openings_are_never_taken_for_one(module, target):
    first, second = (Case.open(module, target).reading() for _ in range(2))
    assert first != second
    assert first.checkpoint != second.checkpoint
    assert hash(first) != hash(second)
    assert first == first.changed()


def test_what_is_loaded_shares_nothing_with_the_caller(module, target):
    before = copy.deepcopy(module.state_dict())
    for tensor in loaded(Case.open(module, target)).values():
        tensor.zero_()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(each.untyped_storage().resizable() for each in module.parameters())


def test_meta_tensors_give_a_header_and_no_values(module, target):
    case = Case.open(module.to("meta"), target)
    assert case.geometry.num_taps == 3
    with pytest.raises(ForgeError, match="meta tensor"):
        loaded(case)


@pytest.mark.slow
def test_one_rank_alone_gets_whole_weights_or_a_refusal(tmp_path):
    command = [sys.executable, "-m", "tests.support.ranks", tmp_path / "store"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    assert json.loads(printed.splitlines()[-1]) == {
        "DDP": "whole",
        "FSDP1": "tensor-sharded",
        "FSDP1 with its own parameters": "tensor-sharded",
        "FSDP1 unsharded": "whole",
        "FSDP1 on one rank": "whole",
        "FSDP2": "tensor-sharded",
        "FSDP2 on one rank": "whole",
    }


def test_values_leave_their_device_once(monkeypatch):
    copied, to_host = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: copied.append(x.nbytes) or to_host(x))
    weights = torch.ones(PIECE_BYTES)
    (tensor,) = open_checkpoint({"weight": weights}).tensors.values()
    read_values(tensor)
    sample_digest([tensor], 256, "F32")
    assert copied == [weights.nbytes, 1024]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=REAL)])
def test_fp8_and_tied_weights_load_as_their_file_does(device, module, target, tmp_path):
    state = module.state_dict()
    for name in [name for name, each in state.items() if each.ndim == 2]:
        state[name] = (state[name] * 50).to(torch.float8_e4m3fn)
        state[f"{name}_scale"] = torch.tensor(0.02)
    state["hidden_norm.weight"] = state["norm.weight"]
    save_file({name: each.clone() for name, each in state.items()}, tmp_path / "fp8.safetensors")
    moved = {name: each.to(device) for name, each in state.items()}
    ours, theirs = (
        loaded(Case.open(each, target, config=module.config))
        for each in (moved, tmp_path / "fp8.safetensors")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
