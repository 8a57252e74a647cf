"""The speculation counters that vLLM and llama.cpp publish at /metrics, under the same names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from dflash_forge.engines.server import Counts, Server

_PER_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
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


def read_counters(page: str, server: Server) -> Counters | None:
    """None if the page has no speculation counters."""
    totals: defaultdict[str, float] = defaultdict(float)
    positions: defaultdict[int, float] = defaultdict(float)
    for sample in _samples(page, server.owner):
        # After the prefix comes a colon, or an underscore where an exporter has replaced it.
        name = sample.name[len(server.owner) + 1 :]
        totals[name] += sample.value
        position = sample.labels.get("position", "")
        if name == _PER_POSITION and position.isdecimal() and len(position) <= 3:
            positions[int(position)] += sample.value
    if "spec_decode_num_drafts_total" not in totals:
        return None
    counts = Counts(
        steps=round(totals["spec_decode_num_drafts_total"]),
        accepted=round(totals["spec_decode_num_accepted_tokens_total"]),
        drafted=round(totals["spec_decode_num_draft_tokens_total"]),
        reached=tuple(round(positions[i]) for i in range(max(positions, default=-1) + 1)),
    )
    tokens = totals.get(server.token_counter or "")
    return Counters(counts, None if tokens is None else round(tokens))


def _samples(page: str, prefix: str) -> Iterator[Any]:
    """Line by line, so that one that is damaged, or someone else's, costs no other."""
    from prometheus_client.parser import text_string_to_metric_families

    for line in page.splitlines():
        if line.startswith(prefix) and len(line) <= _LONGEST_LINE:
            with suppress(ValueError, IndexError):
                for family in text_string_to_metric_families(line):
                    yield from (each for each in family.samples if 0 <= each.value < 2**53)
