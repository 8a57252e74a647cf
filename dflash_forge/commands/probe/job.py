"""Acceptance of a running vLLM, SGLang or llama.cpp server, and the likely cause if it is low."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dflash_forge.commands.probe import caveats
from dflash_forge.commands.probe.against import compare, comparison_caveats, replayable_prompts
from dflash_forge.commands.probe.diagnosis import diagnose
from dflash_forge.commands.probe.options import check_options, same_decoding, server_name
from dflash_forge.commands.probe.report import ProbeReport
from dflash_forge.commands.probe.smoke_report import SmokeResult, read_smoke_report
from dflash_forge.commands.probe.stored import read_run
from dflash_forge.commands.probe.suspects import Suspects, find_suspects
from dflash_forge.commands.probe.verdict import judge_server
from dflash_forge.core import files
from dflash_forge.core.findings import Finding, warning
from dflash_forge.core.progress import Progress, silent
from dflash_forge.engines.client.client import Client
from dflash_forge.engines.client.figures import pooled
from dflash_forge.engines.client.identify import Identity, identify
from dflash_forge.engines.client.measure import Prober, ProbeSettings, Sample
from dflash_forge.engines.client.watch import watch_counters
from dflash_forge.engines.server import Counts
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, prompts_from
from dflash_forge.measure.texts import NEW_TOKENS

DEFAULT_TIMEOUT = 120.0
_UNJUDGED = "inconclusive"


def probe(
    url: str,
    *,
    smoke: files.PathLike | None = None,
    prompts: files.PathLike | Sequence[Any] | None = None,
    max_new_tokens: int | None = None,
    engine: str | None = None,
    model: str | None = None,
    api_key: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress = silent,
    config: files.PathLike | None = None,
    target: files.PathLike | None = None,
    against: files.PathLike | None = None,
    watch: float | None = None,
    thinking: bool | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    seed: int | None = None,
) -> ProbeReport:
    """Send prompts to `url`, and to no other address. Raises ForgeError if it cannot be used.

    `smoke` and `against` are files with the JSON of smoke and of an earlier probe: their prompts
    and settings are replayed unless others are given, and their figures compared. `config` is the
    served drafter. `watch` reads the counters for so many seconds in place of sending prompts.
    `timeout` is in seconds, for each request.
    """
    options = {"max_new_tokens": max_new_tokens, "thinking": thinking, "seed": seed}
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p}
    given: dict[str, Any] = {k: v for k, v in (options | sampling).items() if v is not None}
    check_options(given, timeout=timeout, watch=watch, prompts=prompts, smoke=smoke)
    client = Client(url, api_key=api_key, timeout=timeout)
    smoked = None if smoke is None else read_smoke_report(files.as_path(smoke))
    earlier = None if against is None else read_run(files.as_path(against), "probe")

    replayed, stored = BUILT_IN_PROMPTS, ProbeSettings(NEW_TOKENS)
    if smoked:
        replayed, stored = smoked.prompts or replayed, smoked.settings
    elif earlier:
        replayed, stored = replayable_prompts(earlier) or replayed, earlier.settings_or(NEW_TOKENS)
    asked = replayed if prompts is None else tuple(prompts_from(prompts))
    settings = replace(stored, **given)

    identity = identify(client, server_name(engine), model)
    suspects = find_suspects(client.url, identity, engine, config, target)
    if watch is None:
        samples, failed = Prober(client, identity, settings).send(asked, progress)
        report = ProbeReport(
            client.url, identity, settings, tuple(samples), _total(samples), _UNJUDGED
        )
        report = replace(report, failed_prompts=tuple(failed))
        notes = [
            *caveats.failure_caveats(failed, len(asked) - len(samples) - len(failed)),
            *caveats.sample_caveats(samples, report.counts, identity),
        ]
    else:
        report, notes = _watched(client, identity, watch, progress)
    if smoked and smoked.prompts and asked != replayed:
        message = "These are not the prompts that smoke ran, so the two figures may not compare."
        notes.append(warning("prompts-differ", message, "Leave out --prompts."))
    if earlier and against is not None:
        comparison = compare(os.fspath(against), earlier, report.samples, report.counts)
        notes += comparison_caveats(comparison, earlier, report.samples, identity.model)
        if comparison.paired_prompts and settings != earlier.settings_or(NEW_TOKENS):
            message = f"{comparison.name} was measured with other settings, which also count."
            notes.append(warning("settings-differ", message, "Give no option that changes them."))
        report = replace(report, against=comparison)
    report = _judged(report, smoked, suspects)
    return replace(
        report,
        identity=replace(identity, model=identity.model and client.redact(identity.model)),
        findings=(*report.findings, *notes),
    )


def _watched(
    client: Client, identity: Identity, seconds: float, progress: Progress
) -> tuple[ProbeReport, list[Finding]]:
    watched = watch_counters(client, identity, seconds, progress)
    counts = watched.increase.counts if watched.increase and watched.increase.counts.steps else None
    report = ProbeReport(client.url, identity, None, (), counts, _UNJUDGED, watched=watched)
    return report, list(caveats.watch_caveats(watched, identity))


def _total(samples: Sequence[Sample]) -> Counts | None:
    """Of the undisturbed requests, if there were any."""
    usable = [sample for sample in samples if not sample.polluted] or samples
    counts = pooled([sample.counts for sample in usable if sample.counts])
    return counts if counts.steps else None


def _judged(report: ProbeReport, smoke: SmokeResult | None, suspects: Suspects) -> ProbeReport:
    """With its verdict, its diagnosis and the findings that explain them."""
    counts, samples = report.counts, report.samples
    verdict, findings = report.verdict, []
    if counts and (report.watched or not all(sample.polluted for sample in samples)):
        code = _total([s for s in samples if s.prompt.kind == "code" and not s.polluted])
        verdict, finding = judge_server(counts, code, suspects.next_step())
        findings = [finding] if finding else []
    report = replace(report, verdict=verdict, checked_config=suspects.checked, smoke=smoke)
    if smoke and counts and report.settings:
        alike = same_decoding(report.settings, smoke.settings)
        diagnosis, findings = diagnose(counts, samples, smoke, report.identity, suspects, alike)
        report = replace(report, diagnosis=diagnosis)
    elif smoke:
        report = replace(report, diagnosis="inconclusive")
    is_well = verdict == "healthy" and report.diagnosis != "engine"
    return replace(report, findings=(*findings, *suspects.findings(is_well=is_well)))
