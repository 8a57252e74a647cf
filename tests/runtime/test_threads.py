import pytest
import torch

from dflash_forge.targets import threads


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_threads_follow_the_cores_that_others_leave(four_threads, monkeypatch):
    # Seconds so far: on the clock, ours, idle.
    readings = iter([(0, 0, 0), (1, 2.1, 0), (2, 2.5, 0), (3, 3.5, 6.9)])
    monkeypatch.setattr(threads, "_reading", lambda: next(readings))
    monkeypatch.setattr(threads, "INTERVAL", 0)
    counts = []
    with threads.spare_threads() as following:
        for _ in range(3):
            following.adjust()
            counts.append(torch.get_num_threads())
        torch.set_num_threads(1)
    assert (counts, following.fewest, torch.get_num_threads()) == ([2, 1, 4], 1, 4)
