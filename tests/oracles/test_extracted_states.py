"""`trace --states` against vLLM's own code: its reading of the launch line, and its files."""

import ast
import json
import os
import shlex
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from dflash_forge.engines.catalog.vllm import EXTRACTION_REQUEST
from tests.oracles.install import HOME, VLLM
from tests.support.traces import Pair, steps_of

pytestmark = pytest.mark.oracle

SOURCE = HOME / VLLM / "vllm"
CONNECTOR = "distributed/kv_transfer/kv_connector/v1/example_hidden_states_connector.py"
BLOCK = 4


def function(file, name, **names):
    """One function of vLLM's, without the imports of its module, which need a GPU."""
    tree = ast.parse((SOURCE / file).read_text())
    node = next(x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef) and x.name == name)
    node.decorator_list = []
    exec(f"from __future__ import annotations\n{ast.unparse(node)}", names)
    return names[name]


def test_files_made_by_vllms_code_replay_as_the_live_loop(tmp_path):
    pair = Pair(tmp_path)
    states = ("--states", tmp_path / "states")
    first = pair.trace(tmp_path / "trace", *states, *pair.asked, "--layers", "0,2")
    launch = shlex.split(first.json["commands"][0])
    speculative, transfer = (
        json.loads(launch[launch.index(flag) + 1])
        for flag in ("--speculative-config", "--kv-transfer-config")
    )
    factory = (SOURCE / "distributed/kv_transfer/kv_connector/factory.py").read_text()
    assert f'"{transfer["kv_connector"]}"' in factory
    model = SimpleNamespace(
        _aux_first_local_layer=0,
        aux_hidden_state_layers=speculative["draft_model_config"]["hf_config"][
            "eagle_aux_hidden_state_layer_ids"
        ],
    )
    add = function("model_executor/models/interfaces.py", "_maybe_add_hidden_state")
    finish = function(
        CONNECTOR, "request_finished", token_ids_to_tensor=torch.tensor, PendingSave=SimpleNamespace
    )
    extract = function(CONNECTOR, "extract_from_kv_cache")
    write = function(CONNECTOR, "_write_tensors", save_file=save_file, os=os)
    folder = transfer["kv_connector_extra_config"]["shared_storage_path"]

    for number, (ids, reply) in enumerate(zip(pair.ids, pair.replies, strict=True)):
        request = SimpleNamespace(
            request_id=number, _all_token_ids=ids + reply, **EXTRACTION_REQUEST
        )
        connector = SimpleNamespace(
            _request_filenames={number: f"{folder}/{number}.safetensors"}, _pending_saves={}
        )
        finish(connector, request, [])
        saved, captured = connector._pending_saves[number], []
        for layer, hidden in enumerate(pair.states(ids + reply)):  # 0 is the embedding there too
            add(model, captured, layer, hidden, None)
        rows = torch.stack(captured, dim=1)
        rows = torch.cat([rows, rows[: -len(rows) % BLOCK]])
        cache = rows.unflatten(0, (-1, BLOCK)).transpose(1, 2)
        hidden = extract(cache, torch.arange(len(rows)), len(saved.token_ids))
        tensors = {"hidden_states": hidden.contiguous(), "token_ids": saved.token_ids}
        write(tensors, SimpleNamespace(synchronize=int), saved.filename, None)

    assert pair.trace(tmp_path / "trace", *states).json["own_share"] == 1
    assert steps_of(pair.smoke("--trace", tmp_path / "trace").json) == steps_of(pair.live)
