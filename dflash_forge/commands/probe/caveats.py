"""What a reader must know about how the figures came about."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.engines.client.identify import Identity
from dflash_forge.engines.client.measure import FailedPrompt, Sample
from dflash_forge.engines.client.watch import Watched
from dflash_forge.engines.server import Counts

_MOST_NAMED = 10


def failure_caveats(failed: Sequence[FailedPrompt], unsent: int) -> Iterator[Finding]:
    for each in failed[:_MOST_NAMED]:
        message = f"Prompt {each.number} failed and is left out of the figures."
        yield warning("prompt-failed", f"{message} {each.cause.message}", each.cause.fix)
    if len(failed) > _MOST_NAMED:
        message = f"{len(failed) - _MOST_NAMED} more prompts failed."
        yield warning("prompt-failed", message, "--json lists them.")
    if unsent:
        message = f"The last {unsent} prompt(s) were not sent, after several failures in a row."
        yield warning("prompt-failed", message, "Look at the server's log.")


def watch_caveats(watched: Watched, identity: Identity) -> Iterator[Finding]:
    increase = watched.increase
    if increase is None:
        message = "The counters fell while they were watched, as after a restart."
        yield warning("counters-reset", message, "Watch one server, not a load balancer.")
    elif not increase.counts.steps and (increase.tokens or 0) >= 50:
        message = f"{identity.engine} generated {increase.tokens} tokens without one draft."
        yield error("no-speculation", message, identity.server.how_to_enable)
    elif not increase.counts.steps:
        message = f"The server verified no draft in {watched.seconds:.0f} s."
        yield warning("no-traffic", message, "Watch for longer, or leave out --watch.")


def sample_caveats(
    samples: Sequence[Sample], counts: Counts | None, identity: Identity
) -> Iterator[Finding]:
    shared, polluted = sum(s.shared for s in samples), sum(s.polluted for s in samples)
    if shared:
        outcome = "those are left out of the total" if polluted else "the replies' counts were used"
        if polluted == len(samples):
            outcome = "the figures include their drafts"
        yield warning(
            "other-traffic",
            f"The server's counters did not rise by the reply alone for {shared} of {len(samples)} "
            f"prompts, as with other traffic, a restart or rounded counters; {outcome}.",
            "Probe one idle server, not a load balancer.",
        )
    if counts is None and not shared:
        longest = max(sample.tokens for sample in samples)
        fix = identity.server.how_to_enable if longest >= 3 else "Use prompts with longer replies."
        message = f"{identity.engine} reported no draft for any of these prompts."
        yield error("no-speculation", f"{message} It is not speculating, or hides its counts.", fix)
    elif counts is None:
        yield error("no-speculation", "No usable counts were left.", "Probe again.")
    elif counts.estimated and not shared:
        message = "The server has no /metrics, so steps were worked out from token counts."
        yield info("steps-estimated", message, "Start it with --metrics to see each position.")
    if not all(sample.templated for sample in samples):
        yield warning(
            "no-chat-template",
            f"This {identity.engine} gives counts only for plain text, so the prompts went in "
            "without the chat template, which usually lowers acceptance.",
            "Upgrade the engine.",
        )
