import sys

import psutil
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.targets import cpu, tensors


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_threads_follow_the_cores_that_others_leave(four_threads, monkeypatch):
    # Seconds so far: on the clock, ours, idle.
    readings = iter([(0, 0, 0), (1, 2.1, 0), (2, 2.5, 0), (3, 3.5, 6.9)])
    monkeypatch.setattr(cpu, "_times", lambda: next(readings))
    monkeypatch.setattr(cpu, "INTERVAL", 0)
    counts = []
    with cpu.spare_threads() as following:
        for _ in range(3):
            following.adjust()
            counts.append(torch.get_num_threads())
        torch.set_num_threads(1)
    assert (counts, following.fewest, torch.get_num_threads()) == ([2, 1, 4], 1, 4)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (7,), (2, 3), (2, 1, 4), (cpu.FEW_ROWS + 1,)])
def test_a_rearranged_model_computes_the_same(shape, bias):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 50, bias=bias))
    hidden = torch.randn(*shape, 6)
    expected = model(hidden)
    cpu.lay_out_for_blocks(model, head=model[1])
    torch.testing.assert_close(model(hidden), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size of one mapping")
def test_a_mapped_head_does_not_stay_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "RESIDENT_BYTES", 5000)
    torch.manual_seed(0)
    path, head = tmp_path / "head.safetensors", torch.randn(1000, 32).bfloat16()
    save_file({"head": head}, path)
    mapped = tensors.Reader("cpu").in_place(open_checkpoint(path).tensors["head"])
    hidden = torch.randn(2, 3, 32).bfloat16()
    for _ in range(2):
        torch.testing.assert_close(cpu.head_product(hidden, mapped), F.linear(hidden, head))
        assert [m.rss for m in psutil.Process().memory_maps() if m.path == str(path)] == [0]


@pytest.fixture
def without_bfloat16(monkeypatch):
    monkeypatch.setattr(cpu, "has_native_bfloat16", lambda: False)
    monkeypatch.setattr(cpu, "WIDENED_PIECE", 100)
    monkeypatch.setattr(cpu, "FEWEST_WIDENED_ROWS", 3)
    torch.manual_seed(0)
    with cpu.widened_products(torch.device("cpu"), torch.bfloat16):
        yield


@pytest.mark.parametrize("is_x86", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3)])
def test_widened_products_are_float32s_rounded_once(shape, is_x86, without_bfloat16, monkeypatch):
    if not is_x86:
        monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: False)
    weight, rows = torch.randn(50, 32).bfloat16(), torch.randn(*shape, 32).bfloat16()
    with torch.profiler.profile(record_shapes=True) as profile:
        product = F.linear(rows, weight)
    products = [event for event in profile.events() if "linear" in event.name]
    assert {event.input_shapes[0][0] for event in products} == {3, 2}
    torch.testing.assert_close(product, (rows.float() @ weight.float().T).bfloat16())


def test_a_gradient_passes_a_widened_product_that_keeps_no_piece(without_bfloat16):
    weight, rows, above = (torch.randn(size).bfloat16() for size in ((50, 32), (4, 32), (4, 50)))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        product = F.linear(rows.requires_grad_(), weight)
    product.backward(above)
    torch.testing.assert_close(rows.grad, (above.float() @ weight.float()).bfloat16())
    assert torch.float32 not in {each.dtype for each in kept}
