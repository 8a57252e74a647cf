"""Two ranks train under each wrapper while the first alone reads it. Prints what came of that."""

import copy
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from dflash_forge import ForgeError
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.drafters.drafter import find_config
from dflash_forge.targets.tensors import read_tensor
from tests.support.models import HIDDEN, random_drafter, zlab_twin


def fsdp1(module, **options):
    policy = ModuleWrapPolicy({type(module.layers[0])})
    return FullyShardedDataParallel(
        module, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def fsdp2(module, group):
    for part in (*module.layers, module):
        fully_shard(part, mesh=DeviceMesh.from_group(group, "cpu"))
    return module


def step(model):
    inputs = {"noise_embedding": torch.ones(1, 2, HIDDEN), "position_ids": torch.arange(3)[None]}
    model(**inputs, target_hidden=torch.ones(1, 1, 2 * HIDDEN)).sum().backward()


def outcome(weights, truth):
    try:
        tensors = open_checkpoint(weights).tensors
    except ForgeError as refusal:
        return refusal.finding.code
    values = {name: read_tensor(each) for name, each in tensors.items()}
    torch.testing.assert_close(values, truth.state_dict(), rtol=0, atol=0)
    return "whole"


def run(rank, store, drafter):
    distributed.init_process_group(
        "gloo", store.as_uri(), timedelta(seconds=60), world_size=2, rank=rank
    )
    alone, whole = distributed.new_subgroups(1)[0], ShardingStrategy.NO_SHARD
    wrappers = {
        "DDP": DistributedDataParallel,
        "FSDP1": fsdp1,
        "FSDP1 with its own parameters": lambda x: fsdp1(x, use_orig_params=True),
        "FSDP1 unsharded": lambda x: fsdp1(x, sharding_strategy=whole),
        "FSDP1 on one rank": lambda x: fsdp1(x, process_group=alone, use_orig_params=True),
        "FSDP2": lambda x: fsdp2(x, distributed.group.WORLD),
        "FSDP2 on one rank": lambda x: fsdp2(x, alone),
    }
    found = {}
    for name, wrap in wrappers.items():
        step(model := wrap(copy.deepcopy(drafter)))
        if rank == 0:
            found[name] = outcome(model, drafter)
            assert find_config(model).raw["architectures"] == ["DFlashDraftModel"]
        step(model)  # it fails if the ranks are out of step
        full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        assert outcome(full, drafter) == "whole"
    return found


if __name__ == "__main__":
    arguments = Path(sys.argv[1]), zlab_twin(random_drafter())
    if os.fork():
        print(json.dumps(run(0, *arguments)))
        os.wait()
    else:
        run(1, *arguments)
