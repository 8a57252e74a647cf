"""z-lab's MLX loader, mlx-vlm and LMDeploy. tests/oracles compares the rules with their code."""

import json

import pytest

from dflash_forge import export, validate
from tests.support.checkpoints import write_target
from tests.support.cli import refused
from tests.support.validate import (
    GONE,
    MASK,
    TAPS,
    TARGET,
    TRUE,
    S,
    changed,
    severities,
    write_drafter,
)

SOUND = changed({"dflash_config.block_size": 16})
NESTED_THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


def checked(folder, engine, changes, target=TARGET):
    write_drafter(folder, changed(changes, SOUND))
    return validate(folder, target=target, engine=engine)


@pytest.mark.parametrize(
    ("engine", "changes", "code"),
    [
        ("lmdeploy", {"dflash_config.block_size": GONE}, "config-key-misplaced"),
        ("lmdeploy", {TAPS: [1, 31, 16, 46, 61]}, "taps-unsorted"),
        ("lmdeploy", {"dflash_config.causal": False}, "engine-unsupported"),
        ("lmdeploy", {"architectures": ["DFlash2DraftModel"]}, "engine-unsupported"),
        ("mlx", {"head_dim": GONE}, "head-dim-missing"),
        ("mlx", {MASK: GONE, "mask_token_id": 248070}, "config-key-misplaced"),
        ("mlx-vlm", {"model_type": "llama"}, "model-type-foreign"),
        ("mlx-vlm", {"sliding_window": GONE}, "sliding-window-missing"),
    ],
)
def test_what_stops_an_engine_is_an_error(tmp_path, engine, changes, code):
    assert checked(tmp_path / "sound", engine, {}).ok
    assert severities(checked(tmp_path / "faulty", engine, changes))[code] == "error"


@pytest.mark.parametrize(
    ("engine", "changes", "field", "value", "status"),
    [
        ("mlx", NESTED_THETA, "rope_theta", 1e7, "differs"),
        ("mlx-vlm", NESTED_THETA, "rope_theta", 1e6, "stated"),
        ("mlx-vlm", {TAPS: GONE}, "target_layer_ids", [1, 8, 15, 22, 29], "default"),
        (
            "mlx-vlm",
            {"block_size": GONE, "dflash_config.block_size": 8},
            "block_size",
            16,
            "differs",
        ),
        ("mlx-vlm", {}, "is_causal", [False] * 5, "differs"),
    ],
)
def test_silent_choices_are_shown(tmp_path, engine, changes, field, value, status):
    row = checked(tmp_path, engine, changes).engines[0].effective[field]
    assert (row.value, row.status) == (value, status)


def test_lmdeploy_taps_only_some_targets(tmp_path):
    target = write_target(tmp_path / "target", 5120, 64, 248320, architectures=["LlamaForCausalLM"])
    report = checked(tmp_path / "drafter", "lmdeploy", {}, target)
    assert severities(report)["engine-target-unsupported"] == "error"
    with refused("engine-target-unsupported"):
        export(tmp_path / "drafter", tmp_path / "out", engine="lmdeploy", target=target)


@pytest.mark.parametrize(
    ("engine", "flag", "count"),
    [
        ("mlx", "--block-size", "16"),
        ("mlx-vlm", "--draft-block-size", "16"),
        ("lmdeploy", "--speculative-num-draft-tokens", "15"),
    ],
)
def test_an_export_is_read_as_it_was_meant(tmp_path, engine, flag, count):
    write_drafter(tmp_path / "drafter", changed({"layer_types": [S] * 5}, TRUE))
    report = export(tmp_path / "drafter", tmp_path / "out", engine=engine, target=TARGET)
    assert report.arguments[report.arguments.index(flag) + 1] == count
    (view,) = validate(tmp_path / "out", engine=engine).engines
    assert (view.stops, view.differing) == ((), {})
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert written.get("is_causal") == (True if engine == "mlx-vlm" else None)
