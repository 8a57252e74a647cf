"""The verdict on a server's acceptance, and whose fault it is: the drafter's or the engine's."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from dflash_forge.core import files
from dflash_forge.core.advice import NextSteps, forge_command, shell_path
from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.engines.client import Identity
from dflash_forge.measure.prober import Probed
from dflash_forge.measure.reports import SmokeResult
from dflash_forge.measure.score import Acceptance
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import check
from dflash_forge.rules.launch import MOST_FAULTS, possible_faults
from dflash_forge.rules.verdict import PROSE, STEPS_TO_CONDEMN, Name, judge

Blame = Literal["agrees", "drafter", "engine", "inconclusive"]

# The steady rate that gives the least length reported for a healthy drafter.
LEAST_HEALTHY_FIRST = 1 - 1 / PROSE
BROKEN_FIRST = 0.25
TOLERANCE = 0.10  # rounding, and how engines count a reply's last step, stay well inside this
_FEWEST_STEPS = 20
_OPENING = 12  # characters; replies that part this early were not asked the same thing


def leads_in(case: Case, identity: Identity) -> list[Finding]:
    """The findings on a running server's Case that could explain a low acceptance."""
    found, release = check(case).findings, identity.release
    if not case.config:
        return list(found)
    # A server that answers has started, so a warning that it might not is void.
    stops = (fault.does for fault in release.engine.known_faults if fault.effect == "stops")
    void = tuple(f"{release} {does}" for does in (*stops, "may lack DFlash"))
    warnings = (f for f in found if f.severity == "warning" and not f.message.startswith(void))
    return [*(f for f in found if f.severity == "error"), *warnings]


def judge_server(
    case: Case, identity: Identity, leads: list[Finding], probed: Probed, smoke: SmokeResult | None
) -> tuple[Name, Blame | None, list[Finding]]:
    """Placing the blame takes what smoke measured with no engine."""
    verdict, findings = _verdict(probed, _next_step(case, identity, leads))
    blame: Blame | None = "inconclusive" if smoke else None
    if smoke and probed.score.steps:
        blame, findings = _blame(case, identity, probed, smoke)
    if verdict == "healthy" and blame != "engine":  # which shows that none of the leads is fatal
        leads = [replace(each, severity="warning" if case.config else "info") for each in leads]
    elif case.config or identity.served.may_be_dflash:
        leads = [*leads, *_unknowns(case, identity)]
    return verdict, blame, [*findings, *leads]


def _verdict(probed: Probed, next_step: str) -> tuple[Name, list[Finding]]:
    """By smoke's thresholds on the length, and one on the first draft position.

    The finding names no cause, since that may be the engine.
    """
    score, code = probed.score, probed.score.of_kind("code")
    if not score.steps or probed.is_mixed:
        return "inconclusive", []
    name = judge(score.acceptance, code=code.acceptance if code.steps else None).name
    if name == "healthy":
        return name, []
    counts, is_long = score.counts, score.steps >= STEPS_TO_CONDEMN
    # Without positions, the most that it can be.
    passed = counts.reached[0] if score.has_positions else min(counts.accepted, counts.steps)
    first, first_at_best = passed / score.steps, Acceptance(score.steps, (passed,)).interval[1] - 1
    figures = f"The acceptance length is {score.length:.2f}"
    if score.rate is not None:
        figures += f", from {score.rate:.1%} of all drafts"
    if score.has_positions:
        figures += f", and the first draft of a step is accepted {first:.0%} of the time"
    elif first < 1:
        figures += f", so the first draft of a step is accepted at most {first:.0%} of the time"
    is_low = first < BROKEN_FIRST and first_at_best < LEAST_HEALTHY_FIRST
    if name == "broken" or (is_low and is_long):
        message = f"{figures}. Healthy drafters are reported to pass 76% to 93% of first drafts."
        return "broken", [error("verdict-broken", f"{message} This one does not work.", next_step)]
    if name == "weak":
        message = f"{figures}. That is below what well-trained drafters reach even on prose."
        return name, [warning("verdict-weak", message, next_step)]
    message = f"{figures}. That fits a healthy drafter on prose, or a misconfigured one."
    if not is_long:
        message = f"{score.steps} step(s) are too few for a verdict."
        next_step = "Use more prompts, a larger --max-new-tokens, or a longer --watch."
    return name, [warning("verdict-inconclusive", message, next_step)]


def _next_step(case: Case, identity: Identity, leads: list[Finding]) -> str:
    release, url, steps = identity.release, shlex.quote(identity.url), case.next_steps
    if not case.config:
        if not identity.served.may_be_dflash:
            method = identity.served.method
            return f"The server speculates with {method}; the thresholds are DFlash's."
        again = f"dflash-forge probe {url} --config DRAFTER"
        if mended := [fault for fault in possible_faults(case, identity) if fault.fixed]:
            return (
                f"Suspect the engine first: {release} has {len(mended)} known fault(s) that "
                f"lower acceptance. Upgrade to {release.engine.version}, or see which hold "
                f"for the drafter that it serves: {again}"
            )
        return f"The cause may be the engine or the drafter. Name the one that it serves: {again}"
    smoke = (
        f"`{steps.smoke()} --json > smoke.json; dflash-forge probe {url} --smoke smoke.json`. "
        f"If the server leaves no room for the target, give `smoke` --server {url}."
    )
    curable = {fault.code for fault in release.silent_faults if fault.workaround}
    if release.is_named and any(each.code in curable for each in leads):
        return (
            f"Upgrade {release}, or serve an export that works around what it can: "
            f"`{steps.export(release.option)}`. If it stays low: {smoke}"
        )
    if leads:
        return f"Start with the findings on the served drafter. If it stays low: {smoke}"
    gaps = f" (not checked: the {' and the '.join(case.lacking)})" if case.lacking else ""
    return f"Nothing is wrong on paper{gaps}. Measure it without the engine: {smoke}"


def _unknowns(case: Case, identity: Identity) -> Iterator[Finding]:
    release, drafter = identity.release, identity.served.drafter
    if not release.is_named:
        message = "The server does not say which release it is, so no known fault was looked up."
        fix = f"Name it to `dflash-forge probe`: --engine {release.option}@VERSION"
        yield info("engine-known-fault", message, fix)
    elif release.is_newer:
        message = f"{release} is newer than {release.engine.version}, the last that was read."
        yield info("engine-known-fault", f"{message} Its own faults are not known.")
    if drafter and not case.config:
        message = f"The server's drafter, {drafter[:300]}, cannot be read from here."
        fix = "Give `dflash-forge probe` a copy as --config."
        yield info("weights-not-checked", message, fix)


def _blame(
    case: Case, identity: Identity, probed: Probed, smoke: SmokeResult
) -> tuple[Blame, list[Finding]]:
    smoke = smoke.on([each.prompt for each in probed.exchanges])
    length, drafts = probed.score.length, probed.score.drafts_per_step
    expected, trained = smoke.length_with(drafts), len(smoke.per_position)
    figures = f"The server commits {length:.2f} tokens a step; smoke's run gives {expected:.2f}."
    api, other_count = identity.server, []
    if drafts and trained and drafts != trained:
        message = (
            f"The server drafts {drafts} tokens a step, and smoke drafted {trained} "
            f"for an acceptance length of {smoke.acceptance_length:.2f}."
        )
        fix = f"Start it with {api.count_flag} {trained + api.count_offset}."
        other_count = [warning("draft-count-differs", message, fix)]
    if doubt := _doubt(probed, smoke, expected):
        fix = "Probe an idle server with a fresh smoke report, on more prompts or more tokens."
        unsure = warning("probe-inconclusive", f"{figures} {doubt}", fix)
        return "inconclusive", [unsure, *other_count]
    if smoke.verdict != "broken" and _falls_short(length, expected):
        state = "are good" if smoke.verdict == "healthy" else "do better than this"
        message = f"{figures} The drafter and config {state}: the engine is using them wrongly."
        misuse = error("engine-misuses-drafter", message, _causes(case, identity, probed, smoke))
        return "engine", [misuse, *other_count]
    if smoke.verdict in ("broken", "weak"):
        message = (
            f"{figures} Smoke calls that {smoke.verdict}, with no engine involved: the fault "
            "lies in the drafter or its config."
        )
        make = error if smoke.verdict == "broken" else warning
        return "drafter", [make("drafter-at-fault", message, _recover_advice(smoke)), *other_count]
    if other_count and _falls_short(length, smoke.acceptance_length):
        return "engine", other_count  # the drafts are good, but too few are asked for
    message = f"{figures} The engine uses the drafter as intended."
    if smoke.verdict != "healthy":
        message += " Whether the drafter and config are good, smoke could not tell."
    return "agrees", [info("engine-agrees", message), *other_count]


def _falls_short(length: float, expected: float) -> bool:
    return length < expected * (1 - TOLERANCE)


def _doubt(probed: Probed, smoke: SmokeResult, expected: float) -> str | None:
    score, ours, theirs = probed.score, probed.settings or smoke.settings, smoke.settings
    is_short = _falls_short(score.length, expected)
    if is_short and (ours.thinking, ours.filters) != (theirs.thinking, theirs.filters):
        return "Smoke ran with other sampling or thinking settings."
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


def _recover_advice(smoke: SmokeResult) -> str:
    if smoke.drafter is None:
        return "Run recover on the drafter that smoke measured."
    is_file = smoke.config_source and files.occupied(Path(smoke.config_source))
    steps = NextSteps(smoke.drafter, smoke.target, smoke.config_source if is_file else None)
    return f"Search for the true config: {steps.recover()}"


def _causes(case: Case, identity: Identity, probed: Probed, smoke: SmokeResult) -> str:
    faults = possible_faults(case, identity)[:MOST_FAULTS]
    causes = [
        *(f"{identity.release} {fault.does}" for fault in faults),
        "it was started with another config or drafter than smoke measured",
        *identity.server.likely_causes,
    ]
    pairs = _reply_pairs(probed, smoke)
    apart = sum(_shared_start(*pair) < min(_OPENING, *map(len, pair)) for pair in pairs)
    if 2 * apart > len(pairs):
        causes.insert(
            0,
            "its replies differ from the first words, so it has another target model, "
            "quantization, chat template or thinking mode",
        )
    advice = f"Likely causes: {'; '.join(causes)}."
    if smoke.drafter and not case.config:
        engine = identity.release.option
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
