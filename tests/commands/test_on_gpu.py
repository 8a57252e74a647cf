"""Each kind of drafter and each command, on a real GPU and over two simulated ones."""

from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from dflash_forge import Evaluator, compare, recover, smoke, tune
from dflash_forge.measure.chat import Chat
from dflash_forge.measure.prompts import Prompt
from dflash_forge.targets.machine import GIB
from dflash_forge.targets.placement import WORKING_BYTES
from tests.support.formats import target_at
from tests.support.models import CHAINED, DFLASH2, random_drafter
from tests.support.real_gpu import REAL, exact_float32
from tests.support.recover import ITS_TWIN, MASK, TRUTH, plant
from tests.support.simulated_gpus import simulated_gpus
from tests.support.stepwise import add_mtp_head, write_eagle3
from tests.support.targets import (
    fitted_drafter,
    plain_text,
    random_target,
    save_drafter,
    save_target,
)
from tests.support.ticks import TICKS, ticking_clock

BLOCKS = {"dflash2": DFLASH2, **{kind: CHAINED[kind] for kind in ("gated", "rnn", "domino")}}
KINDS = [*BLOCKS, "mtp", "eagle3"]
PROMPTS = ["abc def", "why not"]
TEXT = {"prompts": PROMPTS, "max_new_tokens": 6}


@pytest.fixture(params=["simulated", pytest.param("real", marks=REAL)])
def on_gpus(request):
    """Calls a command with its GPUs."""

    def call(command, *args, **options):
        is_real = request.param == "real"
        with exact_float32() if is_real else simulated_gpus([8 * GIB] * 2):
            return command(*args, gpus=[0] if is_real else [0, 1], **options)

    return call


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A hybrid target, a drafter that partly knows its replies, and a random one of each kind."""
    root, model = tmp_path_factory.mktemp("kinds"), random_target("qwen3.5")
    target = add_mtp_head(model, save_target(model, root / "target"))
    prompts = map(Chat(target_at(target)).encode, map(Prompt.from_text, PROMPTS))
    texts = [plain_text(model, prompt, 36) for prompt in prompts]
    kinds = {k: save_drafter(random_drafter(**spec), root / k) for k, spec in BLOCKS.items()}
    kinds |= {"mtp": "mtp", "eagle3": write_eagle3(root / "eagle3", rows=80)}
    fitted = save_drafter(fitted_drafter(model, texts, 12), root / "fitted")
    return SimpleNamespace(target=target, fitted=fitted, kinds=kinds)


def test_partly_accepted_blocks_are_rolled_back_as_on_the_cpu(on_gpus, saved):
    text = {"prompts": PROMPTS[:1], "max_new_tokens": 30}
    report = on_gpus(smoke, saved.fitted, saved.target, **text)
    assert report.lossless and 1.3 < report.acceptance.length < 5
    assert report.prompts == smoke(saved.fitted, saved.target, device="cpu", **text).prompts


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_each_kind_decodes_greedily_and_samples_in_bfloat16(on_gpus, saved, kind):
    text = {"prompts": PROMPTS[:1], "max_new_tokens": 4, "dtype": "bfloat16"}
    greedy = on_gpus(smoke, saved.kinds[kind], saved.target, **text)
    sampled = on_gpus(smoke, saved.kinds[kind], saved.target, temperature=0.7, top_k=5, **text)
    assert greedy.lossless, greedy.findings
    assert "drafter-not-finite" not in [finding.code for finding in greedy.findings]
    assert sampled.prompts[0].new_tokens == 4


def test_smoke_races_rivals_to_the_cpus_verdict(on_gpus, saved):
    text = {"prompts": ["One", "Two", "Three", "Four"], "max_new_tokens": 16}
    report = on_gpus(smoke, saved.fitted, saved.target, **text)
    on_cpu = smoke(saved.fitted, saved.target, device="cpu", **text)
    assert report.verdict == on_cpu.verdict
    assert len(report.rivals) == len(on_cpu.rivals) > 0


def test_compare_gives_the_cpus_ranking(on_gpus, saved):
    entries, options = [*saved.kinds.values(), saved.fitted], {"tree": [4, 16], **TEXT}
    report = on_gpus(compare, entries, saved.target, **options)
    assert report.ranking == compare(entries, saved.target, device="cpu", **options).ranking
    assert report.ranking[0].trees


@pytest.mark.parametrize(("dtype", "temperature"), [("bfloat16", 0.7), ("float16", 0)])
def test_compare_in_half_precision(on_gpus, saved, dtype, temperature):
    entries = [*saved.kinds.values(), saved.fitted]
    options = {"tree": [4], "dtype": dtype, "temperature": temperature, **TEXT}
    report = on_gpus(compare, entries, saved.target, **options)
    assert len(report.ranking) == len(entries) and report.settings.device.startswith("cuda")
    assert "drafter-not-finite" not in [finding.code for finding in report.findings]


@pytest.mark.parametrize("kind", ["dflash2", "rnn"])
def test_tune_times_steps(on_gpus, saved, kind, monkeypatch):
    monkeypatch.setattr("dflash_forge.measure.live.TIMING_ROUNDS", 1)
    options = {"time_here": True, "dtype": "bfloat16", **TEXT}
    report = on_gpus(tune, saved.kinds[kind], saved.target, **options)
    assert report.counts and all(count.step_seconds > 0 for count in report.counts)


def test_recover_reads_the_cpus_peaks_from_the_weights(on_gpus, saved):
    options = {"only": "taps", "dtype": "float32"}
    report = on_gpus(recover, saved.fitted, saved.target, **options)
    on_cpu = recover(saved.fitted, saved.target, device="cpu", **options)
    assert report.settings.device.startswith("cuda")
    for ours, theirs in zip(report.taps, on_cpu.taps, strict=True):
        assert ours.peak.scores == pytest.approx(theirs.peak.scores, rel=0.02, abs=0.02)


@pytest.mark.slow
def test_recover_finds_a_planted_config_in_bfloat16(on_gpus, tmp_path):
    planted = plant(tmp_path)
    (planted.drafter / "config.json").unlink()
    report = on_gpus(
        recover, planted.drafter, planted.target, trace=planted.trace, dtype="bfloat16"
    )
    assert report.complete and report.settings.device.startswith("cuda")
    assert tuple(report.fields["target_layer_ids"].value) == TRUTH.target_layer_ids
    assert report.fields["mask_token_id"].value in (MASK, ITS_TWIN)


@pytest.mark.parametrize("kind", ["rnn", "domino"])
@pytest.mark.slow
def test_recover_searches_with_a_chained_drafter(on_gpus, saved, kind):
    with ticking_clock():
        report = on_gpus(
            recover, saved.kinds[kind], saved.target, dtype="bfloat16", budget=TICKS, **TEXT
        )
    assert report.settings.device.startswith("cuda") and report.passes > 0


def test_recovers_planned_memory_counts_the_target_that_wrote_the_replies(on_gpus, saved):
    with ticking_clock():
        writing = on_gpus(recover, saved.fitted, saved.target, budget=TICKS, **TEXT)
    weights = (saved.target / "model.safetensors").stat().st_size
    on_gpu = [size - WORKING_BYTES for size in writing.planned_memory.values()]
    assert sum(on_gpu) > 0.8 * weights  # the rest of the file is its MTP head


@pytest.mark.slow
def test_the_evaluator_takes_weights_that_lie_on_a_gpu(on_gpus, saved):
    text, config = {"prompts": [*PROMPTS, "so"], "max_new_tokens": 30}, saved.fitted / "config.json"

    def evaluated(gpus):
        stored = load_file(saved.fitted / "model.safetensors")
        weights = {name: each.to("cuda:0") for name, each in stored.items()}
        evaluator = Evaluator(saved.target, gpus=gpus, **text)
        return [evaluator.score(weights, config) for _ in range(2)]

    expected = smoke(saved.fitted, saved.target, device="cpu", **text)
    for report in on_gpus(evaluated):
        assert report.rivals and report.settings.device.startswith("cuda")
        assert report.prompts == expected.prompts


@pytest.mark.slow
def test_why_replays_its_changes_on_a_gpu(on_gpus, saved):
    text = {"prompts": [*PROMPTS, "so"], "max_new_tokens": 30, "why": True}
    on_cpu = compare([saved.fitted], saved.target, device="cpu", **text)
    assert on_gpus(compare, [saved.fitted], saved.target, **text).why == on_cpu.why != ()
