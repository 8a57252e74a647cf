"""The verdict on a server's acceptance, and whose fault it is: the drafter's or the engine's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from dflash_forge.core import files
from dflash_forge.core.advice import NextSteps, forge_command, shell_path
from dflash_forge.core.findings import Finding, Severity, error, info, warning
from dflash_forge.engines.server import ServerApi
from dflash_forge.measure.prober import Probed
from dflash_forge.measure.reports import ProbeSettings, SmokeResult
from dflash_forge.measure.score import Score
from dflash_forge.measure.statistics import Acceptance
from dflash_forge.rules.server import Suspects
from dflash_forge.rules.verdict import PROSE, STEPS_TO_CONDEMN, Name, judge

Blame = Literal["agrees", "drafter", "engine", "inconclusive"]

# The steady rate that gives the least length reported for a healthy drafter.
LEAST_HEALTHY_FIRST = 1 - 1 / PROSE
BROKEN_FIRST = 0.25
TOLERANCE = 0.10  # rounding, and how engines count a reply's last step, stay well inside this
_FEWEST_STEPS = 20
_OPENING = 12  # characters; replies that part this early were not asked the same thing


def judge_server(probed: Probed, next_step: str) -> tuple[Name, list[Finding]]:
    """By smoke's thresholds on the length, and one on the first draft position.

    The finding names no cause, since that may be the engine.
    """
    score, code = probed.score, probed.score.of_kind("code")
    if not score.steps or probed.is_mixed:
        return "inconclusive", []
    name = judge(score.acceptance, code=code.acceptance if code.steps else None).name
    if name == "healthy":
        return name, []
    counts = score.counts
    # Without positions, the most that it can be.
    passed = counts.reached[0] if score.has_positions else min(counts.accepted, counts.steps)
    first = Acceptance(score.steps, (passed,))
    figures, is_long = _figures(score, first.length - 1), score.steps >= STEPS_TO_CONDEMN
    is_low = first.length - 1 < BROKEN_FIRST and first.interval[1] - 1 < LEAST_HEALTHY_FIRST
    if name == "broken" or (is_low and is_long):
        message = f"{figures} Healthy drafters are reported to pass 76% to 93% of first drafts."
        return "broken", [error("verdict-broken", f"{message} This one does not work.", next_step)]
    if name == "weak":
        message = f"{figures} That is below what well-trained drafters reach even on prose."
        return name, [warning("verdict-weak", message, next_step)]
    message = f"{figures} That fits a healthy drafter on prose, or a misconfigured one."
    if not is_long:
        message = f"{score.steps} step(s) are too few for a verdict."
        next_step = "Use more prompts, a larger --max-new-tokens, or a longer --watch."
    return name, [warning("verdict-inconclusive", message, next_step)]


def _figures(score: Score, first: float) -> str:
    text = f"The acceptance length is {score.length:.2f}"
    if score.rate is not None:
        text += f", from {score.rate:.1%} of all drafts"
    if score.has_positions:
        return f"{text}, and the first draft of a step is accepted {first:.0%} of the time."
    if first < 1:
        return f"{text}, so the first draft of a step is accepted at most {first:.0%} of the time."
    return f"{text}."


def place_blame(
    probed: Probed, settings: ProbeSettings, smoke: SmokeResult, suspects: Suspects
) -> tuple[Blame, list[Finding]]:
    """From the server's figure beside what smoke measured with no engine."""
    smoke = smoke.on([each.prompt for each in probed.exchanges])
    length, drafts = probed.score.length, probed.score.drafts_per_step
    expected = smoke.length_with(drafts)
    is_short = length < expected * (1 - TOLERANCE)
    figures = f"The server commits {length:.2f} tokens a step; smoke's run gives {expected:.2f}."
    findings = list(_draft_count(drafts, smoke, suspects.identity.server))
    doubt = _doubt(probed, smoke, expected, is_short)
    theirs = smoke.settings
    if is_short and (settings.thinking, settings.filters) != (theirs.thinking, theirs.filters):
        doubt = "Smoke ran with other sampling or thinking settings."
    if doubt:
        fix = "Probe an idle server with a fresh smoke report, on more prompts or more tokens."
        return "inconclusive", [warning("probe-inconclusive", f"{figures} {doubt}", fix), *findings]

    if smoke.verdict != "broken" and is_short:
        state = "are good" if smoke.verdict == "healthy" else "do better than this"
        message = f"{figures} The drafter and config {state}: the engine is using them wrongly."
        misuse = error("engine-misuses-drafter", message, _causes(probed, smoke, suspects))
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


def _doubt(probed: Probed, smoke: SmokeResult, expected: float, is_short: bool) -> str | None:
    score = probed.score
    if probed.is_mixed:
        return "The server's figure includes other requests."
    if smoke.verdict in ("broken", "weak") and score.length > smoke.acceptance_length * 1.25:
        return "The server does much better, so it runs another drafter or config than smoke did."
    if smoke.verdict == "broken":
        return None
    if score.steps < _FEWEST_STEPS:
        return f"{score.steps} steps are too few to compare."
    # On the same text the two figures differ only by the engine. On other text they also
    # differ by chance, so the shortfall must lie outside the interval.
    pairs = _reply_pairs(probed, smoke)
    shared = sum(_shared_start(*pair) for pair in pairs)
    is_same_text = pairs and shared >= 0.75 * sum(max(map(len, pair)) for pair in pairs)
    if is_short and score.acceptance.interval[1] > expected and not is_same_text:
        return "The replies differ from smoke's, and the gap is within what that can explain."
    if is_short and not all(each.templated for each in probed.exchanges):
        return "The prompts went in without the chat template that smoke used."
    return None


def _draft_count(drafts: int | None, smoke: SmokeResult, server: ServerApi) -> Iterator[Finding]:
    trained = len(smoke.per_position)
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


def _causes(probed: Probed, smoke: SmokeResult, suspects: Suspects) -> str:
    causes = [*suspects.causes, "it was started with another config or drafter than smoke measured"]
    causes += suspects.identity.server.likely_causes
    pairs = _reply_pairs(probed, smoke)
    apart = sum(_shared_start(*pair) < min(_OPENING, *map(len, pair)) for pair in pairs)
    if 2 * apart > len(pairs):
        causes.insert(
            0,
            "its replies differ from the first words, so it has another target model, "
            "quantization, chat template or thinking mode",
        )
    advice = f"Likely causes: {'; '.join(causes)}."
    if smoke.drafter and not suspects.case.config:
        engine = suspects.identity.release.option
        command = forge_command("validate", shell_path(smoke.drafter), "--engine", engine)
        advice += f" See what the engine reads: {command}"
    return advice


def _shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  they are texts, not paths


def _reply_pairs(probed: Probed, smoke: SmokeResult) -> list[tuple[str, str]]:
    replies = {smoke.results[at].prompt.texts: text for at, text in smoke.replies.items()}
    return [
        (each.text.strip(), replies[each.prompt.texts].strip())
        for each in probed.exchanges
        if each.text and each.prompt.texts in replies
    ]
