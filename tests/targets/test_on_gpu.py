"""What a GPU computes, against the CPU. Where the simulation can follow, it runs there too."""

import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_forge import smoke
from dflash_forge.core.sampling import Sampling
from dflash_forge.drafters.dflash import model as dflash
from dflash_forge.drafters.model import Vocabulary
from dflash_forge.measure.decode import Decoding, Sampler, Speculator
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.machine import GIB
from dflash_forge.targets.model import TargetModel, load_model
from dflash_forge.targets.streamed import StreamedTarget
from tests.support.formats import FORMATS, TOKENS, logits_of, target_at
from tests.support.models import CHAINED, DFLASH2, random_drafter
from tests.support.real_gpu import REAL, exact_float32
from tests.support.simulated_gpus import simulated_gpus
from tests.support.targets import FAMILIES, random_target, save_drafter, save_target

GPU = torch.device("cuda:0")
WAITING = [("qwen3", {}), ("qwen3.5", DFLASH2), *(("qwen3", CHAINED[k]) for k in ("rnn", "domino"))]
real_only = pytest.mark.parametrize("gpu", [pytest.param("real", marks=REAL)], indirect=True)


@pytest.fixture(params=["simulated", pytest.param("real", marks=REAL)])
def gpu(request):
    """A context in which there is a GPU."""
    return simulated_gpus([8 * GIB]) if request.param == "simulated" else exact_float32()


def started_reply(family, temperature=0, dtype=torch.float32, **changes):
    target = TargetModel(random_target(family).to(GPU, dtype), GPU)
    drafter = random_drafter(vocabulary=Vocabulary(*target.tables()), **changes)
    speculator = Speculator(target, drafter.to(GPU, dtype), drafter.config.target_layer_ids)
    reply = Decoding(speculator, [7, 30, 2], 30, (), Sampler(Sampling(temperature), GPU))
    reply.step()
    return reply


@pytest.mark.parametrize("name", sorted(x.name for x in FORMATS.glob("*-*")))
def test_each_format_decodes_as_on_the_cpu(gpu, name):
    weights, expected = target_at(FORMATS / name).weights, logits_of(FORMATS / name)
    with gpu:
        for where, packed in [(0, False), (0, True), ("cpu", True), ("disk", False)]:
            model = load_model(weights, torch.float32, GPU, {"": where}, packed=packed)
            logits = model(TOKENS.to(GPU)).logits.cpu()
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_streamed_pass_gives_the_cpus_states(gpu, family, tmp_path):
    model, text, taken = random_target(family), list(range(10, 30)), {}
    weights = target_at(save_target(model, tmp_path)).weights
    states = model(torch.tensor([text]), output_hidden_states=True).hidden_states
    with gpu:
        StreamedTarget(weights, GPU, torch.float32).run([text], [1, NORMED], taken.__setitem__)
    expected = {1: [states[2][0]], NORMED: [states[-1][0]]}
    torch.testing.assert_close(taken, expected, atol=2e-3, rtol=2e-3)


def test_a_drafter_that_would_overflow_float16_runs_beside_a_float16_target(gpu, tmp_path):
    drafter = random_drafter(**DFLASH2)
    drafter.layers[0].mlp.down_proj.weight *= 2e4
    pair = save_drafter(drafter, tmp_path / "d"), save_target(random_target(), tmp_path / "t")
    with gpu:
        overflowing = started_reply("qwen3", dtype=torch.float16, **DFLASH2)
        overflowing.drafting.drafter.layers[0].mlp.down_proj.weight *= 2e4
        overflowing.step()
        report = smoke(*pair, prompts=["abc"], max_new_tokens=4, gpus=[0], dtype="float16")
    assert [finding.code for finding in overflowing.finite.findings] == ["drafter-not-finite"]
    assert "drafter-not-finite" not in [finding.code for finding in report.findings]
    assert report.lossless


@real_only
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_lossless(gpu, family, dtype, tmp_path):
    target = save_target(random_target(family), tmp_path / "target")
    drafter = save_drafter(random_drafter(**DFLASH2), tmp_path / "drafter")
    report = smoke(drafter, target, against=drafter, max_new_tokens=12, gpus=[0], dtype=dtype)
    assert report.lossless, report.findings


@real_only
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("family", "changes"), WAITING)
def test_cuda_reports_one_wait_a_step(gpu, family, changes, temperature):
    reply = started_reply(family, temperature, **changes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            reply.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [(x.filename, x.lineno) for x in caught if "called a synchronizing" in str(x.message)]
    assert len(waits) == 1, waits


@real_only
def test_the_drafters_attention_has_a_fused_kernel(gpu, monkeypatch):
    reply = started_reply("qwen3", dtype=torch.bfloat16)
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    monkeypatch.setattr(dflash, "without_cudnn_attention", lambda: sdpa_kernel(fused))
    reply.step()  # raises where only the unfused kernel would do
    assert len(reply.steps) == 2
