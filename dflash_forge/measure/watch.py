"""A running server's acceptance on the traffic that it has, from its counters alone."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil

from dflash_forge.core.findings import Finding, ForgeError, error, info, listed, warning
from dflash_forge.core.progress import Progress
from dflash_forge.engines.client import Client, Identity
from dflash_forge.engines.server import MOST_ROUNDING, Counters
from dflash_forge.measure.prober import Probed, Watched
from dflash_forge.measure.score import Score

FEWEST_POLLS = 20  # a longer watch polls once a second
# In seconds. No engine restarts, and passes its old totals, between two reads as close as this.
LONGEST_GAP = 10.0
# Neighbouring seconds share their requests, so an observation grows with the watch, to this share.
_SHARE_OF_POLLS = 0.1
_TOKENS_WITHOUT_A_DRAFT = 50


def watch_traffic(client: Client, identity: Identity, seconds: float, progress: Progress) -> Probed:
    """No prompt is sent. Ctrl-C ends the wait early, and what was counted until then is kept."""
    watch = _Watch(client, identity)
    began, polls = time.monotonic(), max(FEWEST_POLLS, ceil(seconds))
    with suppress(KeyboardInterrupt):
        while (now := time.monotonic() - began) < seconds or (
            watch.polls < FEWEST_POLLS and now < seconds + LONGEST_GAP
        ):
            progress("Watching", round(min(now, seconds)), round(seconds))
            time.sleep(seconds / polls)
            watch.poll()
    with suppress(KeyboardInterrupt):
        watch.poll()
    return watch.result(time.monotonic() - began)


@dataclass
class _Process:
    """The reads of one server process at which its traffic is cut into observations."""

    cuts: list[tuple[int, Counters]] = field(default_factory=list)  # with the poll's number
    has_fallen: bool = False  # so it is not one process after all

    def add(self, poll: int, read: Counters) -> None:
        self.has_fallen |= bool(self.cuts) and read.since(self.cuts[-1][1]) is None
        if len(self.cuts) > 1 and not self._ends_an_observation():
            self.cuts.pop()
        self.cuts.append((poll, read))

    def increases(self) -> list[Counters]:
        reads = [read for _, read in self.cuts]
        if len(reads) > 2 and not self._ends_an_observation():
            del reads[-2]  # the rest joins the last whole one
        return [each for old, new in pairwise(reads) if (each := new.since(old))]

    def _ends_an_observation(self) -> bool:
        """A request must have ended in it, or one long reply would pass for many."""
        (start, old), (end, new) = self.cuts[-2:]
        rise, is_long = new.since(old), end - start >= _SHARE_OF_POLLS * end
        return bool(
            rise and is_long and rise.counts.steps and rise.is_precise and rise.requests != 0
        )


class _Watch:
    """Subtracts a read only from an earlier one of the same process."""

    def __init__(self, client: Client, identity: Identity) -> None:
        self.client, self.identity, self.polls = client, identity, 0
        self._processes: dict[Hashable, _Process] = {}
        self._failure: ForgeError | None = None  # of the last poll
        self._outages, self._read_at = 0, time.monotonic()
        self._add(self._read())

    def poll(self) -> None:
        """A server that is away for a while, as it is when it restarts, costs only that while."""
        self.polls += 1
        try:
            self._add(self._read())
        except ForgeError as failure:
            self._failure = failure

    def result(self, seconds: float) -> Probed:
        # One fall shows that any rise under the same mark, or none, may be a change of replica.
        seen = self._processes.values()
        has_fallen = {each.cuts[0][1].process for each in seen if each.has_fallen}
        rises = [[] if each.cuts[0][1].process in has_fallen else each.increases() for each in seen]
        kept = [[each for each in part if each.is_precise] for part in rises]
        parts = [Score.of_counts(*(each.counts for each in part)) for part in kept]
        watched = Watched(sum(each.tokens or 0 for part in kept for each in part), seconds)
        findings = [*self._interruptions(parts), *self._rounding(rises, kept != rises)]
        score = sum(parts, Score())
        if not score.steps and not findings:
            findings.append(self._why_no_step(watched))
        if self._failure:
            parts.append(Score())  # whatever runs there now has not been measured
        score += Score(findings=tuple(findings))
        return Probed(score, watched=watched, processes=tuple(parts))

    def _read(self) -> Counters:
        if read := self.client.counters():
            return read
        url, how = self.client.url, self.identity.server.how_to_count
        message = f"{url} has no speculation counters at /metrics, so it cannot be watched."
        raise ForgeError("no-counters", message, f"{how} Or leave out --watch.")

    def _add(self, read: Counters) -> None:
        self._outages += bool(self._failure) or time.monotonic() - self._read_at > LONGEST_GAP
        self._failure, self._read_at = None, time.monotonic()
        key = read.process or self._outages
        self._processes.setdefault(key, _Process()).add(self.polls, read)

    def _interruptions(self, parts: list[Score]) -> Iterator[Finding]:
        fix = "Watch each replica at its own address, while it stays up."
        if any(each.has_fallen for each in self._processes.values()):
            message = (
                "The counters fell while they were watched, as after a restart or behind a load "
                "balancer. Reads that may be of different processes are left out."
            )
            yield warning("counters-reset", message, fix)
        elif len(parts) > 1:
            lengths = [f"{each.length:.2f}" if each.steps else "no figure" for each in parts]
            message = (
                "The server restarted or went away, or the address leads to several replicas. Each "
                f"process was counted apart: {listed(lengths, 8)}. The figure pools them, and the "
                "verdict is that of the worst."
            )
            yield warning("counters-reset", message, fix)
        if self._failure:
            cause = self._failure.finding
            message = f"The last read failed, so the watch ends at an earlier one. {cause.message}"
            yield warning("watch-cut-short", message, cause.fix)

    def _rounding(self, rises: list[list[Counters]], is_lost: bool) -> Iterator[Finding]:
        if not any(any(each.rounding) for part in rises for each in part):
            return
        engine, digits = self.identity.engine, self.identity.server.digits
        message = f"{engine} has rounded its counters to {digits} digits"
        if is_lost:
            fix = "Watch for longer, restart the server, or leave out --watch."
            yield warning("counters-rounded", f"{message}, and they rose too little to tell.", fix)
        else:
            message += f", which moves each count by {MOST_ROUNDING:.0%} at most."
            yield info("counters-rounded", message)

    def _why_no_step(self, watched: Watched) -> Finding:
        if watched.tokens >= _TOKENS_WITHOUT_A_DRAFT:
            engine, fix = self.identity.engine, self.identity.server.how_to_enable
            message = f"{engine} generated {watched.tokens} tokens without one draft."
            return error("no-speculation", message, fix)
        message = f"The server verified no draft in {watched.seconds:.0f} s."
        return warning("no-traffic", message, "Watch for longer, or leave out --watch.")
