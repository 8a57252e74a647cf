"""How slow work reports on itself."""

from __future__ import annotations

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # the stage, units done, units in all


def silent(stage: str, done: int, total: int) -> None:
    """For callers that show no progress."""
