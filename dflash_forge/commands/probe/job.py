"""Acceptance of a running vLLM, SGLang or llama.cpp server, in smoke's terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dflash_forge.acceptance.prompts import BUILT_IN_PROMPTS, prompts_from
from dflash_forge.acceptance.verdict import judge
from dflash_forge.commands.probe.diagnosis import diagnose
from dflash_forge.commands.probe.report import ProbeReport
from dflash_forge.commands.probe.smoke_report import read_smoke_report
from dflash_forge.commands.smoke.job import NEW_TOKENS
from dflash_forge.engines.registry import SERVERS, parse_engine
from dflash_forge.engines.server import Counts
from dflash_forge.findings import Finding, ForgeError, error, info, warning
from dflash_forge.io import files
from dflash_forge.progress import Progress, silent
from dflash_forge.server.client import Client
from dflash_forge.server.figures import cautious_acceptance, pooled
from dflash_forge.server.identify import Identity, identify
from dflash_forge.server.measure import Prober, ProbeSettings, Sample

DEFAULT_TIMEOUT = 120.0
_LONGEST_TIMEOUT = 86_400


def probe(
    url: str,
    *,
    smoke: files.PathLike | None = None,
    prompts: files.PathLike | Sequence[str] | None = None,
    max_new_tokens: int | None = None,
    engine: str | None = None,
    model: str | None = None,
    api_key: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress = silent,
) -> ProbeReport:
    """Send prompts to `url`, and to no other address. Raises ForgeError if it cannot be used.

    `smoke` is a file with the output of `smoke --json`: its prompts and settings are replayed, and
    its figures compared. `timeout` is in seconds, for each request.
    """
    if not 0 < timeout <= _LONGEST_TIMEOUT:
        raise ForgeError(
            "option-invalid", f"--timeout {timeout:g} is out of range.", "Give it in seconds."
        )
    if max_new_tokens is not None and max_new_tokens < 3:
        message = f"--max-new-tokens {max_new_tokens} leaves no room for a draft."
        raise ForgeError("option-invalid", message, "Ask for at least 3.")
    client = Client(url, api_key=api_key, timeout=timeout)
    earlier = None if smoke is None else read_smoke_report(files.as_path(smoke))
    replayed = earlier.prompts if earlier else ()
    asked = tuple(prompts_from(prompts)) if prompts is not None else replayed or BUILT_IN_PROMPTS
    settings = (earlier and earlier.settings) or ProbeSettings(NEW_TOKENS)
    settings = replace(settings, max_new_tokens=max_new_tokens or settings.max_new_tokens)

    identity = identify(client, _server_name(engine), model)
    prober, samples = Prober(client, identity, settings), []
    for prompt in asked:
        sample = prober.sample(prompt)
        samples.append(replace(sample, text=client.redact(sample.text)))
        progress("Sending prompts", len(samples), len(asked))

    counts = _total(samples)
    findings = list(_caveats(samples, counts, identity))
    verdict, diagnosis = "inconclusive", None
    if counts:
        verdict, judged = _judge(counts, samples)
        if earlier:
            diagnosis, judged = diagnose(counts, samples, earlier, identity)
        findings = [*judged, *findings]
    if earlier and replayed and asked != replayed:
        message = "These are not the prompts that smoke ran, so the two figures may not compare."
        findings.append(warning("prompts-differ", message, "Leave out --prompts."))
    return ProbeReport(
        client.url,
        replace(identity, model=identity.model and client.redact(identity.model)),
        settings,
        tuple(samples),
        counts,
        verdict,
        earlier,
        diagnosis or ("inconclusive" if earlier else None),
        findings=tuple(findings),
    )


def _server_name(engine: str | None) -> str | None:
    name = None if engine is None else parse_engine(engine).engine.name
    if name is not None and name not in SERVERS:
        raise ForgeError("engine-unknown", f"{name} has no server.", f"Use {', '.join(SERVERS)}.")
    return name


def _total(samples: Sequence[Sample]) -> Counts | None:
    """Of the undisturbed requests, if there were any."""
    usable = [sample for sample in samples if not sample.polluted] or samples
    counts = pooled([sample.counts for sample in usable if sample.counts])
    return counts if counts.steps else None


def _judge(counts: Counts, samples: Sequence[Sample]) -> tuple[str, list[Finding]]:
    if all(sample.polluted for sample in samples):
        return "inconclusive", []
    code = _total([s for s in samples if s.prompt.kind == "code" and not s.polluted])
    verdict = judge(cautious_acceptance(counts), code=cautious_acceptance(code) if code else None)
    if verdict.name == "healthy":
        return verdict.name, []
    fix = "To tell the drafter from the engine, run `smoke --json` and pass its output as --smoke."
    return verdict.name, [replace(verdict.finding, fix=fix)]


def _caveats(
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
