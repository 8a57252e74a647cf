"""What counts as the same drafter, config and target, and what is proven to be another."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_forge import export
from dflash_forge.core.typed_json import jsonable
from dflash_forge.measure.reports import ProbeSettings, StoredReport, read_report
from dflash_forge.rules.case import Case
from dflash_forge.rules.subject import AS_BASELINE, AS_REFERENCE, check_report, subject_of
from tests.support.cli import refused
from tests.support.models import CHAINED, DFLASH2, random_drafter
from tests.support.targets import random_target, save_config, save_drafter, save_target

SLIDING = {"layer_types": ("sliding_attention",) * 2, "sliding_window": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
KINDS = {
    "plain": {},
    "sliding": SLIDING,
    "mixed": SLIDING | {"layer_types": ("sliding_attention", "full_attention")},
    "yarn": {"rope_scaling": YARN},
    "paired rope": {"rope_is_neox_style": False},
    "dflash2": DFLASH2,
    "dspark": CHAINED["vanilla"],
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(random_target(), tmp_path_factory.mktemp("subject") / "target")


@pytest.fixture
def drafter(tmp_path):
    return save_drafter(random_drafter(), tmp_path / "drafter")


@pytest.fixture
def check(tmp_path):
    """Stores a report of one case, and checks it against another. Gives codes and severities."""

    def checked(then, now, use=AS_REFERENCE, settings=(None, None), **keys):
        report = {"target": then.target.name, "config": then.config_used.raw}
        report["subject"] = jsonable(subject_of(then, settings[0], then.reading()))
        (path := tmp_path / "report.json").write_text(json.dumps(report | keys))
        stored = read_report(path, "report-invalid", smoke=StoredReport)
        found = check_report(stored, path, now, subject_of(now, settings[1]), use)
        return [(each.code, each.severity) for each in found]

    return checked


def rewritten(folder, to, change):
    shutil.copytree(folder, to)
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: change(name, each) for name, each in tensors.items()}, to / "model.safetensors"
    )
    return to


@pytest.mark.parametrize(
    ("kind", "engine"),
    [(kind, engine) for kind in KINDS for engine in ("vllm", "llama.cpp")]
    + [("plain", "sglang"), ("plain", "speculators"), ("sliding", "speculators")],
)
def test_an_export_is_the_drafter_that_was_measured(check, target, tmp_path, kind, engine):
    drafter = save_drafter(random_drafter(**KINDS[kind]).bfloat16(), tmp_path / "drafter")
    export(drafter, tmp_path / "out", engine=engine, target=target)
    original, exported = Case.open(drafter, target), Case.open(tmp_path / "out", target)
    assert check(original, exported) == check(exported, original) == []


def test_copies_that_were_moved_cast_or_sharded_agree(check, drafter, target, tmp_path):
    cast = rewritten(drafter, tmp_path / "cast", lambda _, each: each.bfloat16())
    moved = save_target(random_target(), tmp_path / "renamed", max_shard_size="50KB")
    assert check(Case.open(drafter, target), Case.open(cast, moved)) == []


@pytest.mark.parametrize(
    "trained", ["fc.weight", "layers.1.self_attn.q_proj.weight", "norm.weight"]
)
def test_a_small_step_in_one_tensor_is_another_checkpoint(
    check, drafter, target, tmp_path, trained
):
    later = rewritten(drafter, tmp_path / "later", lambda n, x: x * 1.01 if n == trained else x)
    cases = Case.open(drafter, target), Case.open(later, target)
    with refused("report-mismatch"):
        check(*cases)
    assert check(*cases, AS_BASELINE, (ProbeSettings(),) * 2) == [("report-differs", "info")]


def test_weights_in_another_form_are_doubted_and_not_refused(check, drafter, target, tmp_path):
    half = rewritten(drafter, tmp_path / "half", lambda _, each: each.to(torch.float16))
    assert check(Case.open(drafter, target), Case.open(half, target)) == [
        ("report-unchecked", "warning")
    ]


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    "change", [{"block_size": 3}, {"rope_theta": 77.0}, {"mask_token_id": 9}, SLIDING]
)
def test_another_config_is_refused(check, drafter, target, tmp_path, change, is_old):
    config = save_config(random_drafter().config, tmp_path / "other.json", **change)
    cases = Case.open(drafter, target, config=config), Case.open(drafter, target)
    with refused("report-mismatch"):
        check(*cases, **{"subject": None} if is_old else {})


def test_a_fine_tune_of_the_same_name_is_another_target(check, drafter, target, tmp_path):
    tuned = save_target(random_target(seed=1), tmp_path / target.name)
    for use in (AS_REFERENCE, AS_BASELINE):
        with refused("report-mismatch"):
            check(Case.open(drafter, target), Case.open(drafter, tuned), use)


def test_a_target_without_its_weights_is_unchecked(check, drafter, target, tmp_path):
    bare = shutil.copytree(target, tmp_path / "target", ignore=lambda *_: ["model.safetensors"])
    assert check(Case.open(drafter, target), Case.open(drafter, bare)) == [
        ("report-unchecked", "info")
    ]


def test_a_baseline_needs_the_same_settings_but_not_the_same_seed(check, drafter, target):
    case, asked = Case.open(drafter, target), ProbeSettings(temperature=1, seed=1)
    assert check(case, case, AS_BASELINE, (asked, ProbeSettings(temperature=1, seed=2))) == []
    with refused("report-mismatch"):
        check(case, case, AS_BASELINE, (asked, ProbeSettings(temperature=1, max_new_tokens=9)))
