"""Trained drafters on their real target. One trace serves every config."""

from pathlib import Path

import pytest
import torch

from dflash_forge import smoke
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.targets.machine import PlacementOptions
from tests.support.cli import forge
from tests.support.models import zlab_twin
from tests.support.traces import speculate, steps_of

pytestmark = [pytest.mark.model, pytest.mark.slow]

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2-135m"


def evaluating(drafter, options):
    case = Case.open(drafter, TARGET)
    return Runner(case.target, options, PlacementOptions(device="cpu")), case.reading()


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace"
    runner, reading = evaluating(EXAMPLE, TextOptions.parse(save_trace=path))
    with runner:
        runner.prepare([reading])
        yield runner, reading


@pytest.fixture
def trace(example):
    return example[0].trace


def test_the_example_is_healthy(trace):
    outcome = forge("smoke", EXAMPLE, "--target", TARGET, "--trace", trace.path, "--json")
    assert (outcome.status, outcome.json["verdict"]) == (0, "healthy")
    assert (outcome.json["steps"], round(outcome.json["acceptance_length"], 2)) == (158, 2.38)


def test_a_folder_with_a_gguf_file_runs_under_that_files_config(trace, tmp_path):
    exported = tmp_path / "gguf"
    assert forge("export", EXAMPLE, "-t", TARGET, "--for", "llama.cpp", "-o", exported).status == 0
    outcome = forge(
        "smoke", exported, "-t", TARGET, "--trace", trace.path, "--against", EXAMPLE, "--json"
    )
    assert outcome.json["config_source"].endswith(".gguf")
    assert outcome.json["against"]["difference"] == 0


@pytest.mark.parametrize("wrong", [{"mask_token_id": 0}, {"rope_theta": 100.0}])
def test_a_wrong_value_is_seen_on_the_example(example, wrong):
    runner, reading = example
    assert runner.score(reading).against(runner.score(reading.changed(**wrong))).interval[0] > 0


def test_trees_accept_what_ddtrees_own_loop_accepts(example):
    """The counts are those of `ddtree_generate` in liranringel/ddtree at c96427a."""
    runner, reading = example
    small, large = (each.lengths for each in runner.score_trees(reading, (8, 32)).values())
    assert small[0][:7] == [8, 6, 8, 8, 6, 5, 3]
    assert large[0][:7] == [8, 8, 8, 8, 6, 3, 6]
    assert small[5][:25] == [int(digit) for digit in "2221322111221113113412212"]
    assert large[5][:21] == [int(digit) for digit in "232422222111311442212"]


def test_zlabs_loop_ours_and_the_trace_agree_at_every_step(example, monkeypatch):
    zlab = pytest.importorskip("dflash.model")
    monkeypatch.setattr(zlab, "_cuda_time", lambda: 0.0)
    runner, reading = example
    drafter, text, stops = (
        runner.load(reading),
        runner.trace.texts[3],
        runner.chat.stop_ids,
    )
    prompt = text.tokens[: text.prompt_length]
    with runner.target.load(runner.planner.live([])) as model:
        (ours,) = speculate(model, drafter, [prompt], 48, stops)
        theirs = zlab.dflash_generate(
            zlab_twin(drafter), model.model, torch.tensor([prompt]), 48, [*stops], return_stats=True
        )
    assert ours.tokens == theirs.output_ids[0].tolist() == text.tokens
    assert ours.steps == theirs.acceptance_lengths == runner.score(reading).lengths[3]


def test_figures_measured_with_zlabs_loop_on_another_trainers_drafter(shared):
    sample = shared / "sample"
    runner, reading = evaluating(sample, TextOptions.parse(sample / "prompts.json"))
    with runner:
        runner.prepare([reading], range(30))
        for changes, length in [
            ({}, 2.64),
            ({"target_layer_ids": (1, 10, 18, 27)}, 2.59),
            ({"rope_theta": 1e7}, 2.14),
            ({"mask_token_id": 0}, 1.39),
        ]:
            score = runner.score(reading.changed(**changes))
            assert score.length == pytest.approx(length, abs=0.01)


# transformers rebuilds this tokenizer otherwise than it was trained.
def test_its_own_replies_as_text_give_the_live_loops_steps():
    # The replies to these two hold numbered lists.
    prompts = [{"messages": list(prompt.messages)} for prompt in BUILT_IN_PROMPTS[4:6]]
    live = smoke(EXAMPLE, TARGET, prompts=prompts, device="cpu").to_json()
    text = [
        {"messages": [*each["messages"], {"role": "assistant", "content": each["text"]}]}
        for each in live["prompts"]
    ]
    report = smoke(EXAMPLE, TARGET, text=text, device="cpu").to_json()
    assert (report["own_share"], report["target_passes"]) == (1, 1)
    assert steps_of(report) == steps_of(live)
