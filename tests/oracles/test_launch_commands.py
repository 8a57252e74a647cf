"""Printed commands, through the checks of the oldest release that export names and the newest."""

import json
import shutil
from collections import defaultdict

import pytest

from dflash_forge import export
from dflash_forge.drafters.reference import find_reference
from dflash_forge.engines.catalog.vllm import extraction_arguments
from dflash_forge.engines.engine import engine_named
from tests.support.checkpoints import shapes_of_reference, write_sparse
from tests.support.fixtures import DRAFTERS, TARGETS, WEIGHTS
from tests.support.validate import published_configs, write_config

pytestmark = pytest.mark.oracle

FLOAT16, LONG = {"torch_dtype": "float16"}, {"max_position_embeddings": 16384}
# The drafter, its target, and changes to the target. Each drafter has 11 drafts for a step.
PAIRS = {
    "plain": ("flat", "dense", {}),
    "mixed layers, hybrid target": ("nested", "hybrid", {}),
    "DFlash 2, float16 target": ("dflash2", "dense", FLOAT16),
    "longer target": ("dflash2", "dense", LONG),
}
# The bare command on an engine's release, and how that release answers it.
CURED = [
    (
        "vllm@0.26.0",
        "mixed layers, hybrid target",
        "--max-num-batched-tokens",
        "does not allow any",
    ),
    ("sglang@0.5.11", "mixed layers, hybrid target", "--disable-radix-cache", "with radix cache"),
    ("sglang@1.0.1", "longer target", "--context-length", "greater than the derived"),
]


def exported(folder, pair, engine):
    drafter, target, changes = PAIRS[pair]
    write_sparse(folder / "drafter" / "model.safetensors", WEIGHTS[drafter][1])
    shutil.copy(DRAFTERS[drafter], folder / "drafter" / "config.json")
    config = json.loads(TARGETS[target].read_text()) | changes
    write_config(folder / "target" / "config.json", config)
    return export(folder / "drafter", folder / "out", engine=engine, target=folder / "target")


def assert_all_start(in_release, subtests, engine, reports):
    by_release = defaultdict(dict)
    for name, report in reports.items():
        for version in (report.minimum_version.version, engine_named(engine).version):
            by_release[version][name] = report
    for version, group in by_release.items():
        results = in_release(engine, version, [report.arguments for report in group.values()])
        for (name, report), result in zip(group.items(), results, strict=True):
            with subtests.test(f"{name} on {version}"):
                assert "error" not in result, result["error"]
                assert result["draft_tokens"] == report.draft_tokens
                assert result["dtypes"] == ["torch.bfloat16"] * 2
                assert result.get("captures", True)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_printed_commands_pass(in_release, subtests, tmp_path, engine):
    reports = {pair: exported(tmp_path / pair, pair, engine) for pair in PAIRS}
    assert_all_start(in_release, subtests, engine, reports)


@pytest.mark.parametrize(("engine", "pair", "flag", "refusal"), CURED)
def test_a_workaround_is_needed_and_enough(in_release, tmp_path, engine, pair, flag, refusal):
    line = list(exported(tmp_path, pair, engine).arguments)
    at = line.index(flag)
    bare = line[:at] + line[at + (1 if line[at + 1].startswith("--") else 2) :]
    cured, refused = in_release(*engine.split("@"), [line, bare])
    assert "error" not in cured, cured["error"]
    assert refusal in refused["error"]


def test_the_line_for_states_passes_with_a_hybrid_target(in_release, tmp_path):
    write_config(tmp_path / "config.json", json.loads(TARGETS["hybrid"].read_text()))
    line = extraction_arguments(str(tmp_path), None, [0, 1], tmp_path, 1024, 1)
    line = [word for word in line if word not in ("--host", "127.0.0.1")]  # not the engine's
    bare = [word for word in line if word != "--no-enable-prefix-caching"]
    cured, refused = in_release("vllm", "0.28.0", [line, bare])
    assert "error" not in cured, cured["error"]
    assert "chunked prefill" in refused["error"].lower()


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_commands_for_published_drafters_pass(in_release, subtests, shared, tmp_path, engine):
    reports = {}
    for path, target in published_configs(shared):
        name = path.parent.name
        if "LLaMA3.1" in name:  # only its base model's config is at hand
            target = shared / "published/targets/meta-llama--Meta-Llama-3.1-8B/config.json"
        # A target with code of its own cannot be opened from its config alone.
        if not hasattr(target, "read_text") or "auto_map" in target.read_text():
            continue
        if "dflash" in name.lower():
            folder = tmp_path / name
            write_sparse(folder / "model.safetensors", shapes_of_reference(find_reference(name)))
            options = {"engine": engine, "target": target, "config": path}
            reports[name] = export(folder, folder / "out", **options)
    assert len(reports) >= 7
    assert_all_start(in_release, subtests, engine, reports)
