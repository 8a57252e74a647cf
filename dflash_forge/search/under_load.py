"""What a step costs while a server is kept at one number of requests."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import cycle, islice
from statistics import median_low
from typing import NamedTuple

from dflash_forge.engines.client import RequestRefused
from dflash_forge.engines.server import Counters, Counts
from dflash_forge.measure.prober import Exchange, Prober
from dflash_forge.measure.prompts import Prompt

_POLL_SECONDS = 0.2


class Waves(NamedTuple):
    """The same prompts three times over, with a new request as soon as one ends.

    The first wave ramps up and fills the prefix cache, the second is timed, and the third keeps
    the batch full until the second has ended.
    """

    replies: Sequence[Exchange]
    timed: Sequence[Exchange]
    queued: float | None  # requests that the server kept waiting; None if it does not tell

    @classmethod
    def send(cls, prober: Prober, prompts: Sequence[Prompt], concurrency: int) -> Waves:
        def request(prompt: Prompt) -> Exchange | None:
            try:
                return prober.request(prompt)
            except RequestRefused:  # it comes back at once, and the next takes its place
                return None

        wave = list(islice(cycle(prompts), max(len(prompts), concurrency)))
        pool = ThreadPoolExecutor(concurrency)
        queues: list[float | None] = []
        try:
            sent = [[pool.submit(request, prompt) for prompt in wave] for _ in range(3)]
            wait(sent[0])
            while wait(sent[1], _POLL_SECONDS).not_done or not queues:
                queues.append(prober.client.queued())
            first, timed, last = ([x for f in each if (x := f.result())] for each in sent)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        told = [each for each in queues if each is not None]
        return cls([*first, *timed, *last], timed, median_low(told) if told else None)

    def pace(self, increase: Counters | None) -> tuple[float, float]:
        """The seconds and the drafts of one request's step. `increase` is over all the waves."""
        counts = Counts.pooled([each.counts for each in self.replies if each.counts])
        if increase and (counts.estimated or not counts.steps):
            counts = increase.counts
        tokens, prefills = sum(each.tokens for each in self.replies), len(self.replies)
        # A step without drafts is not counted, but shows in the tokens.
        steps = max(counts.steps, tokens - counts.accepted - prefills, 1)
        per_token = sum(x.seconds for x in self.timed) / max(sum(x.tokens for x in self.timed), 1)
        return per_token * tokens / (steps + prefills), counts.drafted / steps
