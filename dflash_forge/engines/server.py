"""How a running engine describes itself, and how it counts accepted drafts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Counts:
    """Speculation over some requests. `reached[j]` steps accepted draft position j + 1."""

    steps: int
    accepted: int
    drafted: int
    reached: tuple[int, ...] = ()  # empty where the engine does not say
    estimated: bool = False  # worked out from token counts, because the engine gives no steps
    past_end: int = 0  # drafts that the engine accepted after the reply had ended

    def within(self, tokens: int) -> Counts:
        """Of one reply, without what its last step accepted past the limit or the stop token.

        No counter says which step was the last, so the positions come off the longest one.
        """
        extra = 1 + self.steps + self.accepted - tokens  # the prefill gives the first token
        longest = sum(map(bool, self.reached))
        if not 0 < extra <= longest:
            return self
        reached = (n - (longest - extra <= at < longest) for at, n in enumerate(self.reached))
        return replace(self, accepted=self.accepted - extra, reached=tuple(reached), past_end=extra)


@dataclass(frozen=True)
class Served:
    """What a server says that it runs. Paths are those of its own machine."""

    method: str | None = None  # of speculation, in lower case
    drafter: str | None = None
    target: str | None = None


@dataclass(frozen=True)
class RequestCounters:
    """Names of metrics that rise when a request ends, from which the counts follow."""

    steps: str
    tokens: str
    requests: str
    block_size: str  # a gauge


@dataclass(frozen=True)
class Server:
    """How a running engine reports on itself."""

    owner: str  # `owned_by` in /v1/models, and the prefix of its Prometheus metrics
    version_at: tuple[str, str]  # path and key
    read_reply: Callable[[dict[str, Any]], Counts | None]
    token_counter: str | None  # generated tokens; None if it has no shared speculation counters
    request: dict[str, Any]  # fields to add to a chat request
    how_to_enable: str
    count_flag: str  # the setting for the number of drafts
    count_offset: int  # what that setting holds beyond the number of drafts
    likely_causes: tuple[str, ...]  # of a good drafter doing badly in this engine
    logged_rate: str  # how its log shows accepted / drafted; a format string
    how_to_count: str  # makes /metrics hold the counters
    info_paths: tuple[str, ...] = ()  # pages that may describe it, tried in turn
    read_info: Callable[[dict[str, Any]], Served] = lambda info: Served()
    request_counters: RequestCounters | None = None  # where it lacks the shared ones
    native_path: str | None = None  # an endpoint that reports counts where chat replies do not


def text_of(source: Any, key: str) -> str | None:
    value = source.get(key) if isinstance(source, dict) else None
    return value if isinstance(value, str) and value else None


def count_of(source: Any, *keys: str) -> int | None:
    """The first of `keys` under which a server's reply holds a plausible count."""
    values = (source.get(key) for key in keys) if isinstance(source, dict) else ()
    return next((value for value in values if type(value) is int and 0 <= value < 2**53), None)


def counts_from_histogram(histogram: Any, drafted: int | None) -> Counts | None:
    """`histogram[j]` steps accepted exactly j drafts."""
    if not (isinstance(histogram, list) and 0 < len(histogram) <= 1024):
        return None
    if not all(type(count) is int and 0 <= count < 2**53 for count in histogram):
        return None
    steps = sum(histogram)
    width = max(len(histogram) - 1, min((drafted or 0) // max(steps, 1), 1024))
    reached = tuple(sum(histogram[position + 1 :]) for position in range(width))
    return Counts(steps, sum(reached), drafted or steps * width, reached)
