"""When to stop: a time budget, and Ctrl-C."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dflash_forge.core.progress import Countdown, Notice, Progress


class Stopped(Exception):
    """Unwinds the search, which keeps its best candidate so far."""


class Clock:
    def __init__(self, budget: float | None = None) -> None:
        self.budget = budget
        self.started = time.monotonic()
        self.interrupted = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def spent(self, share: float) -> bool:
        """Whether the user has asked to stop, or this share of the budget is gone."""
        return self.interrupted or (self.budget is not None and self.elapsed > share * self.budget)

    def counting_down(self, progress: Progress) -> Progress:
        """Progress that never shows more time left than the budget holds."""
        budget, began, last = self.budget, 0.0, 0
        if budget is None:
            return progress

        def show(stage: str, done: int, total: int) -> None:
            nonlocal began, last
            now = self.elapsed
            if isinstance(stage, Notice):
                return progress(stage, done, total)
            if done < last or not done:
                began = now
            last, left = done, max(budget - now, 0)
            if done:
                left = min(left, (now - began) * max(total - done, 0) / done)
            return progress(Countdown(stage), int(now), int(now) + int(left))

        return show

    @contextmanager
    def catching_interrupt(self) -> Iterator[None]:
        """The first Ctrl-C ends the work as a spent budget would. A second one raises as usual."""

        def note(*_: object) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        in_main = threading.current_thread() is threading.main_thread()
        if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
