from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers as hf
from accelerate.utils import check_device_map, compute_module_sizes
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.random_pair import QWEN36_27B_TEXT
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.device_map import footprint
from dflash_forge.targets.devices import GIB, WORKING_BYTES, Machine, Request
from dflash_forge.targets.placement import Sizes, plan
from tests.support.targets import FAMILIES

DRAFTER = 1_730_000_000  # elements: 3.2 GiB in bfloat16


@cache
def meta_model(dtype=torch.bfloat16):
    """Qwen3.6-27B: 50.1 GiB in bfloat16, of which the embedding and the head are 2.4 each."""
    with torch.device("meta"):
        config = hf.Qwen3_5TextConfig(**QWEN36_27B_TEXT)
        return hf.AutoModelForCausalLM.from_config(config, dtype=dtype)


@cache
def sized(dtype, packed):
    whole = footprint(meta_model(dtype), dtype.itemsize)
    quarters = [replace(part, weights=part.weights // 4) for part in whole.body]
    return replace(whole, body=tuple(quarters)) if packed else whole


@cache
def module_bytes():
    return compute_module_sizes(meta_model())


LARGE = Sizes(sized, DRAFTER)


def machine(*gpus, cpu=128):
    return Machine(len(gpus), lambda index: int(gpus[index] * GIB), cpu * GIB)


def codes(placement):
    return [finding.code for finding in placement.findings]


def weights_on(placement, device):
    """As accelerate counts them."""
    return sum(module_bytes()[name] for name, at in placement.device_map.items() if at == device)


def test_two_gpus_with_31_gib_each_hold_the_27b_with_nothing_on_disk():
    placement = plan(Request(gpus=(0, 1)), LARGE, machine(31, 31))
    check_device_map(meta_model(), placement.device_map)
    assert set(placement.device_map.values()) == {0, 1}
    assert (placement.offloads, placement.findings) == (False, ())


@given(st.lists(st.floats(0, 70), min_size=1, max_size=4))
def test_every_byte_has_a_place_and_what_leaves_the_gpus_is_reported(free):
    placement = plan(Request(), LARGE, machine(*free, cpu=24))
    places = set(placement.device_map.values())
    assert sum(weights_on(placement, at) for at in places) == module_bytes()[""]
    assert placement.offloads == ("target-offloaded" in codes(placement))
    assert placement.offloads == bool(places & {"cpu", "disk"})
    for gpu in placement.gpus:
        drafter = 2 * DRAFTER if gpu == placement.home.index else 0
        needed = weights_on(placement, gpu) + drafter + WORKING_BYTES
        assert needed <= placement.planned[f"cuda:{gpu}"] <= free[gpu] * GIB


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parts_cover_every_family(family):
    with torch.device("meta"):
        model = FAMILIES[family]()
    whole = footprint(model, 4)
    check_device_map(model, {name: 0 for part in (whole.head, *whole.body) for name in part.names})
    assert whole.weights == compute_module_sizes(model)[""]


def test_the_emptier_gpu_takes_the_drafter_and_the_head():
    placement = plan(Request(gpus=(0, 2)), LARGE, machine(40, 80, 30))
    assert (placement.description, placement.dtype) == ("cuda:0, cuda:2", torch.bfloat16)
    assert (placement.home, placement.device_map["lm_head"]) == (torch.device("cuda:0"), 0)


def test_the_caches_of_a_batch_fit_on_each_gpu():
    free = (70, 5)
    placement = plan(Request(gpus=(0, 1)), LARGE, machine(*free))
    for gpu in placement.gpus:
        layers = sum(".layers." in name and at == gpu for name, at in placement.device_map.items())
        left = free[gpu] * GIB - placement.planned[f"cuda:{gpu}"] + WORKING_BYTES
        assert placement.spare * layers / 64 < left


def test_gpus_that_were_not_named_are_not_touched():
    only_one = Machine(4, {1: 80 * GIB}.__getitem__, 0)
    assert plan(Request(gpus=(1,)), LARGE, only_one).device_map == {"": 1}


@pytest.mark.parametrize(
    ("free", "chosen"), [((10, 79, 60), (1,)), ((40, 5, 40), (0, 2)), ((24, 24, 24, 3), (0, 1, 2))]
)
def test_without_flags_the_fewest_emptiest_gpus_are_used(free, chosen):
    assert plan(Request(), LARGE, machine(*free)).gpus == chosen


def test_busy_gpus_offload_and_name_those_that_would_fit():
    busy = machine(20, 12, 79)
    (finding,) = plan(Request(gpus=(0, 1)), LARGE, busy).findings
    assert finding.code == "target-offloaded" and "--gpus 2," in finding.fix
    assert not plan(Request(gpus=(2,)), LARGE, busy).offloads


def test_gpus_too_full_for_the_drafter_are_refused_if_they_were_asked_for():
    with pytest.raises(ForgeError) as refusal:
        plan(Request(gpus=(0, 1)), LARGE, machine(6, 1, 79))
    finding = refusal.value.finding
    assert finding.code == "gpu-memory-short"
    assert "5.6 GiB" in finding.message and "GPU 1 has 1.0 GiB free" in finding.message
    assert "--gpus 2," in finding.fix
    with pytest.raises(ForgeError, match="--device cpu"):
        plan(Request(device="cuda"), LARGE, machine(1, 0))
    placement = plan(Request(), LARGE, machine(1, 0))
    assert (placement.description, codes(placement)) == ("cpu", ["gpus-full"])


@pytest.mark.parametrize(("cpu", "where"), [(128, "in host memory."), (16, "on disk.")])
def test_a_target_larger_than_the_gpus_is_offloaded(cpu, where):
    placement = plan(Request(), LARGE, machine(24, cpu=cpu))
    amount = weights_on(placement, "disk" if "disk" in where else "cpu") / GIB
    assert f"{amount:.1f} GiB {where}" in placement.findings[0].message


def test_max_memory_caps_the_weights_on_each_gpu():
    placement = plan(Request(gpus=(0, 1), max_memory=12 * GIB), LARGE, machine(80, 80))
    assert all(11 * GIB < weights_on(placement, gpu) <= 12 * GIB for gpu in (0, 1))


@pytest.mark.parametrize(("free", "found"), [(80, []), (24, ["target-packed"])])
def test_quantized_weights_stay_packed_only_where_they_must(free, found):
    placement = plan(Request(), replace(LARGE, quantized=True), machine(free))
    assert (placement.packed, placement.offloads, codes(placement)) == (bool(found), False, found)


def test_the_drafter_of_a_float16_target_is_bfloat16_with_a_head_of_its_own():
    half, usual = (plan(Request(dtype=name), LARGE, machine(80)) for name in ("float16", None))
    assert (half.dtype, half.drafter_dtype) == (torch.float16, torch.bfloat16)
    assert half.planned["cuda:0"] - usual.planned["cuda:0"] >= module_bytes()["lm_head"]


@pytest.mark.parametrize(
    ("free", "dtype", "offloads"),
    [(256, torch.float32, False), (100, torch.bfloat16, False), (32, torch.bfloat16, True)],
)
def test_the_cpu_widens_or_offloads_by_what_fits(free, dtype, offloads):
    placement = plan(Request(device="cpu"), LARGE, machine(80, cpu=free))
    assert (placement.description, placement.dtype, placement.offloads) == ("cpu", dtype, offloads)
