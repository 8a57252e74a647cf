"""`trace`: what it keeps, what it refuses, and how it resumes."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dflash_forge
from dflash_forge.measure.trace import Trace
from tests.support.cli import assert_fits_schema, forge, refused
from tests.support.listing import listing
from tests.support.traces import NEW, PROMPTS, Serving, steps_of


@pytest.fixture(scope="module")
def whole(pair, tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "trace"
    return SimpleNamespace(path=path, report=pair.trace(path, *pair.asked).json)


def assert_holds_the_targets_states(pair, path):
    trace = Trace.open(path)
    assert [text.reply for text in trace.texts] == pair.replies
    for index, text in enumerate(trace.texts):
        expected = pair.states(text.tokens[:-1])
        for layer in trace.layers:
            raw = expected[layer + 1] if layer >= 0 else pair.model.model.norm(expected[-1])
            torch.testing.assert_close(trace.hidden(index, layer), raw, atol=5e-3, rtol=1e-3)


def test_a_trace_needs_no_drafter_and_replays_as_the_live_loop(pair, whole):
    assert_fits_schema(whole.report, "trace")
    assert_holds_the_targets_states(pair, whole.path)
    assert whole.report["layers"] == [0, 1, 2, 3, -1]
    assert whole.report["target_passes"] <= whole.report["estimate"]["target_passes"]
    assert whole.report["size"] == pytest.approx(whole.report["estimate"]["disk_bytes"], rel=0.05)
    replayed = pair.smoke("--trace", whole.path).json
    assert (steps_of(replayed), replayed["target_passes"]) == (steps_of(pair.live), 0)


def test_a_run_opens_its_trace_once(pair, whole, monkeypatch):
    opened, open_trace = [], Trace.open
    monkeypatch.setattr(Trace, "open", lambda path: opened.append(path) or open_trace(path))
    assert (pair.smoke("--trace", whole.path).status, opened) == (0, [whole.path])


def test_only_the_named_layers_are_kept(pair, tmp_path):
    path = tmp_path / "new [folder]" / "trace"
    outcome = forge(
        "trace", "-t", pair.target, "-o", path, "--text", pair.text, "--layers", "[2, 1]"
    )
    assert (outcome.status, "Layers: 1, 2" in outcome.text) == (0, True)
    assert [name for name in load_file(path) if "hidden" in name] == ["hidden.1", "hidden.2"]
    assert_holds_the_targets_states(pair, path)
    assert pair.smoke("--trace", path).codes == ["trace-lacks-layer"]
    assert pair.trace(tmp_path / "other", "--layers", "1,4").codes == ["option-invalid"]


def test_the_disk_is_checked_before_any_work(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with Serving(pair=pair) as server:
        assert pair.trace(tmp_path / "trace", "--server", server.url).codes == ["disk-short"]
    assert (server.bodies, list(tmp_path.iterdir())) == ([], [])


def test_nothing_but_a_trace_is_replaced(pair, whole):
    assert pair.trace(whole.path).codes == ["output-exists"]
    assert pair.trace(pair.text, "--text", pair.text, "--force").codes == ["output-is-input"]
    assert pair.trace("/dev/null", "--text", pair.text).codes == ["output-unwritable"]


def interrupted(pair, path, stage, after, **options):
    seen = []

    def progress(name, *_):
        seen.extend([name] * name.startswith(stage))
        if len(seen) > after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dflash_forge.trace(pair.target, path, progress=progress, device="cpu", **options)
    assert not path.exists()


def resumed(pair, path, **options):
    steps = []
    report = dflash_forge.trace(
        pair.target, path, progress=lambda *step: steps.append(step), device="cpu", **options
    )
    assert "output-resumed" in [finding.code for finding in report.findings]
    assert list(path.parent.iterdir()) == [path]
    assert_holds_the_targets_states(pair, path)
    return report, steps


def test_a_pass_resumes_at_the_layer_where_it_stopped(pair, tmp_path):
    interrupted(pair, tmp_path / "trace", "Running the target", 2, text=pair.text)
    _, steps = resumed(pair, tmp_path / "trace", text=pair.text)
    assert [step[1:] for step in steps if "layer by layer" in step[0]] == [(2, 4), (3, 4)]


@pytest.mark.parametrize("max_memory", [None, "1KB"])
def test_generation_resumes_at_the_token_where_it_stopped(pair, tmp_path, max_memory):
    options = {"prompts": PROMPTS, "max_new_tokens": NEW, "max_memory": max_memory}
    interrupted(pair, tmp_path / "trace", "Decoding", 24, **options)
    report, _ = resumed(pair, tmp_path / "trace", **options)
    assert report.target_passes <= report.estimate.target_passes - 24


def test_a_server_is_not_asked_twice(pair, tmp_path):
    with Serving(pair=pair, owner="vllm") as server:
        options = {"prompts": PROMPTS, "max_new_tokens": NEW, "server": server.url}
        interrupted(pair, tmp_path / "trace", "Asking", 2, **options)
        resumed(pair, tmp_path / "trace", **options)
    assert [body["messages"][0]["content"] for body in server.bodies] == PROMPTS


@pytest.mark.parametrize("change", [None, {"id": "other"}, {"root": "/b"}, {"meta": {"size": 2}}])
def test_another_server_or_model_writes_every_reply(pair, tmp_path, change):
    card = {"id": "m", "owned_by": "vllm", "root": "/a", "meta": {"size": 1}}
    options = {"prompts": PROMPTS, "max_new_tokens": NEW}
    with Serving(pair=pair, owner="vllm") as first, Serving(pair=pair, owner="vllm") as second:
        first.override = second.override = listing(card)
        interrupted(pair, tmp_path / "trace", "Asking", 2, server=first.url, **options)
        card |= change or {}
        server = first if change else second
        server.bodies.clear()
        report = dflash_forge.trace(
            pair.target, tmp_path / "trace", server=server.url, device="cpu", **options
        )
    assert [body["messages"][0]["content"] for body in server.bodies] == PROMPTS
    assert "output-resumed" not in [finding.code for finding in report.findings]


@pytest.mark.parametrize("change", [{}, {"rms_norm_eps": 0.1}, {"eos_token_id": 3}])
def test_work_goes_on_only_under_the_same_config_of_the_target(pair, tmp_path, change):
    copy = SimpleNamespace(target=shutil.copytree(pair.target, tmp_path / "target"))
    interrupted(copy, tmp_path / "trace", "Running the target", 2, text=pair.text)
    config = copy.target / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    report = dflash_forge.trace(copy.target, tmp_path / "trace", text=pair.text, device="cpu")
    assert ("output-resumed" in [finding.code for finding in report.findings]) == (not change)


def test_work_in_another_dtype_is_not_continued(pair, tmp_path):
    interrupted(pair, tmp_path / "trace", "Running the target", 2, text=pair.text, dtype="float32")
    outcome = pair.trace(tmp_path / "trace", "--text", pair.text, "--dtype", "bfloat16")
    assert ("partial-output" in outcome.codes, "output-resumed" in outcome.codes) == (True, False)


def test_unfinished_work_on_other_text_is_neither_used_nor_lost(pair, tmp_path):
    interrupted(pair, tmp_path / "trace", "Running the target", 2, text=pair.conversations[:2])
    (folder,) = tmp_path.iterdir()
    outcome = pair.trace(tmp_path / "trace", "--text", pair.text)
    assert ("partial-output" in outcome.codes, "output-resumed" in outcome.codes) == (True, False)
    assert_holds_the_targets_states(pair, tmp_path / "trace")
    (folder / "layer.note").write_bytes(b"damaged")
    with refused("trace-invalid"):
        dflash_forge.trace(pair.target, tmp_path / "trace", text=pair.conversations[:2], force=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_trace_with_such_states_is_damaged_and_no_verdict(pair, whole, tmp_path, value):
    tensors = load_file(whole.path)
    tensors["hidden.2"][5, 3] = value
    with safe_open(whole.path, "pt") as file:
        save_file(tensors, tmp_path / "trace", file.metadata())
    outcome = pair.smoke("--trace", tmp_path / "trace")
    assert (outcome.status, outcome.codes) == (2, ["trace-invalid"])
    assert "damaged" in outcome.text
