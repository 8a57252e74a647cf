"""Faults that show in file names, tensor names and packing. tests/oracles runs the real loaders."""

import json

import pytest
import torch
from safetensors.torch import load_file

from dflash_forge import export, validate
from dflash_forge.engines.engine import ENGINE_NAMES
from tests.support.heads import write_with_head
from tests.support.loader_cases import CASES, write_case
from tests.support.validate import severities


@pytest.mark.parametrize("engine", ["vllm", "sglang", "z-lab"])
@pytest.mark.parametrize("name", CASES)
def test_validate_knows_what_each_loader_does(tmp_path, name, engine):
    drafter, target = write_case(tmp_path, name)
    (view,) = validate(drafter, target=target, engine=engine).engines
    expected = CASES[name].fails.get(engine)
    assert {stop.code for stop in view.stops} == ({expected} if expected else set())


@pytest.mark.parametrize(
    ("name", "engine", "last", "fixed"),
    [
        ("packed layers", "vllm", "0.30.0", "0.31.0"),
        ("packed MLP", "vllm", "0.21.0", "0.22.0"),
        ("packed layers", "sglang", "0.5.14", "0.5.15"),
        ("encoder names", "vllm", "0.27.1", "0.28.0"),
        ("encoder names", "sglang", "0.5.17", "0.5.18"),
    ],
)
def test_older_loaders(tmp_path, name, engine, last, fixed):
    drafter, target = write_case(tmp_path, name)
    assert not validate(drafter, target=target, engine=f"{engine}@{last}").ok
    assert validate(drafter, target=target, engine=f"{engine}@{fixed}").ok


def test_sglang_builds_a_quantized_fc_for_a_drafter_with_its_own_head(tmp_path):
    drafter, target = write_case(tmp_path, "packed fc", extra={"lm_head.weight": (256, 128)})
    assert not validate(drafter, target=target, engine="sglang").ok
    config = json.loads((drafter / "config.json").read_text()) | {"has_own_lm_head": True}
    (drafter / "config.json").write_text(json.dumps(config))
    assert validate(drafter, target=target, engine="sglang").ok


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("other", ["old.safetensors", "model.safetensors.index.json"])
def test_other_files_that_a_server_would_load(tmp_path, engine, other):
    drafter, target = write_case(tmp_path, "plain")
    (drafter / other).write_text("{}")
    report = validate(drafter, target=target, engine=engine)
    assert severities(report)["engine-files"] == "warning"
    assert other in next(f.message for f in report.findings if f.code == "engine-files")


@pytest.mark.slow
@pytest.mark.parametrize("is_bare", [True, False])
def test_a_pytorch_model_bin_is_found_if_bare_and_always_exported(tmp_path, is_bare):
    drafter, target = write_case(tmp_path, "plain")
    weights = load_file(drafter / "model.safetensors")
    torch.save(weights if is_bare else {"state_dict": weights}, drafter / "pytorch_model.bin")
    (drafter / "model.safetensors").unlink()
    for engine in ENGINE_NAMES:
        codes = severities(validate(drafter, target=target, engine=engine))
        assert ("engine-files" not in codes) == (is_bare and "mlx" not in engine), engine
        assert export(drafter, tmp_path / engine, target=target, engine=engine).ok


def test_weights_kept_elsewhere_are_not_judged_by_their_name(tmp_path):
    drafter, target = write_case(tmp_path, "another file name")
    weights = (drafter / "drafter.safetensors").rename(tmp_path / "drafter.safetensors")
    assert validate(drafter, weights=weights, target=target, engine="z-lab").ok


@pytest.mark.parametrize(
    ("engine", "ignored"),
    [
        ("vllm@0.24.0", True),
        ("vllm@0.25.0", False),
        ("sglang@0.5.19", True),
        ("sglang@0.5.20", False),
        ("z-lab", True),
    ],
)
def test_which_releases_read_the_mask_embedding(tmp_path, engine, ignored):
    drafter, target = write_case(tmp_path, "plain")
    (drafter / "mask_embedding.pt").write_bytes(b"PK")
    findings = validate(drafter, target=target, engine=engine).findings
    assert any("mask_embedding.pt" in found.message for found in findings) == ignored


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_no_server_reads_a_dspark_drafter_s_mask_embedding(tmp_path, engine):
    write_with_head(tmp_path, "vanilla", zeros=True, markov_rank=8)
    (tmp_path / "mask_embedding.pt").write_bytes(b"PK")
    (view,) = validate(tmp_path, engine=engine).engines
    assert any("mask_embedding.pt" in caution.message for caution in view.cautions)


@pytest.mark.parametrize(
    ("engine", "codes"),
    [("vllm", set()), ("sglang", {"engine-cannot-express"}), ("z-lab", {"engine-will-ignore"})],
)
def test_a_reduced_draft_vocabulary(tmp_path, engine, codes):
    extra = {"lm_head.weight": (100, 128), "d2t": ("I64", (100,))}
    drafter, target = write_case(tmp_path, "plain", extra)
    (view,) = validate(drafter, target=target, engine=engine).engines
    assert {issue.code for issue in (*view.stops, *view.cautions)} == codes
