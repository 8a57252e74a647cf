"""The speculation counters at /metrics. vLLM and llama.cpp use the same names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from dflash_forge.engines.server import Counts, RequestCounters, ServerApi

_PER_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
_TOTALS = tuple(
    f"spec_decode_num_{name}_total" for name in ("drafts", "accepted_tokens", "draft_tokens")
)
_LONGEST_LINE = 4096


@dataclass(frozen=True)
class Counters:
    """Totals over all requests, and over all engines behind one address."""

    counts: Counts
    tokens: int | None  # generated, by speculation or not

    def since(self, earlier: Counters) -> Counters | None:
        """The increase; None if a counter fell, as after a restart."""
        now, then = self.counts, earlier.counts
        reached = tuple(a - b for a, b in zip_longest(now.reached, then.reached, fillvalue=0))
        sums = (now.steps - then.steps, now.accepted - then.accepted, now.drafted - then.drafted)
        tokens = None if self.tokens is None else self.tokens - (earlier.tokens or 0)
        if min(*sums, *reached, tokens or 0) < 0:
            return None
        return Counters(Counts(*sums, reached), tokens)


def read_counters(page: str, api: ServerApi) -> Counters | None:
    """None unless the page has every speculation counter for each engine behind the address."""
    series: defaultdict[str, list[float]] = defaultdict(list)
    positions: defaultdict[int, float] = defaultdict(float)
    for sample in _samples(page, api.owner):
        # After the prefix comes a colon, or an underscore where an exporter has replaced it.
        name = sample.name[len(api.owner) + 1 :]
        series[name].append(sample.value)
        position = sample.labels.get("position", "")
        if name == _PER_POSITION and position.isdecimal() and len(position) <= 3:
            positions[int(position)] += sample.value
    if api.request_counters:
        return _from_requests(series, api.request_counters)
    engines = len(series[_TOTALS[0]])
    if not engines or any(len(series[name]) != engines for name in _TOTALS):
        return None
    steps, accepted, drafted = (round(sum(series[name])) for name in _TOTALS)
    reached = tuple(round(positions[i]) for i in range(max(positions, default=-1) + 1))
    tokens = series[api.token_counter or ""]
    return Counters(
        Counts(steps, accepted, drafted, reached), round(sum(tokens)) if tokens else None
    )


def lacks_counters(page: str, api: ServerApi) -> bool:
    """Whether the page goes on past the place where the speculation counters would stand.

    vLLM lists them before its token counter, and before its web server's metrics, which are all
    that --disable-log-stats leaves.
    """
    own = api.request_counters
    later = (own.tokens if own else api.token_counter or "", "http_request")
    return any(name in page for name in later) and "spec_decode_num_" not in page


def _from_requests(
    series: defaultdict[str, list[float]], names: RequestCounters
) -> Counters | None:
    """Each step commits one token of the target's own, and the prefill gives a request's first."""
    if not (series[names.steps] and series[names.tokens] and series[names.requests]):
        return None
    steps, tokens, requests = (
        round(sum(series[name])) for name in (names.steps, names.tokens, names.requests)
    )
    drafts = max(round(max(series[names.block_size], default=0)) - 1, 0)
    return Counters(Counts(steps, max(tokens - requests - steps, 0), steps * drafts), tokens)


def _samples(page: str, prefix: str) -> Iterator[Any]:
    """Line by line, so that one that is damaged, or someone else's, costs no other."""
    from prometheus_client.parser import text_string_to_metric_families

    for line in page.splitlines():
        if line.startswith(prefix) and len(line) <= _LONGEST_LINE:
            with suppress(ValueError, IndexError):
                for family in text_string_to_metric_families(line):
                    yield from (each for each in family.samples if 0 <= each.value < 2**53)
