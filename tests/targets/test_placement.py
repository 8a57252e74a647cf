import json
from dataclasses import replace

import pytest
import torch
from accelerate.utils import check_device_map, compute_module_sizes
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from dflash_forge import trace
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.gpus import Gpus
from dflash_forge.targets.machine import GIB, Machine, PlacementOptions, out_of_memory_advice
from dflash_forge.targets.placement import WORKING_BYTES, Planner
from dflash_forge.targets.size import footprint
from tests.support.large_pair import DRAFTER, DRAFTERS, LARGE, meta_model, module_bytes
from tests.support.targets import FAMILIES, random_target, save_target


def planner(machine, size=LARGE, **options):
    return Planner(size, PlacementOptions(**options), machine)


def live(machine, size=LARGE, **options):
    return planner(machine, size, **options).live(DRAFTERS)


def machine(*gpus, cpu=128):
    sound = Gpus(int)
    sound.free = lambda named: {index: int(size * GIB) for index, size in enumerate(gpus)}
    sound.open = lambda index: True
    return Machine(sound, cpu * GIB, cpu * GIB)


def codes(placement):
    return [finding.code for finding in placement.findings]


def weights_on(placement, device):
    """As accelerate counts them."""
    return sum(module_bytes()[name] for name, at in placement.device_map.items() if at == device)


def test_two_gpus_with_31_gib_each_hold_the_27b_with_nothing_on_disk():
    placement = live(machine(31, 31), gpus=(0, 1))
    check_device_map(meta_model(), placement.device_map)
    assert set(placement.device_map.values()) == {0, 1}
    assert (placement.offloads, placement.findings) == (False, ())


def test_a_long_text_is_charged_its_cache_in_the_attention_layers():
    """The 27B has 16 of them, which keep 64 KiB for a token."""
    short, long = (planner(machine(79)).live(DRAFTERS, n).planned for n in (100, 4096 + 32_768))
    assert long["cuda:0"] - short["cuda:0"] == 2 * GIB
    assert [planner(machine(56)).alone(n).streams for n in (4096, 131_072)] == [False, True]


@pytest.mark.parametrize("family", ["gemma3", "gpt-oss"])
def test_the_cache_of_a_sliding_layer_does_not_grow(family):
    layers = footprint(random_target(family), 2).body[1:]
    assert [bool(each.growth) for each in layers] == [False, True] * 2


@given(st.lists(st.floats(0, 70), min_size=1, max_size=4))
def test_every_byte_has_a_place_and_what_leaves_the_gpus_is_reported(free):
    placement = live(machine(*free, cpu=24))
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
    assert (
        sum(part.weights for part in (whole.head, *whole.body)) == compute_module_sizes(model)[""]
    )


def test_the_emptier_gpu_takes_the_drafter_and_the_head():
    placement = live(machine(40, 80, 30), gpus=(0, 2))
    assert (placement.description, placement.dtype) == ("cuda:0, cuda:2", torch.bfloat16)
    assert (placement.home, placement.device_map["lm_head"]) == (torch.device("cuda:0"), 0)


def test_the_caches_of_a_batch_fit_on_each_gpu():
    free = (70, 5)
    placement = live(machine(*free), gpus=(0, 1))
    for gpu in placement.gpus:
        layers = sum(".layers." in name and at == gpu for name, at in placement.device_map.items())
        left = free[gpu] * GIB - placement.planned[f"cuda:{gpu}"] + WORKING_BYTES
        assert placement.spare * layers / 64 < left


@pytest.mark.parametrize(
    ("free", "chosen"), [((10, 79, 60), (1,)), ((40, 5, 40), (0, 2)), ((24, 24, 24, 3), (0, 1, 2))]
)
def test_without_flags_the_fewest_emptiest_gpus_are_used(free, chosen):
    assert live(machine(*free)).gpus == chosen


def test_busy_gpus_offload_and_name_those_that_would_fit():
    busy = machine(20, 12, 79)
    (finding,) = live(busy, gpus=(0, 1)).findings
    assert finding.code == "target-offloaded" and "--gpus 2," in finding.fix
    assert not live(busy, gpus=(2,)).offloads


def test_gpus_too_full_for_the_drafter_are_refused_if_they_were_asked_for():
    with pytest.raises(ForgeError) as refusal:
        live(machine(6, 1, 79), gpus=(0, 1))
    finding = refusal.value.finding
    assert finding.code == "gpu-memory-short"
    assert "5.6 GiB" in finding.message and "GPU 1 has 1.0 GiB free" in finding.message
    assert "--gpus 2," in finding.fix
    with pytest.raises(ForgeError, match="--device cpu"):
        live(machine(1, 0), device="cuda")
    placement = live(machine(1, 0))
    assert (placement.description, codes(placement)) == ("cpu", ["gpus-full"])


@pytest.mark.parametrize(("cpu", "where"), [(128, "in host memory."), (16, "on disk.")])
def test_a_target_larger_than_the_gpus_is_offloaded(cpu, where):
    placement = live(machine(24, cpu=cpu))
    amount = weights_on(placement, "disk" if "disk" in where else "cpu") / GIB
    assert f"{amount:.1f} GiB {where}" in placement.findings[0].message


def test_max_memory_caps_the_weights_on_each_gpu():
    placement = live(machine(80, 80), gpus=(0, 1), max_memory=12 * GIB)
    assert all(11 * GIB < weights_on(placement, gpu) <= 12 * GIB for gpu in (0, 1))


@pytest.mark.parametrize(("free", "found"), [(80, []), (24, ["target-packed"])])
def test_quantized_weights_stay_packed_only_where_they_must(free, found):
    placement = live(machine(free), replace(LARGE, quantized=True))
    assert (placement.packed, placement.offloads, codes(placement)) == (bool(found), False, found)


def test_the_drafter_of_a_float16_target_is_bfloat16_with_a_head_of_its_own():
    half, usual = (live(machine(80), dtype=name) for name in ("float16", None))
    assert (half.dtype, half.drafter_dtype) == (torch.float16, torch.bfloat16)
    assert half.planned["cuda:0"] - usual.planned["cuda:0"] >= module_bytes()["lm_head"]


@pytest.mark.parametrize(
    ("free", "dtype", "offloads"),
    [(256, torch.float32, False), (100, torch.bfloat16, False), (32, torch.bfloat16, True)],
)
def test_the_cpu_widens_or_offloads_by_what_fits(free, dtype, offloads):
    placement = live(machine(80, cpu=free), device="cpu")
    assert (placement.description, placement.dtype, placement.offloads) == ("cpu", dtype, offloads)


@pytest.mark.parametrize(
    ("free", "longest", "device"),
    [((1, 3), 100, "cuda:1"), ((1, 1), 100, "cpu"), ((3,), 30_000, "cpu")],
)
def test_a_streamed_pass_uses_a_gpu_that_has_room_for_one_layer(free, longest, device):
    placement = planner(machine(*free)).streamed(longest)
    assert (placement.description, placement.streams) == (device, True)
    assert codes(placement) == ["gpus-full"] * (device == "cpu")
    if device == "cpu":
        with pytest.raises(ForgeError) as refusal:
            planner(machine(*free), gpus=(0,)).streamed(longest)
        assert refusal.value.finding.code == "gpu-memory-short"


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_large_target_is_widened_where_the_cpu_lacks_bfloat16(native, dtype, monkeypatch):
    monkeypatch.setattr("dflash_forge.targets.placement.has_native_bfloat16", lambda: native)
    placement = planner(machine(cpu=20)).streamed(100)
    assert (placement.dtype, placement.states_dtype) == (dtype, torch.bfloat16)


@pytest.mark.parametrize(("free", "streams"), [(80, False), (24, True), (3, True)])
def test_the_target_alone_is_held_if_it_fits_and_else_streamed(free, streams):
    placement = planner(machine(free), gpus=(0,)).alone(100)
    assert (placement.description, placement.streams) == ("cuda:0", streams)
    assert codes(placement) == ["target-offloaded"] * streams


def test_a_replay_leaves_a_full_gpu_only_if_the_target_has_a_use_for_it():
    full = planner(machine(3, cpu=64), gpus=(0,))
    placement = full.replay(DRAFTERS, target_runs=True)
    assert (placement.description, codes(placement)) == ("cpu", ["gpus-full"])
    assert placement.dtype == torch.bfloat16  # though its head would fit in float32
    with pytest.raises(ForgeError):
        full.replay(DRAFTERS, target_runs=False)


@pytest.mark.parametrize(("limit", "dtype"), [("max", torch.float32), ("99999", torch.bfloat16)])
def test_a_streamed_pass_obeys_a_containers_memory_limit(limit, dtype, tmp_path, monkeypatch):
    target = save_target(random_target().bfloat16(), tmp_path / "target")
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr("dflash_forge.targets.machine.CGROUP", tmp_path)
    chat = [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "def"}]
    (tmp_path / "text.jsonl").write_text(json.dumps({"messages": chat}))
    trace(target, output=tmp_path / "trace", text=tmp_path / "text.jsonl", device="cpu")
    states = load_file(tmp_path / "trace").values()
    assert {each.dtype for each in states if each.is_floating_point()} == {dtype}


@pytest.mark.parametrize("spelling", ["0,1", "0, 1", " 1 0 ", "0,1,1,", [1, 0]])
def test_gpu_lists(spelling, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert PlacementOptions.parse(gpus=spelling).gpus == (0, 1)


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
def test_bad_options(options, code, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ForgeError) as refusal:
        PlacementOptions.parse(**options)
    assert refusal.value.finding.code == code


def test_sizes():
    sizes = [
        PlacementOptions.parse(max_memory=text).max_memory for text in ("1.5GiB", "20 mb", "2G")
    ]
    assert sizes == [3 * GIB // 2, 20 * 10**6, 2 * 10**9]


def test_running_out_of_memory_is_advice():
    with pytest.raises(ForgeError, match="--max-memory"), out_of_memory_advice():
        torch.empty(1 << 58, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="something else"), out_of_memory_advice():
        raise RuntimeError("something else")
