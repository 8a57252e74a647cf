"""smoke's race of a config against its rivals, on a drafter whose truth is known."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest
import torch

from dflash_forge import smoke
from dflash_forge.measure.trace import Trace
from tests.support.cli import assert_fits_schema, forge
from tests.support.recover import HIDDEN, ITS_TWIN, MASK, PROMPT, TRUTH, clear_peak
from tests.support.targets import save_config
from tests.support.traces import write_trace

WRONG = {
    "target_layer_ids": [(2, 6), (0, 1), (7, 3)],
    "mask_token_id": [3],
    "rope_theta": [10],
    "rope_is_neox_style": [False],
    "block_size": [2],
}


@pytest.fixture
def judged(planted, tmp_path):
    def judged(trace=planted.trace, raw_last_tap=True, **changes):
        config = save_config(TRUTH, tmp_path / "tried.json", **changes)
        options = {"config": config, "trace": trace, "raw_last_tap": raw_last_tap}
        return smoke(planted.drafter, planted.target, **options)

    return judged


def part_of(planted, path, count=8, layers=None, noise=0, copies=None):
    whole = Trace.open(planted.trace)
    layers, texts = layers or whole.layers, [text.tokens for text in whole.texts.items[:count]]
    about = {"target": whole.target, "fingerprint": whole.fingerprint}

    def states(index):
        exact = (whole.hidden(index, (copies or {}).get(layer, layer)) for layer in layers)
        return [each + noise * torch.randn_like(each) for each in exact]

    torch.manual_seed(0)
    return write_trace(path, texts, PROMPT, layers, states, HIDDEN, **about).path


def test_the_true_config_is_healthy_and_says_what_was_ruled_out(judged):
    report = judged()
    assert_fits_schema(report.to_json(), "smoke")
    assert (report.verdict, report.ok) == ("healthy", True)
    tried = {each.field for each in report.rivals}
    assert tried >= {"target_layer_ids", "mask_token_id", "rope_theta", "layer_types", "is_causal"}
    assert {each.outcome for each in report.rivals} <= {"worse", "no better"}
    assert 0 < report.least_visible_loss < 0.1
    assert all(field in report.findings[-1].message for field in tried)


def test_a_config_that_states_a_default_has_the_same_rivals(judged):
    assert judged(partial_rotary_factor=1.0).rivals == judged().rivals


@pytest.mark.parametrize(("field", "value"), [(f, v) for f in WRONG for v in WRONG[f]])
def test_a_wrong_value_is_named_with_its_loss(judged, planted, tmp_path, field, value):
    trace = part_of(planted, tmp_path / "trace")
    report = judged(trace, **{field: value})
    best = report.rivals[0]
    assert (report.verdict, report.ok) == ("misconfigured", False)
    assert (best.field, best.outcome, best.replayed) == (field, "better", True)
    mended = judged(trace, **{field: value} | best.changes)
    assert mended.acceptance_length == pytest.approx(best.acceptance_length)
    loss = 1 - report.acceptance_length / mended.acceptance_length
    assert f"{field} loses {loss:.0%}" in report.findings[-1].message


def test_the_printed_command_mends_the_config_and_nothing_else(planted, tmp_path):
    folder = shutil.copytree(planted.drafter, tmp_path / "a drafter")
    config = save_config(TRUTH, folder / "config.json", mask_token_id=3)
    before, trace = json.loads(config.read_text()), part_of(planted, tmp_path / "trace")
    smoke_it = "smoke", folder, "-t", planted.target, "--trace", trace, "--raw-last-tap", "--json"
    wrong = forge(*smoke_it)
    assert wrong.status == 1
    _, *words = shlex.split(re.search("`(.*)`", wrong.json["findings"][-1]["fix"])[1])
    assert forge(*words).status == 0
    mended = forge(*smoke_it)
    assert (mended.status, mended.json["verdict"]) == (0, "healthy")
    mask = mended.json["config"]["dflash_config"]["mask_token_id"]
    assert mask in (MASK, ITS_TWIN)
    before["dflash_config"]["mask_token_id"] = mask
    assert mended.json["config"].items() >= before.items()


def test_a_low_length_that_no_rival_helps_is_weak_and_leads_to_export(judged, planted, tmp_path):
    report = judged(part_of(planted, tmp_path / "trace", count=24, noise=2.5))
    assert (report.verdict, report.ok) == ("weak", True)
    assert re.findall(r"dflash-forge (\w+)", report.findings[-1].fix) == ["export"]


@pytest.mark.parametrize(("copies", "verdict"), [({}, "healthy"), ({2: 3}, "inconclusive")])
def test_peaks_from_before_a_fine_tune_do_not_condemn_its_config(
    judged, planted, tmp_path, monkeypatch, copies, verdict
):
    """The old tap, 2, drafts worse than the true one, or as well."""
    peaks = clear_peak(2), clear_peak(7, last="raw")
    monkeypatch.setattr("dflash_forge.search.fingerprint.Directions.peaks", lambda *_: peaks)
    report = judged(part_of(planted, tmp_path / "trace", count=24, copies=copies))
    assert (report.verdict, "fine-tuned" in report.findings[-1].fix) == (verdict, bool(copies))


@pytest.mark.parametrize(("length", "verdict"), [(1.05, "inconclusive"), (1.5, "misconfigured")])
def test_a_rival_that_is_dead_too_shows_no_value_wrong(
    judged, planted, tmp_path, monkeypatch, length, verdict
):
    def winning(rival, *_):
        return replace(rival, acceptance_length=length, outcome="better")

    monkeypatch.setattr("dflash_forge.search.contest._settled", winning)
    report = judged(part_of(planted, tmp_path / "trace"), target_layer_ids=(0, 1), mask_token_id=3)
    assert (report.rivals[0].outcome, report.verdict) == ("better", verdict)


def test_how_the_last_layer_is_read_is_not_blamed_on_the_config(judged):
    report = judged(raw_last_tap=False)
    assert (report.verdict, report.rivals[0].changes) == ("inconclusive", {"raw_last_tap": True})
    assert "with --raw-last-tap" in report.findings[-1].fix


def test_nothing_is_healthy_unless_its_rivals_could_be_tried(judged, planted, tmp_path):
    taps_only = part_of(planted, tmp_path / "taps", layers=TRUTH.target_layer_ids)
    assert judged(taps_only).verdict == "inconclusive"
    assert judged(taps_only, mask_token_id=3).verdict == "misconfigured"
    two_prompts = judged(part_of(planted, tmp_path / "two", count=2))
    assert (two_prompts.verdict, two_prompts.rivals) == ("inconclusive", ())
