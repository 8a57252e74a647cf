"""Files are written by torch itself, and values are compared with those that were saved."""

import argparse
import json
import pickle
import subprocess
import sys
import zipfile
from collections import OrderedDict, defaultdict, deque
from datetime import date, datetime, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from dflash_forge import infer_config, inspect
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.pickles import read_state
from dflash_forge.checkpoint.table import assemble
from dflash_forge.checkpoint.values import read_values
from dflash_forge.core import extra
from dflash_forge.targets.tensors import read_tensor
from tests.support.checkpoints import drafter_shapes, write_target
from tests.support.cli import assert_fits_schema, forge, refusal

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

_random = torch.Generator().manual_seed(0)
WEIGHTS = {
    name: torch.randn(shape, generator=_random).bfloat16()
    for name, shape in drafter_shapes().items()
}
OPTIMIZER = {
    "state": {0: {"exp_avg": torch.ones(3), "step": torch.tensor(5.0)}},
    "param_groups": [{"lr": 0.1, "params": [0]}],
}
TORCHSPEC = {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}


def prefixed(prefix, weights=WEIGHTS):
    return {prefix + name: tensor for name, tensor in weights.items()}


def saved(folder, value, name="checkpoint.pt", **options):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(value, folder / name, **options)
    return folder / name


def assert_holds_weights(source):
    tensors = open_checkpoint(source).tensors
    assert tensors.keys() == WEIGHTS.keys()
    for name, expected in WEIGHTS.items():
        assert torch.equal(read_tensor(tensors[name]), expected)
        assert np.array_equal(read_values(tensors[name]), expected.float().numpy())


@pytest.mark.parametrize(
    "value",
    [
        torch.__version__,
        defaultdict(list, losses=[1.5]),
        defaultdict(int, a=1),
        defaultdict(dict, a={"b": 1}),
        defaultdict(OrderedDict),
        deque([1.5, 0.5], maxlen=8),
        (range(3), slice(1), frozenset("a"), Decimal("0.1"), Fraction(1, 3), UUID(int=1)),
        (date(2026, 1, 1), datetime(2026, 1, 1, tzinfo=timezone.utc)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_data_beside_the_weights_is_no_obstacle(tmp_path, value):
    assert_holds_weights(saved(tmp_path, {"state_dict": defaultdict(None, WEIGHTS), "x": value}))


def codes(report):
    return [finding.code for finding in report.findings]


def views():
    """As FSDP leaves them, in one flat buffer; and one of them transposed in memory."""
    flat = torch.cat([tensor.flatten() for tensor in WEIGHTS.values()])
    parts = flat.split([tensor.numel() for tensor in WEIGHTS.values()])
    weights = {n: p.view(t.shape) for (n, t), p in zip(WEIGHTS.items(), parts, strict=True)}
    return weights | {"fc.weight": WEIGHTS["fc.weight"].T.contiguous().T}


@pytest.mark.parametrize(
    "value",
    [
        WEIGHTS,
        views(),
        {name: torch.nn.Parameter(tensor) for name, tensor in WEIGHTS.items()},
        {"model": prefixed("_orig_mod.module."), "optimizer": OPTIMIZER, "step": 7},
        {"state_dict": prefixed("model._fsdp_wrapped_module."), "optimizer_states": [OPTIMIZER]},
        {"run": {"net": WEIGHTS}, "optimizer": {"master": WEIGHTS}},
        {"model": WEIGHTS, "numpy": np.random.RandomState(0).get_state(), "out": Path("runs")},
    ],
)
def test_the_weights_are_found_however_they_are_wrapped(tmp_path, value):
    assert_holds_weights(saved(tmp_path, value))
    assert_holds_weights(tmp_path)


def test_a_state_dict_becomes_a_table_without_a_file():
    tensors = assemble("memory", [read_state(prefixed("module."), "memory")]).tensors
    assert tensors.keys() == WEIGHTS.keys()
    assert np.array_equal(read_values(tensors["fc.weight"]), WEIGHTS["fc.weight"].float().numpy())


def test_the_old_format_and_a_compressed_archive_give_the_same_values(tmp_path):
    assert_holds_weights(saved(tmp_path, WEIGHTS, "old.pth", _use_new_zipfile_serialization=False))
    with (
        zipfile.ZipFile(saved(tmp_path, WEIGHTS)) as plain,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert_holds_weights(tmp_path / "packed.pt")


def test_sharded_bin_files(tmp_path):
    names, weight_map = sorted(WEIGHTS), {}
    for number in (1, 2):
        shard, part = f"pytorch_model-{number:05}-of-00002.bin", names[number - 1 :: 2]
        saved(tmp_path, {name: WEIGHTS[name] for name in part}, shard)
        weight_map |= dict.fromkeys(part, shard)
    assert_holds_weights(tmp_path)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_holds_weights(tmp_path)


def test_of_several_drafters_the_usual_one_is_taken_and_the_other_named(tmp_path):
    average = {name: tensor * 2 for name, tensor in WEIGHTS.items()}
    path = saved(tmp_path, {"ema": average, "model": WEIGHTS})
    assert_holds_weights(path)
    assert "drafter-chosen" in codes(inspect(path))
    path = saved(tmp_path, {"first": average, "second": WEIGHTS})
    assert refusal("inspect", path)["code"] == "checkpoint-ambiguous"


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_that_needs_code_is_refused_by_name_and_not_run(tmp_path):
    found = refusal("inspect", saved(tmp_path, torch.nn.Linear(2, 2)))
    assert found["code"] == "checkpoint-pickle"
    assert "torch.nn.modules.linear.Linear" in found["message"]
    marker = tmp_path / "ran"
    assert "io.open" in refusal("inspect", saved(tmp_path, [Touches(marker)]))["message"]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touches(marker)))
    assert "io.open" in refusal("inspect", tmp_path / ".metadata")["message"]
    assert not marker.exists()


def test_unusable_files_get_their_cause(tmp_path):
    path = saved(tmp_path, WEIGHTS)
    path.write_bytes(path.read_bytes()[:-200])
    assert refusal("inspect", path)["code"] == "checkpoint-truncated"
    path = saved(tmp_path, {"optimizer": OPTIMIZER})
    assert "only training state" in refusal("inspect", path)["message"]
    path = saved(tmp_path, WEIGHTS | {"fc.weight": torch.empty(32, 96, device="meta")})
    assert refusal("inspect", path)["code"] == "dtype-unsupported"


def test_a_damaged_pickle_is_first_to_be_copied_again(tmp_path):
    (tmp_path / "checkpoint.pt").write_bytes(b"\x80\x02 and then noise")
    assert refusal("inspect", tmp_path)["fix"].startswith("Copy it again")


def test_without_torch_the_fix_installs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: name == "pip")
    found = refusal("inspect", saved(tmp_path, WEIGHTS))
    assert found["code"] == "run-extra-missing"
    assert "pip install" in found["fix"]


def torchspec_step(folder):
    def rename(name):
        module, _, rest = name.partition(".")
        return f"draft_model.{TORCHSPEC.get(module, module)}.{rest}"

    model = {rename(name): tensor for name, tensor in WEIGHTS.items()}
    state = {"model_state": {"model": model}, "args": {"dflash_block_size": 6}}
    dcp.save(state, checkpoint_id=folder / "model", no_dist=True)
    dcp.save({"optim_state": OPTIMIZER}, checkpoint_id=folder / "optimizer", no_dist=True)
    saved(folder, {"torch": torch.get_rng_state()}, "rng.pt")
    return folder


def test_a_distributed_checkpoint_of_torchspec(tmp_path):
    step, target = torchspec_step(tmp_path / "run" / "iter_0000100"), write_target(tmp_path / "t")
    assert_holds_weights(step)
    assert "iter_0000100" in refusal("inspect", tmp_path / "run")["fix"]
    report = infer_config(step, target, overrides={"mask_token_id": 5}, write=True)
    assert report.config["block_size"] == 6
    assert forge("export", step, "--for", "sglang", "-o", tmp_path / "out").status == 0
    assert_holds_weights(tmp_path / "out")

    rank = step / "model" / "__0_0.distcp"
    rank.write_bytes(rank.read_bytes()[:9000])
    assert refusal("inspect", step)["code"] == "checkpoint-truncated"
    index = step / "model" / ".metadata"
    index.write_bytes(index.read_bytes()[:900])
    assert refusal("inspect", step)["code"] == "checkpoint-malformed"
    index.unlink()
    assert ".metadata" in refusal("inspect", step)["message"]


RANK = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
mesh, state = init_device_mesh("cpu", (2,)), {}
for number, (name, whole) in enumerate(torch.load(f"{folder}/checkpoint.pt").items()):
    axis = number % whole.dim()
    state[name] = DTensor.from_local(whole.chunk(2, axis)[rank].contiguous(), mesh, [Shard(axis)])
dcp.save({"model": state}, checkpoint_id=f"{folder}/step")
slices = dcp.HuggingFaceStorageWriter(f"{folder}/slices", save_distributed=True)
dcp.save(state, storage_writer=slices)
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_tensors_split_over_two_ranks_by_rows_and_by_columns(tmp_path, monkeypatch):
    saved(tmp_path, WEIGHTS)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, rank, tmp_path]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert_holds_weights(tmp_path / "step")
    assert_holds_weights(tmp_path / "slices")
    min((tmp_path / "slices").glob("shard-*")).unlink()
    assert refusal("inspect", tmp_path / "slices")["code"] == "shard-missing"
    (tmp_path / "step" / "__1_0.distcp").unlink()
    assert refusal("inspect", tmp_path / "step")["code"] == "shard-missing"


TRUTH = {"target_layer_ids": (2, 3, 10), "mask_token_id": 77, "block_size": 6}
NESTED = {"dflash_config": {"target_layer_ids": [2, 3, 10], "mask_token_id": 77}, "block_size": 6}


def from_trainer(source, tmp_path):
    report = infer_config(source, write_target(tmp_path / "target"))
    fields = report.fields.items()
    return {name: field.value for name, field in fields if field.source == "trainer"}, report


@pytest.mark.parametrize(
    "settings",
    [
        {f"dflash_{name}": value for name, value in TRUTH.items()},
        {
            "args": argparse.Namespace(
                **TRUTH, output=Path("runs"), dtype="bf16", eos_token_id="</s>"
            )
        },
        pytest.param({"config": NESTED, "losses": [0.5] * 1_000_001}, marks=pytest.mark.slow),
        {"config": NESTED, "target_config": {"rope_theta": 123.0}},
        {"config": {"aux_hidden_state_layer_ids": [3, 4, 11], "mask_token_id": 77}, "args": TRUTH},
    ],
)
def test_saved_settings_are_a_source(tmp_path, settings):
    path = saved(tmp_path, {"draft_state_dict": WEIGHTS, **settings}, "training_state.pt")
    values, report = from_trainer(tmp_path, tmp_path)
    assert values == TRUTH
    assert path.name in report.fields["block_size"].reason
    assert not {"values-assumed", "trainer-setting-unused"} & set(codes(report))
    assert_fits_schema(report.to_json(), "infer-config")


@pytest.mark.parametrize(
    "settings",
    [
        {"args": {"block_size": 2048}},
        {"args": {"target_layer_ids": [1, 2]}},
        {"args": {"block_size": "long"}},
        {"args": {"block_size": 8}, "config": {"block_size": 16}},
        {"config": {"num_hidden_layers": 12, "rope_theta": 123.0}},
    ],
)
def test_a_doubtful_setting_is_reported_and_not_used(tmp_path, settings):
    path = saved(tmp_path, {"model": WEIGHTS, "dflash_mask_token_id": 77, **settings})
    values, report = from_trainer(path, tmp_path)
    assert values == {"mask_token_id": 77}
    assert "trainer-setting-unused" in codes(report)


@pytest.mark.parametrize("layers", [{"model.layers.0.mlp.up_proj.weight": torch.ones(4, 4)}, {}])
def test_modelopt_saves_the_drafter_inside_its_target(tmp_path, layers):
    step, out = write_target(tmp_path / "checkpoint-500"), tmp_path / "out"
    targets_config = (step / "config.json").read_bytes()
    rest = {"model.norm.weight": torch.ones(32), "lm_head.weight": torch.ones(200, 32)}
    save_file(prefixed("dflash_module.") | layers | rest, step / "model.safetensors")
    config = {
        "dflash_block_size": 6,
        "dflash_mask_token_id": 77,
        "dflash_swa_window_size": 64,
        "dflash_draft_attention": "bidirectional",
        "dflash_architecture_config": {"target_layer_ids": [2, 3, 10], "rope_theta": 123.0},
    }
    state = {"modelopt_state_dict": [("dflash", {"config": config, "metadata": {}})]}
    saved(step, state, "modelopt_state.pth")
    saved(step, OPTIMIZER, "optimizer.pt")
    sliding = {"layer_types": ("sliding_attention",) * 2, "sliding_window": 64, "is_causal": False}
    assert from_trainer(step, tmp_path)[0] == TRUTH | sliding

    target = ["--target", tmp_path / "target"]
    assert forge("export", step, *target, "--for", "vllm", "-o", out).status == 0
    assert_holds_weights(out)
    assert forge("infer-config", step, *target).status == 0
    report = forge("validate", step, "--json").json
    assert report["config"].endswith("drafter_config.json")
    assert report["weights"]
    assert forge("infer-config", step, *target, "-o", step / "config.json", "--force").status == 2
    assert (step / "config.json").read_bytes() == targets_config


def test_flat_and_wrapped_heads_get_the_usual_names(tmp_path):
    usual = {
        "markov_w1.weight": "markov_head.markov_w1.weight",
        "markov_w2.weight": "markov_head.markov_w2.weight",
        "gate_proj.bias": "markov_head.gate_proj.bias",
        "logit_head.prefix_gru.weight_hh_l0": "prefix_gru.weight_hh_l0",
        "confidence_proj.weight": "confidence_head.proj.weight",
    }
    path = saved(
        tmp_path, prefixed("dflash_module.", WEIGHTS | dict.fromkeys(usual, torch.ones(2)))
    )
    assert open_checkpoint(path).tensors.keys() == {*WEIGHTS, *usual.values()}


@pytest.mark.parametrize("name", ["dflash_meta.pt", "dspark_meta.pt", "config.json"])
def test_nemo_keeps_its_settings_away_from_the_weights(tmp_path, name):
    hidden = tmp_path / "model" / ".hf_metadata"
    hidden.mkdir(parents=True)
    save_file(WEIGHTS, tmp_path / "model" / "shard-00001-model-00001-of-00001.safetensors")
    if name == "config.json":
        (hidden / name).write_text(json.dumps(NESTED))
    else:
        saved(tmp_path, {"global_step": 9, **TRUTH}, name)
    assert from_trainer(tmp_path, tmp_path)[0] == TRUTH


def test_a_pickle_under_any_name_is_not_taken_for_its_config(tmp_path):
    path = saved(tmp_path, {"model": WEIGHTS, "config": NESTED}, "epoch_3")
    assert forge("infer-config", path, "--target", write_target(tmp_path / "target")).status == 0
    assert forge("validate", path, "--json").json["weights"] == str(path)
    assert forge("diff", path, path).status == 0


def test_every_header_command_takes_a_pickle(tmp_path):
    path = saved(tmp_path / "step", {"model": WEIGHTS, "optimizer": OPTIMIZER, "config": NESTED})
    target, out = write_target(tmp_path / "target"), tmp_path / "out"
    assert "tensor-training-only" in codes(inspect(path, scan=True))
    assert forge("export", path, "--target", target, "--for", "vllm", "-o", out).status == 0
    exported = load_file(out / "model.safetensors")
    assert exported.keys() == WEIGHTS.keys()
    assert all(torch.equal(exported[name], WEIGHTS[name]) for name in WEIGHTS)
    assert forge("diff", path, out / "model.safetensors", "--values").status == 0
    assert forge("infer-config", path, "--target", target).status == 0
    assert forge("validate", path).status == 0
    findings = forge("validate", path, "--engine", "vllm", "--json").json["findings"]
    assert "engine-files" in [finding["code"] for finding in findings]
