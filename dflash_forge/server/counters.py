"""The speculation counters that vLLM and llama.cpp publish at /metrics, under the same names."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest

from dflash_forge.engines.serving import Counts, Server

_SAMPLE = re.compile(r"([A-Za-z_:][\w:]*)(\{.*\})?[ \t]+(\S+)(?:[ \t]+\S+)?[ \t]*")
_POSITION = re.compile(r'[{,]\s*position="([0-9]{1,3})"')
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
    for line in page.splitlines():
        if not line.startswith(server.owner) or len(line) > _LONGEST_LINE:
            continue
        if not (sample := _SAMPLE.fullmatch(line)) or (value := _number(sample[3])) is None:
            continue
        # After the prefix comes a colon, or an underscore where an exporter has replaced it.
        name = sample[1][len(server.owner) + 1 :]
        totals[name] += value
        position = _POSITION.search(sample[2] or "")
        if position and name == "spec_decode_num_accepted_tokens_per_pos_total":
            positions[int(position[1])] += value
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


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and 0 <= value < 2**53 else None
