import pytest
import torch

from dflash_forge.findings import ForgeError
from dflash_forge.runtime.devices import GIB, Machine, Request, Sizes, out_of_memory_advice, plan

LARGE = Sizes(target=27 * 10**9, drafter=3 * 10**9)  # 50.3 and 5.6 GiB in bfloat16


def machine(*gpus, cpu=128):
    return Machine(len(gpus), lambda index: gpus[index] * GIB, cpu * GIB)


def codes(placement):
    return [finding.code for finding in placement.findings]


def test_named_gpus_share_the_target_and_the_emptier_takes_the_drafter():
    placement = plan(Request(gpus=(0, 2)), LARGE, machine(40, 80, 30))
    assert (placement.description, placement.dtype) == ("cuda:0, cuda:2", torch.bfloat16)
    assert placement.home == torch.device("cuda:0")
    assert placement.budgets == {0: 38 * GIB - 6 * 10**9, 2: 28 * GIB}
    assert not placement.offloads


def test_gpus_that_were_not_named_are_not_touched():
    only_one = Machine(4, {1: 80 * GIB}.__getitem__, 0)
    assert plan(Request(gpus=(1,)), LARGE, only_one).gpus == (1,)


@pytest.mark.parametrize(
    ("free", "chosen"), [((10, 79, 60), (1,)), ((40, 5, 40), (0, 2)), ((24, 24, 24, 3), (0, 1, 2))]
)
def test_without_flags_the_fewest_emptiest_gpus_are_used(free, chosen):
    assert plan(Request(), LARGE, machine(*free)).gpus == chosen


def test_busy_gpus_are_refused_with_what_would_fit():
    busy = machine(20, 12, 79)
    with pytest.raises(ForgeError) as refusal:
        plan(Request(gpus=(0, 1)), LARGE, busy)
    finding = refusal.value.finding
    assert finding.code == "gpu-memory-short"
    assert "50.3 GiB" in finding.message and "GPU 1 has 12.0 GiB free" in finding.message
    assert "--gpus 2," in finding.fix and "--max-memory 12GiB" in finding.fix
    assert plan(Request(gpus=(0, 1), max_memory=12 * GIB), LARGE, busy).offloads


@pytest.mark.parametrize(("cpu", "where"), [(128, "to the CPU."), (16, "to the CPU and disk.")])
def test_a_target_larger_than_the_gpus_is_offloaded(cpu, where):
    placement = plan(Request(), LARGE, machine(24, cpu=cpu))
    assert list(placement.budgets) == [0, "cpu"]
    assert where in placement.findings[0].message


def test_full_gpus_leave_the_cpu_unless_cuda_was_asked_for():
    placement = plan(Request(), LARGE, machine(1, 0))
    assert (placement.description, codes(placement)) == ("cpu", ["gpus-full"])
    with pytest.raises(ForgeError, match="--device cpu"):
        plan(Request(device="cuda"), LARGE, machine(1, 0))


@pytest.mark.parametrize(
    ("free", "dtype", "offloads"),
    [(256, torch.float32, False), (100, torch.bfloat16, False), (32, torch.bfloat16, True)],
)
def test_the_cpu_widens_or_offloads_by_what_fits(free, dtype, offloads):
    placement = plan(Request(device="cpu"), LARGE, machine(80, cpu=free))
    assert (placement.description, placement.dtype, placement.offloads) == ("cpu", dtype, offloads)


@pytest.mark.parametrize("spelling", ["0,1", "0, 1", " 1 0 ", "0,1,1,", [1, 0]])
def test_gpu_lists(spelling, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert Request.parse(gpus=spelling).gpus == (0, 1)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"gpus": "0,2"}, "gpu-not-found"),
        ({"device": "cuda:5"}, "gpu-not-found"),
        ({"gpus": ""}, "option-invalid"),
        ({"gpus": "-1"}, "option-invalid"),
        ({"gpus": "all"}, "option-invalid"),
        ({"gpus": "0", "device": "cpu"}, "option-invalid"),
        ({"device": "tpu"}, "option-invalid"),
        ({"dtype": "int4"}, "option-invalid"),
        ({"max_memory": "20"}, "option-invalid"),
    ],
)
def test_bad_requests(options, code, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ForgeError) as refusal:
        Request.parse(**options)
    assert refusal.value.finding.code == code


def test_sizes():
    sizes = [Request.parse(max_memory=text).max_memory for text in ("1.5GiB", "20 mb", "2G")]
    assert sizes == [3 * GIB // 2, 20 * 10**6, 2 * 10**9]


def test_running_out_of_memory_is_advice():
    with pytest.raises(ForgeError, match="--max-memory"), out_of_memory_advice():
        torch.empty(1 << 58, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="something else"), out_of_memory_advice():
        raise RuntimeError("something else")
