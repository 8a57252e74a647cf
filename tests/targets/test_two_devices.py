"""smoke and recover in bfloat16 over two simulated GPUs, against the same runs on the CPU."""

from types import SimpleNamespace

import pytest
import torch

from dflash_forge import recover, smoke
from dflash_forge.core.sampling import Sampling
from dflash_forge.drafters.model import Vocabulary
from dflash_forge.measure.decode import Decoding, Sampler, Speculator
from dflash_forge.targets.machine import GIB
from dflash_forge.targets.model import TargetModel
from tests.support.models import CHAINED, DFLASH2, random_drafter
from tests.support.simulated_gpus import WrongDevice, simulated_gpus
from tests.support.targets import random_target, save_drafter, save_target
from tests.support.ticks import TICKS, ticking_clock

FREE = (8 * GIB, 8 * GIB)  # the second takes the drafter, the head and the last layers
RUN = {"prompts": ["abc def", "a longer question"], "dtype": "bfloat16"}


def saved_pair(folder, family, **changes):
    target = save_target(random_target(family).bfloat16(), folder / "target")
    drafter = save_drafter(random_drafter(**changes), folder / "drafter")
    return SimpleNamespace(drafter=drafter, target=target)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return saved_pair(
        tmp_path_factory.mktemp("pair"), "qwen3.5", target_layer_ids=(0, 3), **DFLASH2
    )


def smoke_on_two(pair, without_transfers_in=None, **options):
    with simulated_gpus(FREE, without_transfers_in) as gpus:
        report = smoke(pair.drafter, pair.target, gpus=[0, 1], max_new_tokens=5, **RUN, **options)
    return report, gpus


def recover_on_two(pair, without_transfers_in=None):
    with simulated_gpus(FREE, without_transfers_in) as gpus, ticking_clock():
        options = {"gpus": [0, 1], "budget": TICKS, "max_new_tokens": 6, **RUN}
        return recover(pair.drafter, pair.target, **options), gpus


def test_the_simulation_refuses_what_cuda_refuses():
    with simulated_gpus(FREE):
        host, first, second = (torch.ones(3, device=at) for at in ("cpu", "cuda:0", "cuda:1"))
        for mixed in (
            lambda: first + second,
            lambda: first[1:] * host[1:],
            lambda: torch.cat([first, second]),
            lambda: host[first.long()],
            lambda: first.numpy(),
        ):
            with pytest.raises(WrongDevice):
                mixed()
        assert (first[host.long()] * host.sum() + second.to(first)).device == first.device


@pytest.mark.parametrize("family", ["qwen3.5-multimodal", "llama", "gemma3"])
def test_smoke_gives_the_cpus_replies(family, tmp_path):
    pair = saved_pair(tmp_path, family)
    report, gpus = smoke_on_two(pair)
    on_cpu = smoke(pair.drafter, pair.target, device="cpu", max_new_tokens=5, **RUN)
    assert report.lossless and report.prompts == on_cpu.prompts
    assert min(gpus.products["cuda:0"], gpus.products["cuda:1"]) > 0
    assert report.planned_memory.keys() == {"cuda:0", "cuda:1"}


def test_smoke_compares_saves_and_replays(pair, tmp_path):
    live, _ = smoke_on_two(pair, against=pair.drafter, save_trace=tmp_path / "trace")
    with simulated_gpus(FREE):
        replayed = smoke(pair.drafter, pair.target, trace=tmp_path / "trace", gpus=[0, 1])
    assert live.lossless and live.against.outcome == "cannot tell apart"
    assert replayed.prompts == live.prompts


def test_smoke_samples(pair):
    report, _ = smoke_on_two(pair, temperature=0.7, top_k=5, top_p=0.9)
    assert [prompt.new_tokens for prompt in report.prompts] == [5, 5]


def test_smoke_runs_a_target_that_does_not_fit(pair):
    report, gpus = smoke_on_two(pair, max_memory="20KB")
    assert report.prompts == smoke_on_two(pair)[0].prompts
    assert sum(gpus.products.values()) > 0


@pytest.mark.slow
def test_recover_traces_over_both(pair):
    report, gpus = recover_on_two(pair)
    assert report.passes > 0 and report.to_json()["acceptance_length"] >= 1
    assert min(gpus.products["cuda:0"], gpus.products["cuda:1"]) > 0


@pytest.mark.parametrize(
    ("run", "function"),
    [
        (smoke_on_two, "_take"),  # the taps, to the drafter
        (smoke_on_two, "embed"),  # the anchor, to the embedding on the other GPU and back
        (smoke_on_two, "send_to_device"),  # a layer's inputs
        (recover_on_two, "send_to_device"),
    ],
)
def test_a_run_fails_without_one_of_its_transfers(pair, run, function):
    with pytest.raises(WrongDevice):
        run(pair, without_transfers_in=function)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3", {}), ("qwen3.5", DFLASH2), ("qwen3", CHAINED["rnn"]), ("qwen3", CHAINED["domino"])],
)
def test_the_host_waits_once_a_step(family, changes, temperature):
    model = random_target(family)
    with simulated_gpus(FREE) as gpus:
        target = TargetModel(model.to("cuda:0"), "cuda:0")
        drafter = random_drafter(vocabulary=Vocabulary(*target.tables()), **changes)
        speculator = Speculator(target, drafter.to("cuda:0"), drafter.config.target_layer_ids)
        reply = Decoding(speculator, [7, 30, 2], 20, (), Sampler(Sampling(temperature), "cuda:0"))
        reply.step()
        before = gpus.waits
        reply.step()
        assert gpus.waits - before == 1
