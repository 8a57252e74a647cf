"""A limit on the whole of a call. A socket's timeout covers one read, and no name look-up."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def within(seconds: float | None, call: Callable[[], T]) -> T:
    """Raises TimeoutError, and leaves the call to end in the background."""
    results: list[T] = []
    failures: list[Exception] = []

    def work() -> None:
        try:
            results.append(call())
        except Exception as failure:
            failures.append(failure)

    # An executor's thread would keep the process from exiting.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(seconds)
    if results:
        return results[0]
    raise failures[0] if failures else TimeoutError
