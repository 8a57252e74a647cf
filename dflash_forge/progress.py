"""How slow work reports on itself."""

from __future__ import annotations

from collections.abc import Callable

# The stage, units done, and units in all. The count may go on from one stage to the next.
Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """For callers that show no progress."""
