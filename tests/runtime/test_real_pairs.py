"""Trained drafters on their real target. One trace serves every config."""

import json
from itertools import chain
from pathlib import Path

import pytest
import torch

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.commands.inputs import require_config
from dflash_forge.drafters.loader import load_drafter
from dflash_forge.measure.decode import Speculator
from dflash_forge.measure.greedy import record_trace
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt
from dflash_forge.measure.replay import replay
from dflash_forge.measure.sampler import Sampler, Sampling
from dflash_forge.measure.statistics import Acceptance, paired_difference
from dflash_forge.measure.trace import TraceInfo, trace_output
from dflash_forge.measure.tree import replay_trees
from dflash_forge.targets.chat import Chat
from dflash_forge.targets.devices import Request
from dflash_forge.targets.load import load_target
from dflash_forge.targets.model import loaded_target
from dflash_forge.targets.target_files import TargetFiles, place
from tests.support.cli import forge
from tests.support.models import zlab_twin

pytestmark = pytest.mark.model

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2-135m"


class Rig:
    def __init__(self, files, target):
        self.files, self.target, self.chat = files, target, Chat(files)

    def drafter(self, folder, **changes):
        spec = require_config(folder).usable().resolved.replace(**changes)
        return load_drafter(open_checkpoint(folder), spec, self.target.vocabulary)

    def record(self, prompts, path):
        info = TraceInfo(TARGET, self.files.fingerprint, tuple(range(30)), tuple(prompts), 48)
        ids = self.chat.encode(prompts, 48)
        return record_trace(self.target, info, ids, self.chat.stop_ids, trace_output(path))

    def steps(self, folder, trace, **changes):
        drafter = self.drafter(folder, **changes)
        return replay(drafter, trace, drafter.spec.target_layer_ids)


@pytest.fixture(scope="module")
def rig():
    facts = load_target(TARGET)
    files = TargetFiles.fetch(facts)
    with loaded_target(files, place(Request(device="cpu", dtype="float32"), facts, [])) as target:
        yield Rig(files, target)


@pytest.fixture(scope="module")
def trace(rig, tmp_path_factory):
    return rig.record(BUILT_IN_PROMPTS, tmp_path_factory.mktemp("trace") / "trace")


def test_the_example_is_healthy(trace):
    outcome = forge("smoke", EXAMPLE, "--target", TARGET, "--trace", trace.path, "--json")
    assert (outcome.status, outcome.json["verdict"]) == (0, "healthy")


def test_a_folder_with_a_gguf_file_runs_under_that_files_config(trace, tmp_path):
    exported = tmp_path / "gguf"
    assert forge("export", EXAMPLE, "-t", TARGET, "--for", "llama.cpp", "-o", exported).status == 0
    outcome = forge(
        "smoke", exported, "-t", TARGET, "--trace", trace.path, "--against", EXAMPLE, "--json"
    )
    assert outcome.json["config_source"].endswith(".gguf")
    assert outcome.json["against"]["difference_interval"] == [0, 0]


@pytest.mark.parametrize("wrong", [{"mask_token_id": 0}, {"rope_theta": 100.0}])
def test_a_wrong_value_is_seen_on_the_example(rig, trace, wrong):
    difference = paired_difference(rig.steps(EXAMPLE, trace), rig.steps(EXAMPLE, trace, **wrong))
    assert difference.interval[0] > 0


def test_trees_accept_what_ddtrees_own_loop_accepts(rig, trace):
    """The counts are those of `ddtree_generate` in liranringel/ddtree at c96427a."""
    drafter = rig.drafter(EXAMPLE)
    small, large = replay_trees(drafter, trace, drafter.spec.target_layer_ids, (8, 32))
    assert small[0][:7] == [8, 6, 8, 8, 6, 5, 3]
    assert large[0][:7] == [8, 8, 8, 8, 6, 3, 6]
    assert small[5][:25] == [int(digit) for digit in "2221322111221113113412212"]
    assert large[5][:21] == [int(digit) for digit in "232422222111311442212"]


def test_zlabs_loop_ours_and_the_trace_agree_at_every_step(rig, trace, monkeypatch):
    zlab = pytest.importorskip("dflash.model")
    monkeypatch.setattr(zlab, "_cuda_time", lambda: 0.0)
    drafter, rollout, stops = rig.drafter(EXAMPLE), trace.rollouts[3], rig.chat.stop_ids
    prompt = rollout.tokens[: rollout.prompt_length]
    loop = Speculator(rig.target, drafter, drafter.spec.target_layer_ids)
    ours = loop.decode(prompt, 48, stops, Sampler(Sampling()))
    theirs = zlab.dflash_generate(
        zlab_twin(drafter),
        rig.target.model,
        torch.tensor([prompt]),
        48,
        [*stops],
        return_stats=True,
    )
    assert ours.tokens == theirs.output_ids[0].tolist() == rollout.tokens
    assert ours.steps == theirs.acceptance_lengths == rig.steps(EXAMPLE, trace)[3]


def test_figures_measured_with_zlabs_loop_on_another_trainers_drafter(shared, rig, tmp_path):
    sample = shared / "sample"
    prompts = [Prompt.from_text(text) for text in json.loads((sample / "prompts.json").read_text())]
    trace = rig.record(prompts, tmp_path / "trace")
    for changes, length in [
        ({}, 2.64),
        ({"target_layer_ids": (1, 10, 18, 27)}, 2.59),
        ({"rope_theta": 1e7}, 2.14),
        ({"mask_token_id": 0}, 1.39),
    ]:
        steps = rig.steps(sample, trace, **changes)
        assert Acceptance.of(chain(*steps), 7).length == pytest.approx(length, abs=0.01)
