"""Whose fault a server's acceptance is: the drafter's and its config's, or the engine's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from dflash_forge.commands.probe.smoke_report import SmokeResult
from dflash_forge.commands.probe.suspects import Suspects
from dflash_forge.core import files
from dflash_forge.core.advice import NextSteps, forge_command, shell_path
from dflash_forge.core.findings import Finding, Severity, error, info, warning
from dflash_forge.engines.client.figures import cautious_acceptance, drafts_per_step, length_of
from dflash_forge.engines.client.identify import Identity
from dflash_forge.engines.client.measure import Sample
from dflash_forge.engines.server import Counts

Diagnosis = Literal["agrees", "drafter", "engine", "inconclusive"]

TOLERANCE = 0.10  # rounding, and how engines count a reply's last step, stay well inside this
_FEWEST_STEPS = 20
_OPENING = 12  # characters; replies that part this early were not asked the same thing


def diagnose(
    counts: Counts,
    samples: Sequence[Sample],
    smoke: SmokeResult,
    identity: Identity,
    suspects: Suspects,
    same_settings: bool,
) -> tuple[Diagnosis, list[Finding]]:
    smoke = smoke.on([sample.prompt for sample in samples])
    length, drafts = length_of(counts), drafts_per_step(counts)
    expected = smoke.length_with(drafts)
    figures = f"The server commits {length:.2f} tokens a step; smoke's run gives {expected:.2f}."
    findings = list(_draft_count(drafts, smoke, identity))
    doubt = _doubt(counts, samples, smoke, expected)
    if not same_settings and length < expected * (1 - TOLERANCE):
        doubt = "Smoke ran with other sampling or thinking settings."
    if doubt:
        fix = "Probe an idle server with a fresh smoke report, on more prompts or more tokens."
        return "inconclusive", [warning("probe-inconclusive", f"{figures} {doubt}", fix), *findings]

    if smoke.verdict != "broken" and length < expected * (1 - TOLERANCE):
        state = "are good" if smoke.verdict == "healthy" else "do better than this"
        message = f"{figures} The drafter and config {state}: the engine is using them wrongly."
        misuse = error(
            "engine-misuses-drafter", message, _causes(samples, smoke, identity, suspects)
        )
        return "engine", [misuse, *findings]
    if smoke.verdict in ("broken", "weak"):
        message = (
            f"{figures} Smoke calls that {smoke.verdict}, with no engine involved: the fault "
            "lies in the drafter or its config."
        )
        fix = _recover_advice(smoke)
        severity: Severity = "error" if smoke.verdict == "broken" else "warning"
        return "drafter", [Finding("drafter-at-fault", severity, message, fix), *findings]
    if length < smoke.acceptance_length * (1 - TOLERANCE) and findings:
        return "engine", findings  # the drafts are good, but too few are asked for
    message = f"{figures} The engine uses the drafter as intended."
    if smoke.verdict != "healthy":
        message += " Whether the drafter and config are good, smoke could not tell."
    return "agrees", [info("engine-agrees", message), *findings]


def _doubt(
    counts: Counts, samples: Sequence[Sample], smoke: SmokeResult, expected: float
) -> str | None:
    length = length_of(counts)
    if all(sample.polluted for sample in samples):
        return "The server's figure includes other requests."
    if smoke.verdict in ("broken", "weak") and length > smoke.acceptance_length * 1.25:
        return "The server does much better, so it runs another drafter or config than smoke did."
    if smoke.verdict == "broken":
        return None
    if counts.steps < _FEWEST_STEPS:
        return f"{counts.steps} steps are too few to compare."
    # On the same text the two figures differ only by the engine. On other text they also
    # differ by chance, so the shortfall must lie outside the interval.
    _, highest = cautious_acceptance(counts).interval
    short = length < expected * (1 - TOLERANCE)
    if short and highest > expected and not _same_text(samples, smoke):
        return "The replies differ from smoke's, and the gap is within what that can explain."
    if short and not all(sample.templated for sample in samples):
        return "The prompts went in without the chat template that smoke used."
    return None


def _draft_count(drafts: int | None, smoke: SmokeResult, identity: Identity) -> Iterator[Finding]:
    trained, server = len(smoke.per_position), identity.server
    if drafts and trained and drafts != trained:
        yield warning(
            "draft-count-differs",
            f"The server drafts {drafts} tokens a step, and smoke drafted {trained} "
            f"for an acceptance length of {smoke.acceptance_length:.2f}.",
            f"Start it with {server.count_flag} {trained + server.count_offset}.",
        )


def _recover_advice(smoke: SmokeResult) -> str:
    if smoke.drafter is None:
        return "Run recover on the drafter that smoke measured."
    is_file = smoke.config_source and files.occupied(Path(smoke.config_source))
    steps = NextSteps(smoke.drafter, smoke.target, smoke.config_source if is_file else None)
    return f"Search for the true config: {steps.recover()}"


def _causes(
    samples: Sequence[Sample], smoke: SmokeResult, identity: Identity, suspects: Suspects
) -> str:
    causes = [*suspects.causes, "it was started with another config or drafter than smoke measured"]
    causes += identity.server.likely_causes
    pairs = _reply_pairs(samples, smoke)
    apart = sum(_shared_start(*pair) < min(_OPENING, *map(len, pair)) for pair in pairs)
    if 2 * apart > len(pairs):
        causes.insert(
            0,
            "its replies differ from the first words, so it has another target model, "
            "quantization, chat template or thinking mode",
        )
    advice = f"Likely causes: {'; '.join(causes)}."
    if smoke.drafter and suspects.checked is None:
        command = forge_command("validate", shell_path(smoke.drafter), "--engine", suspects.engine)
        advice += f" See what the engine reads: {command}"
    return advice


def _same_text(samples: Sequence[Sample], smoke: SmokeResult) -> bool:
    pairs = _reply_pairs(samples, smoke)
    shared = sum(_shared_start(*pair) for pair in pairs)
    return bool(pairs) and shared >= 0.75 * sum(max(map(len, pair)) for pair in pairs)


def _shared_start(first: str, second: str) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _reply_pairs(samples: Sequence[Sample], smoke: SmokeResult) -> list[tuple[str, str]]:
    replies = {smoke.prompts[index].texts: text for index, text in smoke.replies.items()}
    return [
        (sample.text.strip(), replies[sample.prompt.texts].strip())
        for sample in samples
        if sample.text and sample.prompt.texts in replies
    ]
