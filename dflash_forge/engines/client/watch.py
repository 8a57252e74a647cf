"""Acceptance under the traffic that a server already has. No prompt is sent."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass

from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress
from dflash_forge.engines.client.client import Client
from dflash_forge.engines.client.counters import Counters, fetch_counters
from dflash_forge.engines.client.identify import Identity


@dataclass(frozen=True)
class Watched:
    increase: Counters | None  # None if the counters fell or vanished
    seconds: float


def watch_counters(
    client: Client, identity: Identity, seconds: float, progress: Progress
) -> Watched:
    """Ctrl-C ends the wait early, and what was counted until then is kept."""
    server = identity.server
    if (before := fetch_counters(client, server)) is None:
        message = f"{client.url} has no speculation counters at /metrics, so it cannot be watched."
        raise ForgeError("no-counters", message, f"{server.how_to_count} Or leave out --watch.")
    began = time.monotonic()
    with suppress(KeyboardInterrupt):
        while (left := began + seconds - time.monotonic()) > 0:
            progress("Watching", round(seconds - left), round(seconds))
            time.sleep(min(left, 1))
    after = fetch_counters(client, server, expected=True)
    return Watched(after.since(before) if after else None, time.monotonic() - began)
