"""Which GPUs are opened, why one cannot be used, and memory that a GPU shares with the host."""

import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch

from dflash_forge import smoke
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.gpus import CONTEXT_BYTES, Gpus
from dflash_forge.targets.machine import GIB, Machine, PlacementOptions
from dflash_forge.targets.placement import Planner
from tests.support.large_pair import DRAFTERS, LARGE, sized
from tests.support.models import random_drafter
from tests.support.real_gpu import REAL
from tests.support.simulated_gpus import simulated_gpus
from tests.support.targets import random_target, save_drafter, save_target

# From c10/cuda/CUDAFunctions.cpp, and cudaGetErrorString.
OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU "
    "driver by downloading and installing a new version from the URL: http://www.nvidia.com"
)
MISMATCH = (
    "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling "
    "NumCudaDevices() that might have already set an error? Error 803: system has unsupported "
    "display driver / cuda driver combination"
)
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel"
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nCUDA kernel errors might"


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Installs one that prints these rows. Until then there is none."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(*rows):
        (program := tmp_path / "nvidia-smi").write_text(
            "#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows)
        )
        program.chmod(0o755)

    return install


@pytest.fixture
def gpus_with(nvidia_smi, monkeypatch, tmp_path):
    """By the GiB that are free. nvidia-smi lists them backwards, after a hidden one."""
    monkeypatch.setattr("dflash_forge.targets.machine.CGROUP", tmp_path)
    for dtype in (torch.bfloat16, torch.float32):
        sized(dtype, False)  # the simulation would slow this down

    @contextmanager
    def machine(*free, host=128, mig="[N/A]", **options):
        rows = [f"GPU-uuid-{at}, {int(size * 1024)}, {mig}" for at, size in enumerate(free)]
        nvidia_smi("GPU-hidden, 140000, Disabled", *reversed(rows))
        memory = SimpleNamespace(available=host * GIB, total=128 * GIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        with simulated_gpus([int(size * GIB) for size in free], **options) as gpus:
            yield gpus

    return machine


def planner(**options):
    return Planner(LARGE, PlacementOptions(**options), Machine.here())


def codes(placement):
    return [finding.code for finding in placement.findings]


def refusal(plan, *arguments):
    with pytest.raises(ForgeError) as raised:
        plan(*arguments)
    return raised.value.finding


@pytest.mark.parametrize(
    ("free", "named", "opened"),
    [
        ((1, 79, 79), (2,), {2}),
        ((1, 79, 20), (2,), {2}),
        ((1, 60, 79), None, {2}),
        ((40, 5, 40), None, {0, 2}),
        ((1, 1, 1), None, set()),
    ],
)
def test_only_the_chosen_gpus_are_opened(gpus_with, free, named, opened):
    with gpus_with(*free) as gpus:
        assert set(planner(gpus=named).live(DRAFTERS).gpus) == gpus.contexts == opened


def test_a_streamed_pass_beside_a_server_opens_one_gpu(gpus_with):
    with gpus_with(10, 10, 10) as gpus:
        placement = planner().alone(100)
    assert placement.streams and set(placement.gpus) == gpus.contexts


def test_a_refusal_names_a_better_gpu_and_opens_none(gpus_with):
    with gpus_with(79, 1, 1) as gpus:
        assert "--gpus 0," in refusal(planner(gpus=(2,)).live, DRAFTERS).fix
    assert not gpus.contexts


@pytest.mark.parametrize(
    "rows", [(), ("GPU-uuid-2, 80000, Enabled",), ("GPU-uuid-2, [N/A], [N/A]",)]
)
def test_where_nvidia_smi_cannot_tell_only_named_gpus_are_asked(gpus_with, nvidia_smi, rows):
    with gpus_with(79, 79, 20) as gpus:
        nvidia_smi(*rows)
        assert planner(gpus=(2,)).live(DRAFTERS).offloads
    assert gpus.contexts == {2}


def test_without_nvidia_smi_no_other_gpu_is_even_described(gpus_with, nvidia_smi):
    with gpus_with(79, 79, 79) as gpus:
        nvidia_smi()
        gpus.call = lambda _, index: index == 2 or pytest.fail(f"GPU {index} was asked")
        assert planner(gpus=(2,)).live(DRAFTERS).gpus == (2,)


def test_the_cpu_is_chosen_without_a_word_to_cuda(gpus_with):
    with gpus_with(79) as gpus:
        gpus.faults["init", 0] = OLD_DRIVER
        assert codes(planner(device="cpu").live(DRAFTERS)) == []


@pytest.mark.slow
@pytest.mark.parametrize(("options", "opened"), [({"gpus": "2"}, {2}), ({"device": "cpu"}, set())])
def test_a_whole_run_keeps_to_its_gpu_and_restores_the_callers(
    gpus_with, tmp_path, options, opened
):
    target = save_target(random_target(), tmp_path / "target")
    drafter = save_drafter(random_drafter(), tmp_path / "drafter")
    with gpus_with(79, 79, 8) as gpus:
        gpus.current = 1
        smoke(drafter, target, prompts=["abc"], max_new_tokens=3, temperature=1, **options)
    assert (gpus.contexts, gpus.current) == (opened, 1)


@pytest.mark.parametrize(
    ("call", "words", "cause", "advice"),
    [
        ("init", OLD_DRIVER, "too old (found version 12080).", "Update the driver"),
        ("init", MISMATCH, "Error 803", "Reboot"),
        ("init", "CUDA unknown error", "CUDA unknown error", "Check the driver"),
        ("kernel", NO_KERNEL, "no kernel image", "architecture"),
        ("context", BUSY, "busy or unavailable", "exclusive"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_not_called_full(gpus_with, call, words, cause, advice):
    with gpus_with(79, 79) as gpus:
        gpus.faults = {(call, index): words for index in (0, 1)}
        for placement in (planner().live(DRAFTERS), planner().streamed(100)):
            (finding,) = placement.findings
            assert (placement.description, finding.code) == ("cpu", "gpu-unusable")
            assert "GPU 0, 1 " in finding.message
            assert cause in finding.message and advice in finding.fix
        for options in ({"gpus": (1,)}, {"device": "cuda"}):
            finding = refusal(planner(**options).live, DRAFTERS)
            assert (finding.code, finding.severity) == ("gpu-unusable", "error")


@pytest.mark.parametrize(
    ("words", "found"), [(BUSY, ["gpu-unusable"]), ("CUDA error: out of memory", [])]
)
def test_the_next_gpu_stands_in_for_one_that_does_not_open(gpus_with, words, found):
    with gpus_with(79, 70) as gpus:
        gpus.faults["context", 0] = words
        placement = planner().live(DRAFTERS)
    assert (placement.gpus, codes(placement)) == ((1,), found)


@pytest.mark.parametrize(("words", "found"), [(NO_DRIVER, []), (MISMATCH, ["gpu-unusable"])])
def test_where_torch_counts_no_gpu_it_is_asked_why(gpus_with, monkeypatch, words, found):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    with gpus_with() as gpus:
        gpus.faults["init", 0] = words
        assert codes(planner().streamed(100)) == found


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="this torch has CUDA")
def test_a_torch_without_cuda_is_named_only_beside_a_gpu(nvidia_smi):
    assert codes(planner().streamed(100)) == []
    nvidia_smi("GPU-a, 80000, Disabled")
    (finding,) = planner().streamed(100).findings
    assert finding.code == "gpu-unusable" and "CUDA build" in finding.fix


@pytest.mark.parametrize(("integrated", "offloads"), [(True, False), (False, True)])
def test_the_page_cache_is_free_for_a_gpu_that_shares_it(gpus_with, integrated, offloads):
    with gpus_with(41, host=115, integrated=integrated):  # a DGX Spark after a download
        assert planner().live(DRAFTERS).offloads == offloads


def test_shared_memory_is_counted_once(gpus_with):
    with gpus_with(45, host=45, integrated=True):
        placement = planner().live(DRAFTERS)
    assert set(placement.device_map.values()) == {0, "disk"}
    assert placement.planned["cuda:0"] < 45 * GIB


def test_the_cpu_is_no_way_out_of_shared_memory(gpus_with):
    with gpus_with(1, host=1, integrated=True):
        finding = refusal(planner().streamed, 100)
    assert finding.code == "gpu-memory-short" and "--device cpu" not in finding.fix


@pytest.mark.parametrize("index", [pytest.param(0, marks=REAL)])
def test_nvidia_smi_and_cuda_agree_on_a_real_gpu(index):
    with Gpus(lambda: psutil.virtual_memory().available) as gpus:
        assert gpus.open(index)
        free = gpus.free((index,))[index]
    assert gpus.shared or abs(free - torch.cuda.mem_get_info(index)[0]) < CONTEXT_BYTES


@pytest.mark.parametrize(
    "order", [pytest.param(each, marks=REAL) for each in ("PCI_BUS_ID", "FASTEST_FIRST")]
)
def test_a_real_run_has_a_context_only_on_its_gpu(order, tmp_path):
    target = save_target(random_target(), tmp_path / "target")
    drafter = save_drafter(random_drafter(), tmp_path / "drafter")
    script = """
import sys, torch, dflash_forge
every = range(torch.cuda.device_count())
opened = lambda: [index for index in every if torch._C._cuda_hasPrimaryContext(index)]
dflash_forge.smoke(*sys.argv[1:], prompts=["abc"], max_new_tokens=3, gpus=[every[-1]])
assert opened() == [every[-1]], opened()
"""
    environment = {**os.environ, "CUDA_DEVICE_ORDER": order}
    subprocess.run([sys.executable, "-c", script, drafter, target], check=True, env=environment)
