"""A running server on a ladder of contexts. Needs no torch: the server counts the tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dflash_forge.core.findings import ForgeError, warning
from dflash_forge.core.progress import Progress
from dflash_forge.engines.client import Client
from dflash_forge.measure.ladder import ladder
from dflash_forge.measure.prober import Prober
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.reports import ProbeSettings
from dflash_forge.rules.case import Case
from dflash_forge.rules.context import LongContext, by_rung, long_context


def probe_context(
    case: Case,
    client: Client,
    settings: ProbeSettings,
    prompts: Sequence[Prompt],
    context: int,
    progress: Progress,
) -> LongContext:
    """What goes wrong here costs the verdict nothing."""
    assert case.server
    client = client.reusing_prefixes()
    prober = Prober(client, case.server, settings)
    counter = Prober(client, case.server, replace(settings, max_new_tokens=1))

    def count(prompt: Prompt) -> int:
        progress("Filling the server's context", 0, 1)  # and its prefix cache
        if not (tokens := counter.request(prompt).prompt_length):
            raise client.not_understood("its chat reply has no usage.prompt_tokens")
        return tokens

    try:
        made = ladder(prompts, context, settings.max_new_tokens, count)
        probed = prober.send(made.prompts, progress)
    except ForgeError as failure:
        message = f"--context measured nothing. {failure.finding.message}"
        return LongContext((), None).noting(
            warning("context-unmeasured", message, failure.finding.fix)
        )
    rungs = {} if probed.is_mixed else by_rung([x.prompt for x in probed.exchanges], probed.score)
    smoke = case.next_steps.smoke("--server", client.url, "--context", str(context))
    found = long_context(rungs, f"To see whether a window would help: `{smoke}`")
    caveats = (replace(x, message=f"With --context: {x.message}") for x in probed.score.findings)
    return found.noting(*made.findings, *caveats)
