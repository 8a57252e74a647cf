import errno
import json
import resource
import shutil
import subprocess
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from dflash_forge import export as export_drafter
from dflash_forge.core.findings import ForgeError
from dflash_forge.exports import tensors
from tests.support.checkpoints import drafter_shapes, write_shards
from tests.support.cli import forge
from tests.support.export import (
    DFLASH2,
    MIXED,
    SLIDING,
    YARN,
    drafter_config,
    reduced_head,
    write_drafter,
)
from tests.support.fuzzing import CASES, mutated_values

ENGINES = ("vllm", "sglang", "z-lab", "speculators", "llama.cpp")
WEIGHTS = "model.safetensors"


@pytest.fixture
def drafter(tmp_path):
    return lambda **changes: write_drafter(tmp_path / "drafter", **changes)


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def bits(folder):
    loaded = load_file(folder / WEIGHTS).items()
    return {name: (t.dtype, t.shape, t.view(torch.uint8).tolist()) for name, t in loaded}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("changes", [{}, SLIDING, DFLASH2])
def test_there_and_back_changes_no_bit_and_no_meaning(export, drafter, out, engine, changes):
    source = drafter(**changes)
    before = tree(source)
    assert export(source, engine).status == 0
    back = out.with_name("back")
    assert export(out, "z-lab", to=back).status == 0
    assert bits(back) == bits(source)
    assert tree(source) == before
    assert forge("diff", source / "config.json", back / "config.json").status == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_the_export_passes_validation_for_its_engine(export, drafter, out, engine):
    assert "warning" not in export(drafter(), engine).stdout
    outcome = forge("validate", out, "--engine", engine, "--json")
    assert [found for found in outcome.json["findings"] if found["severity"] != "info"] == []


def test_speculators_numbers_taps_from_one_and_servers_never_get_its_layout(export, drafter, out):
    assert export(drafter(), "speculators").json["config"]["aux_hidden_state_layer_ids"] == [
        2,
        6,
        10,
    ]
    for engine in ("vllm", "sglang"):
        config = export(out, engine, to=out.with_name(engine)).json["config"]
        assert config["dflash_config"]["target_layer_ids"] == [1, 5, 9]
        assert "speculators" not in json.dumps({**config, "dflash_forge": None})


def test_each_launch_line_counts_drafts_in_its_own_way(export, drafter, target, out):
    source = drafter()
    lines = {e: export(source, e, "--force").json["arguments"] for e in ENGINES}
    settings = {"method": "dflash", "model": str(out), "num_speculative_tokens": 7}
    assert lines["vllm"][:4] == ["vllm", "serve", str(target), "--speculative-config"]
    assert json.loads(lines["vllm"][4]) == settings
    assert lines["sglang"][-2:] == ["--speculative-num-draft-tokens", "8"]
    assert "--spec-draft-n-max 7" in " ".join(lines["llama.cpp"])
    assert [path.name for path in out.glob("[!.]*")] == ["drafter.gguf"]


def test_sampling_from_the_anchor_adds_a_draft(export, drafter):
    assert export(drafter(sample_from_anchor=True), "vllm").json["draft_tokens"] == 8


def test_the_printed_command_survives_a_shell(drafter, target, tmp_path):
    odd = tmp_path / """it's "[red] é" $(echo x) `y`; z"""
    shown = forge("export", drafter(), "-t", target, "--for", "vllm", "-o", odd).stdout
    stand_in = 'vllm() { printf %s "$4"; }; '
    said = subprocess.check_output(["sh", "-c", stand_in + shown.splitlines()[-1]])
    assert json.loads(said)["model"] == str(odd)


@pytest.mark.parametrize(
    ("engine", "flag"), [("vllm", "--tensor-parallel-size"), ("sglang", "--tp-size")]
)
def test_tensor_parallelism_follows_the_heads(export, drafter, out, engine, flag):
    source = drafter()
    for size, cause in ((3, "2 KV heads"), (8, "4 attention heads"), (0, "not a number")):
        (finding,) = export(source, engine, "--tp", size).json["findings"]
        assert cause in finding["message"]
        assert finding["fix"] == "Use 1 or 2 or 4."
    assert not out.exists()
    assert f"{flag} 4" in export(source, engine, "--tp", 4).json["command"]


@pytest.mark.parametrize(
    ("changes", "vllm", "sglang"),
    [
        ({}, "0.22.0", "0.5.11"),
        (SLIDING, "0.26.0", "0.5.14"),
        (MIXED, "0.26.0", "0.5.14"),
        ({**SLIDING, "is_causal": False}, "0.28.0", "0.5.18"),
        (DFLASH2, "0.28.0", "0.5.19"),
    ],
)
def test_the_minimum_version_follows_the_features(export, drafter, changes, vllm, sglang):
    source = drafter(**changes)
    found = [export(source, e, "--force").json["minimum_version"] for e in ("vllm", "sglang")]
    assert [each["version"] for each in found] == [vllm, sglang]


def test_a_named_old_release_is_held_to_its_faults(export, drafter):
    source = drafter(**MIXED)
    assert export(source, "vllm@0.25.0").codes == ["engine-too-old"]
    assert "engine-taps-early" in export(source, "vllm@0.20.1").codes


def test_weights_are_copied_and_extras_carried(export, drafter, out):
    source = drafter(auto_map={"AutoModel": "dflash.DFlashDraftModel"}, custom_key=3)
    (source / "mask_embedding.pt").write_bytes(b"never unpickled")
    (source / "dflash.py").write_text("raise SystemExit")
    assert export(source, "vllm").json["config"]["custom_key"] == 3
    assert (out / WEIGHTS).read_bytes() == (source / WEIGHTS).read_bytes()
    assert (out / "mask_embedding.pt").read_bytes() == b"never unpickled"
    assert (out / "dflash.py").is_file()
    assert export(source, "vllm", "--copy", "--force").json["files"][WEIGHTS] == "copy"


def test_a_mask_embedding_that_never_arrived_is_refused(export, drafter):
    source = drafter()
    (source / "mask_embedding.pt").write_text("version https://git-lfs.github.com/spec/v1")
    assert export(source, "vllm").codes == ["file-lfs-pointer"]


def test_shards_are_copied_under_a_fresh_index(export, tmp_path, out):
    index = write_shards(tmp_path / "drafter", drafter_shapes(), 3)
    index.with_name("config.json").write_text(json.dumps(drafter_config()))
    assert list(export(index, "vllm", "--copy").json["files"].values()).count("copy") == 3
    places = json.loads((out / index.name).read_text())["weight_map"]
    assert places.keys() == drafter_shapes().keys()
    assert all(name in load_file(out / shard) for name, shard in places.items())


def test_tensors_are_renamed_only_for_an_engine_that_needs_it(export, drafter, out):
    source = drafter(prefix="model.", extra={"verifier_norm.weight": torch.ones(32)})
    assert export(source, "sglang", "--copy").json["files"][WEIGHTS] == "copy"
    assert export(source, "vllm", "--force").json["files"][WEIGHTS] == "written"
    kept = {n.removeprefix("model."): t for n, t in bits(source).items() if "verifier" not in n}
    assert bits(out) == kept


@pytest.mark.parametrize(
    ("engine", "changes", "status", "code"),
    [
        ("sglang", {"extra": reduced_head()}, 2, "engine-cannot-express"),
        ("z-lab", {"extra": reduced_head()}, 0, "engine-will-ignore"),
        (
            "sglang",
            {"extra": {"embed_tokens.weight": torch.ones(200, 32)}},
            0,
            "engine-will-ignore",
        ),
        ("vllm", {"extra": {"novel.weight": torch.ones(2)}}, 2, "engine-cannot-express"),
        ("z-lab", {"rope_is_neox_style": False}, 0, "engine-differs"),
        (
            "z-lab",
            {"extra": {"markov_head.markov_w1.weight": torch.ones(2)}},
            2,
            "variant-unsupported",
        ),
        ("speculators", {"is_causal": True}, 2, "engine-cannot-express"),
        ("speculators", MIXED, 0, "layout-misread-by-vllm"),
        ("llama.cpp", MIXED, 0, "engine-will-ignore"),
        ("llama.cpp", {"bias": True}, 2, "engine-cannot-express"),
        ("llama.cpp", {"max_position_embeddings": 2**40}, 2, "engine-cannot-express"),
        (
            "llama.cpp",
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2}},
            2,
            "engine-cannot-express",
        ),
        ("vllm", {"rope_theta": None}, 2, "config-key-missing"),
        ("vllm", {"rms_norm_eps": None}, 0, "config-fallback"),
        ("vllm", {"nested": {"block_size": 4}}, 0, "config-conflict"),
        ("vllm", {"nested": {"target_layer_ids": [1, 5, 12]}}, 2, "tap-out-of-range"),
        ("tensorrt", {}, 2, "engine-unknown"),
    ],
)
def test_nothing_is_dropped_in_silence(export, drafter, out, engine, changes, status, code):
    outcome = export(drafter(**changes), engine)
    assert (outcome.status, out.exists()) == (status, status == 0)
    assert code in outcome.codes


def test_a_refusal_keeps_the_fix_of_every_error(export, drafter, target):
    source = drafter(nested={"target_layer_ids": [1, 5, 12], "mask_token_id": 200}) / WEIGHTS
    found = forge("validate", source, "-t", target, "--json").json["findings"]
    fixes = {each["fix"] for each in found if each["severity"] == "error"}
    (refused,) = export(source, "vllm").json["findings"]
    assert len(fixes) == 2
    assert all(fix in refused["fix"] for fix in fixes)


def test_gaps_that_shapes_settle_are_filled(export, drafter):
    outcome = export(drafter(head_dim=None, num_target_layers=None), "z-lab")
    assert (outcome.json["config"]["head_dim"], outcome.json["config"]["num_target_layers"]) == (
        16,
        12,
    )
    assert outcome.codes == ["private-keys-left-out", "engine-not-verified"]  # the target's path


def test_bare_weights_get_an_inferred_config_and_say_so(export, drafter):
    source = drafter()
    (source / "config.json").unlink()
    assert {"config-inferred", "values-assumed"} <= set(export(source, "vllm").codes)
    assert not (source / "config.json").exists()


def test_an_input_folder_is_never_the_output(export, drafter, target, tmp_path):
    source = drafter()
    (tmp_path / "alias").symlink_to(source)
    linked = tmp_path / "linked"
    linked.mkdir()
    (linked / WEIGHTS).symlink_to(source / WEIGHTS)
    shutil.copy(source / "config.json", linked)
    for given, to in (
        (source, source),
        (source, tmp_path / "alias"),
        (source, target),
        (linked, source),
    ):
        assert export(given, "speculators", "--force", to=to).codes == ["output-is-input"]


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
@pytest.mark.parametrize("existing", [False, True])
def test_a_full_disk_leaves_everything_as_it_was(drafter, target, tmp_path, engine, existing):
    source, out = drafter(prefix="model."), tmp_path / "new" / "out"
    if existing:
        export_drafter(source, out, engine="sglang", target=target)
    before = tree(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        outcome = forge("export", source, "-t", target, "--for", engine, "-o", out, "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (outcome.status, tree(tmp_path)) == (2, before)
    assert "Free some space" in outcome.text


def test_an_interrupt_leaves_nothing(export, drafter, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tensors, "write_pieces", interrupt)
    source = drafter(prefix="model.")
    before = tree(tmp_path)
    assert (export(source, "vllm").status, tree(tmp_path)) == (130, before)


def test_a_failed_swap_puts_the_old_export_back(export, drafter, out, monkeypatch):
    source, rename = drafter(), Path.rename
    export(source, "llama.cpp")
    before = tree(out)

    def fail_on_weights(path, destination):
        if path.name == WEIGHTS:
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, destination)

    monkeypatch.setattr(Path, "rename", fail_on_weights)
    assert (export(source, "vllm", "--force").codes, tree(out)) == (["output-unwritable"], before)


def test_mixed_types_stay_aligned_when_rewritten(export, drafter, out):
    source = drafter(prefix="model.", extra=reduced_head())
    save_file(load_file(source / WEIGHTS), source / WEIGHTS)  # and without metadata
    assert export(source, "vllm").json["config"]["draft_vocab_size"] == 50
    assert bits(out) == {name.removeprefix("model."): value for name, value in bits(source).items()}


@pytest.mark.slow
def test_fuzzed_configs_are_exported_or_refused(drafter, target, out):
    source = drafter()
    seeds = [drafter_config(), drafter_config(**MIXED, **YARN, partial_rotary_factor=0.5)]
    exported = 0
    for config, engine in zip(islice(mutated_values(seeds), CASES // 5), cycle(ENGINES)):
        (source / "config.json").write_text(json.dumps(config))
        with suppress(ForgeError):
            report = export_drafter(source, out, engine=engine, target=target, force=True)
            assert report.draft_tokens > 0
            exported += 1
    assert exported


def test_a_hub_id_is_exported_from_the_hubs_cache(export, tmp_path, out, monkeypatch):
    repo, commit = tmp_path / "cache" / "models--org--drafter", "0" * 40
    source = write_drafter(repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo.parent))
    assert export("org/drafter", "vllm").status == 0
    assert bits(out) == bits(source)
