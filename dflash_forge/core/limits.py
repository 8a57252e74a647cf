"""Limits on the size of an input, and on the time of a call."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# docs/inputs.md lists these; each is far above real use.
HEADER_BYTES = 100_000_000  # the safetensors format's own limit
TENSORS = 200_000
EXPANDED_CHARACTERS = 200_000  # of all the variables in a launch line
PICKLE_ENTRIES = 1_000_000  # keys and list items, at every depth
SHARDS = 10_000
CONFIG_BYTES = 4 * 2**20
LARGE_JSON_BYTES = 64 * 2**20  # shard indexes and tokenizers
JSON_DEPTH = 64
JSON_VALUES = 4_000_000  # each costs up to about 100 bytes once parsed
DRAFTER_LAYERS = 4096
ROW_CHARACTERS = 32 * 2**20  # of a log, with any images in it
PROMPT_CHARACTERS = 2_000_000
PROMPTS = 100_000


def within(seconds: float | None, call: Callable[[], T]) -> T:
    """Raises TimeoutError, and leaves the call to end in the background.

    A socket's own timeout covers only one read, and no name look-up.
    """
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
