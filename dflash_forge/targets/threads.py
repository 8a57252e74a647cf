"""Using only the cores that other processes leave free.

Every parallel operation ends by waiting for all of torch's threads. On a busy host one of them is
usually descheduled, and the wait lasts a time slice. A pass over a block has about a thousand such
operations, while a single token is too small for most of them to be split. So other load slows
verification far more than plain decoding, unless there are no more threads than free cores.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from dflash_forge.core.progress import Progress

INTERVAL = 0.25  # seconds; the kernel counts CPU time in hundredths


class Threads:
    def __init__(self) -> None:
        self.most = self.fewest = torch.get_num_threads()
        self.last = _reading()

    def adjust(self) -> None:
        """Follow the load since the last call. Cheap enough to call after every pass."""
        if time.perf_counter() - self.last[0] < INTERVAL:
            return
        before, self.last = self.last, _reading()
        wall, ours, idle = (now - then for now, then in zip(self.last, before, strict=True))
        # A quarter of a core that is taken already costs more than its thread gains.
        count = min(max(int((ours + idle) / wall + 0.25), 1), self.most)
        self.fewest = min(self.fewest, count)
        if count != torch.get_num_threads():
            torch.set_num_threads(count)

    def adjusting(self, progress: Progress) -> Progress:
        """`progress`, with an adjustment at every call."""

        def report(stage: str, done: int, total: int) -> None:
            self.adjust()
            progress(stage, done, total)

        return report


@contextmanager
def spare_threads() -> Iterator[Threads]:
    threads = Threads()
    try:
        yield threads
    finally:
        torch.set_num_threads(threads.most)


def _reading() -> tuple[float, float, float]:
    """Seconds on the clock, of this process on any core, and of idling on the cores it may use."""
    cores, process = psutil.cpu_times(percpu=True), psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(cores))
    idle = sum(
        times.idle + getattr(times, "iowait", 0)
        for index, times in enumerate(cores)
        if index in allowed
    )
    return time.perf_counter(), time.process_time(), idle
