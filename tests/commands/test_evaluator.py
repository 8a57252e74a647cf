"""The Evaluator equals smoke, and leaves a trainer's process as it was."""

import copy
import gc
import json
import os
import random
import signal
import tempfile
import threading
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from dflash_forge import Evaluator, ForgeError, export, smoke
from dflash_forge.targets import stored
from tests.support.cli import assert_fits_schema, refused
from tests.support.models import CHAINED, DFLASH2, random_drafter
from tests.support.stepwise import write_eagle3
from tests.support.targets import save_drafter
from tests.support.traces import NEW, PROMPTS

ASKED = {"prompts": PROMPTS, "max_new_tokens": NEW, "device": "cpu"}


@pytest.fixture(scope="module")
def evaluator(pair):
    with Evaluator(pair.target, **ASKED) as evaluator:
        yield evaluator


@pytest.fixture
def weights(pair):
    return load_file(pair.drafter / "model.safetensors")


@pytest.fixture
def config(pair):
    return json.loads((pair.drafter / "config.json").read_text())


def test_it_takes_the_steps_of_smoke_s_live_loop(pair, evaluator, weights, config):
    report = evaluator.score(weights, config).to_json()
    assert_fits_schema(report, "smoke")
    assert report["acceptance_length"] > 1.5
    for key in ("acceptance_length", "per_position", "steps", "verdict"):
        assert report[key] == pair.live[key]


def test_weights_that_change_in_place_are_measured_anew(evaluator, weights, config):
    before = evaluator.score(weights, config).acceptance_length
    weights["norm.weight"].neg_()
    assert evaluator.score(weights, config).acceptance_length < 1.1 < before


def test_a_trainer_s_prefixes_and_a_config_s_path_are_taken(pair, evaluator, weights):
    wrapped = {f"module._orig_mod.draft_model.{name}": each for name, each in weights.items()}
    report = evaluator.score({"model": wrapped, "step": 7}, pair.drafter / "config.json")
    assert report.acceptance_length == pair.live["acceptance_length"]


def test_a_loaded_target_runs_once_or_not_at_all(pair, evaluator, weights, config):
    model, calls = AutoModelForCausalLM.from_pretrained(pair.target), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    tokenizer = AutoTokenizer.from_pretrained(pair.target)
    replaying = Evaluator(model, tokenizer, trace=evaluator.trace)
    assert replaying.score(weights, config).acceptance_length == pair.live["acceptance_length"]
    assert replaying.target_passes == len(calls) == 0
    running = Evaluator(model, tokenizer, **ASKED)
    passes = len(calls)
    other_taps = copy.deepcopy(config)
    other_taps["dflash_config"]["target_layer_ids"] = [1, 3]
    assert running.score(weights, config).acceptance_length == pair.live["acceptance_length"]
    assert running.score(weights, other_taps).acceptance_length < pair.live["acceptance_length"]
    assert running.target_passes == len(calls) == passes > 0


def process_state():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        (torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        [each for each in threading.enumerate() if "tqdm" not in type(each).__module__],
        signal.getsignal(signal.SIGTERM),
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_trainer_s_settings_are_neither_changed_nor_felt(pair, weights, config, mode, request):
    parameters = {name: torch.nn.Parameter(each.clone()) for name, each in weights.items()}
    stated = copy.deepcopy(config)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    with mode(), torch.autocast("cpu", torch.bfloat16):
        before = process_state()
        report = Evaluator(pair.target, **ASKED).score(parameters, config)
        assert process_state() == before
    assert report.to_json()["per_position"] == pair.live["per_position"]
    assert config == stated
    for name, each in parameters.items():
        assert (each.requires_grad, each.grad, each.is_contiguous()) == (True, None, True)
        assert torch.equal(each, weights[name])


def test_no_weights_outlive_a_call(evaluator, weights, config):
    def tensors():
        return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())

    evaluator.score(weights, config)
    gc.collect()
    gc.disable()  # a GPU's memory must not wait for a collection
    try:
        before, copies = tensors(), {name: each.clone() for name, each in weights.items()}
        held = weakref.ref(copies["fc.weight"])
        report = evaluator.score(copies, config, rivals=True)
        del copies
        assert (held(), tensors()) == (None, before)
    finally:
        gc.enable()
    assert report.rivals


def test_its_report_gives_a_card_its_figures(pair, evaluator, weights, config, tmp_path):
    report = evaluator.score(weights, config)
    (figures := tmp_path / "smoke.json").write_text(json.dumps(report.to_json()))
    served = tmp_path / "served"
    export(weights, served, engine="z-lab", target=pair.target, config=config, figures=[figures])
    assert f"{report.acceptance_length:.2f}" in (served / "README.md").read_text()


def test_a_temporary_trace_goes_with_it_and_a_saved_one_stays(pair, weights, config, tmp_path):
    forgotten = Evaluator(pair.target, text=pair.text).trace
    assert not forgotten.parent.exists()
    with Evaluator(pair.target, text=pair.text, save_trace=tmp_path / "kept") as evaluator:
        length = evaluator.score(weights, config).acceptance_length
    assert evaluator.target_passes == 1
    assert smoke(pair.drafter, pair.target, trace=tmp_path / "kept").acceptance_length == length
    with pytest.raises(ForgeError, match="closed"):
        evaluator.score(weights, config)


def test_a_trace_that_does_not_fit_is_refused_before_any_training(pair, run, evaluator):
    with refused("trace-other-target"):
        Evaluator(run.target, trace=evaluator.trace)
    with refused("option-invalid"):
        Evaluator(pair.target, prompts=PROMPTS, trace=evaluator.trace)


def test_a_run_that_diverged_is_reported_and_raises_nothing(evaluator, weights, config):
    weights["fc.weight"][0, 0] = torch.nan
    report = evaluator.score(weights, config)
    assert "drafter-not-finite" in {each.code for each in report.findings}
    assert not report.ok


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu_it_equals_smoke_and_keeps_nothing_there(pair, weights, config, dtype):
    model = AutoModelForCausalLM.from_pretrained(pair.target, dtype=dtype).cuda().train()
    on_gpu = {name: each.cuda() for name, each in weights.items()}
    state = torch.cuda.get_rng_state()
    evaluator = Evaluator(model, prompts=PROMPTS, max_new_tokens=NEW)
    first, held = evaluator.score(on_gpu, config), torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.float16):
        again = evaluator.score(on_gpu, config, rivals=True)
    assert torch.cuda.memory_allocated() == held
    assert torch.equal(torch.cuda.get_rng_state(), state)
    how = {"trace": evaluator.trace, "gpus": [0], "dtype": first.settings.dtype}
    assert (
        first.acceptance == again.acceptance == smoke(pair.drafter, pair.target, **how).acceptance
    )
    assert (first.settings.device, first.acceptance_length > 1.5) == ("cuda:0", True)


def test_a_failed_start_leaves_no_files(pair, run, evaluator, tmp_path, monkeypatch):
    def interrupt(stage, done, total):
        if done > 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps the last traceback
        Evaluator(pair.target, **ASKED, progress=interrupt)
    assert kept.tb
    assert not [*tmp_path.glob("dflash-forge-*")]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_leaves_the_trace_to_its_parent(evaluator):
    if not (child := os.fork()):
        try:
            evaluator.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert evaluator.trace.exists()


def test_closing_lets_go_of_a_loaded_target(pair, evaluator, weights, config):
    model = AutoModelForCausalLM.from_pretrained(pair.target)
    held = weakref.ref(model.lm_head.weight)
    with Evaluator(model, trace=evaluator.trace) as replaying:
        replaying.score(weights, config, rivals=False)
    del model
    gc.collect()
    assert held() is None
    replaying.close()


def test_a_call_does_not_rewind_what_another_thread_draws(evaluator, pair, weights, config):
    def draw(*_):
        drawn.append(torch.rand((), dtype=torch.float64).item())

    drawn = []
    beside = Evaluator(pair.target, trace=evaluator.trace, progress=draw)
    beside.score(weights, config, rivals=False)
    draw()
    assert len({*drawn}) == len(drawn) > 1


@pytest.mark.parametrize("keyword", ["promts", "output", "states", "context"])
@pytest.mark.parametrize("replays", [False, True])
def test_a_keyword_that_it_lacks_is_refused_in_its_own_name(pair, evaluator, keyword, replays):
    with pytest.raises(TypeError, match=f"Evaluator.*'{keyword}'"):
        Evaluator(pair.target, trace=evaluator.trace if replays else None, **{keyword: 300})


def test_torch_s_own_objects_are_taken_where_a_trainer_has_them(pair, evaluator, weights, config):
    placed = {"device": torch.device("cpu"), "dtype": torch.float32}
    rows = [{"prompt": each, "input_ids": torch.arange(5)} for each in PROMPTS]
    report = Evaluator(pair.target, prompts=rows, max_new_tokens=NEW, **placed).score(
        weights, config | {"dtype": torch.bfloat16}, rivals=False
    )
    assert report.acceptance_length == pair.live["acceptance_length"]
    assert report.config["dtype"] == "bfloat16"
    for rank in ({"device": 99}, {"gpus": 99}, {"device": torch.device("cuda", 99)}):
        with refused("gpu-not-found"):
            Evaluator(pair.target, trace=evaluator.trace, **rank)


def test_an_argument_of_the_wrong_kind_gets_a_message(pair, weights):
    with refused("prompts-invalid"):
        Evaluator(pair.target, prompts=[weights])
    for wrong in ({"save_trace": weights["fc.weight"]}, {"max_memory": 10**9}):
        with refused("option-invalid"):
            Evaluator(pair.target, **wrong)
    with pytest.raises(ForgeError) as failure:
        Evaluator(pair.target, PROMPTS)
    assert "prompts=" in failure.value.finding.fix


def test_a_length_under_a_guessed_config_is_not_given_in_silence(evaluator, weights, caplog):
    report = evaluator.score(weights, rivals=False)
    (guessed,) = (each for each in report.findings if each.code == "config-inferred")
    assert guessed.message in caplog.text


def test_later_calls_ask_no_hub_and_read_no_header(pair, hub, weights, config, monkeypatch):
    hub.repos["org/target", "main"] = pair.target
    evaluator = Evaluator("org/target", **ASKED)
    hub.requests.clear()
    evaluator.score(weights, config, rivals=False)
    monkeypatch.setattr(stored, "open_checkpoint", None)
    report = evaluator.score(weights, config, rivals=True)
    assert (report.acceptance_length, hub.requests) == (pair.live["acceptance_length"], [])
    assert report.subject.target.weights


@pytest.mark.parametrize("kind", ["eagle3", "dflash2", "gated", "domino"])
def test_other_variants_score_as_in_smoke_and_draw_nothing(pair, evaluator, kind, tmp_path):
    if kind == "eagle3":
        folder = write_eagle3(tmp_path / kind)
    else:
        folder = save_drafter(random_drafter(**CHAINED.get(kind, DFLASH2)), tmp_path / kind)
    stated, before = json.loads((folder / "config.json").read_text()), process_state()
    report = evaluator.score(load_file(folder / "model.safetensors"), stated)
    assert process_state() == before
    expected = smoke(folder, pair.target, trace=evaluator.trace, device="cpu")
    for name in ("verdict", "acceptance", "rivals", "subject"):
        assert getattr(report, name) == getattr(expected, name)


def test_a_trace_that_cannot_be_checked_is_said_to_be_so(pair, evaluator, weights, config):
    model = AutoModelForCausalLM.from_pretrained(pair.target)
    adapted = model.model.layers[0].mlp
    adapted.base_layer = torch.nn.Linear(2, 2)  # as PEFT names it
    report = Evaluator(model, trace=evaluator.trace).score(weights, config, rivals=False)
    assert "trace-target-unknown" in {each.code for each in report.findings}
