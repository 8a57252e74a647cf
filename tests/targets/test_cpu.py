import pytest
import torch
from torch import nn

from dflash_forge.targets import cpu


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


def test_widened_products_are_float32s_rounded_once(monkeypatch):
    monkeypatch.setattr(cpu, "has_native_bfloat16", lambda: False)
    monkeypatch.setattr(cpu, "WIDENED_PIECE", 100)
    torch.manual_seed(0)
    linear, rows = torch.nn.Linear(32, 50, bias=False).bfloat16(), torch.randn(2, 3, 32).bfloat16()
    with (
        torch.profiler.profile(record_shapes=True) as profile,
        cpu.widened_products(torch.device("cpu"), torch.bfloat16),
    ):
        product = linear(rows)
    products = [event for event in profile.events() if event.name == "aten::linear"]
    assert {event.input_shapes[1][0] for event in products} == {3, 2}
    torch.testing.assert_close(product, (rows.float() @ linear.weight.float().T).bfloat16())
