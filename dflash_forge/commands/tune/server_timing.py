"""The cost of a step on a running server, at the count that it was started with.

No engine lets a request choose its draft count, so one server gives one timing.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from dflash_forge.commands.tune.cost import Timing
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress
from dflash_forge.engines.client.client import Client
from dflash_forge.engines.client.figures import drafts_per_step, length_of, pooled
from dflash_forge.engines.client.identify import identify
from dflash_forge.engines.client.measure import Prober, ProbeSettings
from dflash_forge.measure.prompts import Prompt

TIMED_PROMPTS, TIMED_TOKENS = 8, 128  # long replies, so that the prefill counts for little
TIMEOUT_SECONDS = 600.0


def time_server(
    url: str, prompts: Sequence[Prompt], concurrency: int, thinking: bool, progress: Progress
) -> tuple[Timing, str]:
    """The timing, and the engine's name."""
    client = Client.with_key_from_environment(url, TIMEOUT_SECONDS)
    identity = identify(client, None, None)
    prober, asked = (
        Prober(client, identity, ProbeSettings(TIMED_TOKENS, thinking)),
        prompts[:TIMED_PROMPTS],
    )
    samples, _ = prober.send(asked, progress)
    counts = pooled([sample.counts for sample in samples if sample.counts])
    drafts = drafts_per_step(counts) if counts.steps else 0
    if drafts is None:
        raise ForgeError(
            "timings-invalid",
            f"{client.url} does not say how many tokens it drafts in a step.",
            "Start llama-server with --metrics.",
        )
    if concurrency > 1:
        with ThreadPoolExecutor(concurrency) as pool:
            total = -(-max(len(asked), 2 * concurrency) // concurrency) * concurrency
            samples = list(pool.map(prober.request, islice(cycle(asked), total)))
    seconds_per_token = sum(s.seconds for s in samples) / max(sum(s.tokens for s in samples), 1)
    timing = Timing(drafts, seconds_per_token * length_of(counts), concurrency, client.url)
    return timing, identity.engine
