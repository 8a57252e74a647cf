"""How much work a search does, and when it stops: on a time budget, or on Ctrl-C."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from dflash_forge.core.progress import Countdown, Notice, Progress

USUAL_PROMPTS, MOST_PROMPTS, FEWEST_PROMPTS = 48, 240, 20
SECONDS_A_PROMPT = 3
THOROUGH_SECONDS = 600
FEWEST_TOKENS = 24  # of each reply, whatever the budget
# The shares of the budget by which each stage ends. A last measurement cannot be skipped.
TRACING, SEARCHING, COSTING = 0.4, 0.9, 0.95


class Stopped(Exception):
    """Unwinds the search, which keeps its best reading so far."""


class Budget:
    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = seconds
        self.started = time.monotonic()
        self.interrupted = False

    @property
    def prompts(self) -> int:
        """Work is set by counts, not by the clock, so a run that finishes is repeatable."""
        if self.seconds is None:
            return USUAL_PROMPTS
        if self.seconds >= THOROUGH_SECONDS:
            return MOST_PROMPTS
        return max(FEWEST_PROMPTS, min(USUAL_PROMPTS, int(self.seconds / SECONDS_A_PROMPT)))

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def spent(self, share: float) -> bool:
        """Whether the user has asked to stop, or this share of the budget is gone."""
        is_late = self.seconds is not None and self.elapsed > share * self.seconds
        return self.interrupted or is_late

    def ending_replies(self, replies: int) -> Callable[[], bool]:
        """To be asked once for each token that the target writes."""
        written, owed = count(), FEWEST_TOKENS * replies
        return lambda: self.interrupted or (next(written) >= owed and self.spent(TRACING))

    def counting_down(self, progress: Progress) -> Progress:
        """Progress that never shows more time left than the budget holds."""
        budget, began, last = self.seconds, 0.0, 0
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
