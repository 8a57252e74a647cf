"""The verdict on a server's acceptance, and whose fault it is: the drafter's or the engine's."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from dflash_forge.core.advice import forge_command, shell_path
from dflash_forge.core.findings import Finding, ForgeError, error, info, warning
from dflash_forge.core.progress import Progress
from dflash_forge.engines.client import Client, Identity
from dflash_forge.measure.default_thinking import DefaultThinking
from dflash_forge.measure.prober import Probed, Prober
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, CODE_PROMPTS
from dflash_forge.measure.reports import ProbeSettings, SmokeResult
from dflash_forge.measure.score import Score
from dflash_forge.rules.acceptance import (
    FEWEST_STEPS,
    has_other_fault,
    hidden_by_length,
    length_verdict,
    of_other_method,
)
from dflash_forge.rules.cards import CardComparison
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import check
from dflash_forge.rules.parity import Parity
from dflash_forge.rules.release_faults import (
    MOST_FAULTS,
    foretells_a_stop,
    mended_faults,
    possible_faults,
)
from dflash_forge.rules.verdict import PROSE, Name, judge, weak_on_this_text

Blame = Literal["agrees", "drafter", "engine", "inconclusive"]

TOLERANCE = 0.10  # rounding, and how engines count a reply's last step, stay well inside this
_LONGEST_QUOTE = 4000  # characters of a stored report
_OPENING = 12  # characters; replies that part this early were not asked the same thing
_DRAFTERS_FAULT = ("broken", "misconfigured", "weak")  # smoke's verdicts


def leads_in(case: Case, identity: Identity) -> list[Finding]:
    """The findings on a running server's Case that could explain a low acceptance."""
    found, release = check(case).findings, identity.release
    if not case.config:
        return [each for each in found if not foretells_a_stop(each, release)]
    # A server that answers has started, so a warning that it might not is void.
    warnings = (f for f in found if f.severity == "warning" and not foretells_a_stop(f, release))
    return [*(f for f in found if f.severity == "error"), *warnings]


def second_opinion(client: Client, server: Identity, probed: Probed, progress: Progress) -> Score:
    """Where it seems broken on the user's text, its steps on the built-in code prompts."""
    is_own = any(each.prompt not in BUILT_IN_PROMPTS for each in probed.exchanges)
    if is_own and probed.score.counts.accepted and length_verdict(probed, "")[0] == "broken":
        with suppress(ForgeError):
            control = Prober(client, server, ProbeSettings()).send(CODE_PROMPTS, progress)
            return Score() if control.is_void else control.score
    return Score()


def judge_server(
    case: Case,
    identity: Identity,
    leads: list[Finding],
    probed: Probed,
    smoke: SmokeResult | None,
    parity: Parity | None = None,
    thinking: DefaultThinking | None = None,
    control: Score | None = None,
    card: CardComparison | None = None,
) -> tuple[Name, Blame | None, list[Finding]]:
    """Placing the blame takes what smoke measured with no engine, or the server's steps."""
    score, next_step = probed.score, _next_step(case, identity, leads, parity)
    verdict, findings = length_verdict(probed, next_step)
    if control and control.length >= PROSE:
        verdict, findings = "weak", [weak_on_this_text(score, control)]
    blame: Blame | None = "inconclusive" if smoke else None
    if smoke and not score.is_void:
        blame, findings = _blame(case, identity, probed, smoke)
        if blame == "drafter" and smoke.verdict == "misconfigured" and verdict != "broken":
            verdict = "misconfigured"
        if (blame, smoke.verdict, verdict) == ("agrees", "healthy", "inconclusive"):
            verdict = "inconclusive" if has_other_fault(probed) else "healthy"
    if parity:
        verdict, blame, findings = _given_parity(parity, verdict, blame, findings)
    findings += hidden_by_length(probed)
    if verdict == "healthy" and blame != "engine":  # which shows that none of the leads is fatal
        leads = [replace(each, severity="warning" if case.config else "info") for each in leads]
    elif case.config or identity.served.may_be_dflash:
        leads = [*leads, *_unknowns(case, identity)]
    if thinking and thinking.is_worse and verdict == "healthy":  # only for requests like ours
        own = judge(thinking.probed.score)
        verdict = "weak" if own == "broken" else own
        findings = [each for each in findings if each.code != "verdict-healthy"]
    if card and card.outcome == "worse" and verdict == "healthy":  # a length alone proves less
        verdict = "inconclusive"
        findings = [each for each in findings if each.code != "verdict-healthy"]
    return verdict, blame, [*findings, *leads]


def _given_parity(
    parity: Parity, verdict: Name, blame: Blame | None, findings: list[Finding]
) -> tuple[Name, Blame | None, list[Finding]]:
    """Steps outrank a length: what that seemed to show is dropped where they contradict it."""
    void: tuple[str, ...] = ()
    if parity.outcome == "as-written" and blame == "engine":
        blame, void = "inconclusive", ("engine-misuses-drafter",)
    elif parity.outcome in ("differs", "unexplained"):
        void = ("verdict-healthy", "verdict-inconclusive", "engine-agrees")
        verdict = "inconclusive" if verdict == "healthy" else verdict
        blame = "inconclusive" if blame == "agrees" else blame
    if parity.costs:
        verdict, blame = "broken" if verdict == "broken" else "misconfigured", "engine"
        void = (*void, "verdict-weak", "engine-misuses-drafter")
    return verdict, blame, [*parity.findings, *(x for x in findings if x.code not in void)]


def _next_step(case: Case, identity: Identity, leads: list[Finding], parity: Parity | None) -> str:
    release, url, steps = identity.release, shlex.quote(identity.url), case.next_steps
    if parity and parity.outcome in ("differs", "unexplained"):
        return "Start with the finding on the server's steps."
    if parity and parity.outcome == "as-written":
        smoke = steps.smoke("--server", identity.url)
        return f"The engine is not the cause. Test the config: `{smoke}`"
    if not case.config:
        if not identity.served.may_be_dflash:
            return of_other_method(identity.served)
        again = f"dflash-forge probe {url} --config DRAFTER"
        if mended := mended_faults(case):
            has = "has" if all(map(release.has, mended)) else "may have"
            return (
                f"Suspect the engine first: {release} {has} {len(mended)} known fault(s) that "
                f"lower acceptance. Upgrade to {release.engine.version}, or see which hold "
                f"for the drafter that it serves: {again}"
            )
        return f"The cause may be the engine or the drafter. Name the one that it serves: {again}"
    smoke = (
        f"`{steps.smoke()} --json > smoke.json; dflash-forge probe {url} --smoke smoke.json`. "
        f"If the server leaves no room for the target, give `smoke` --server {url}."
    )
    if any(each.fix == case.starting_afresh for each in leads):  # no export can mend that
        return case.starting_afresh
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
    elif (caveat := release.caveat) and not release.is_exact:
        yield info("engine-known-fault", caveat.message)
    if drafter and not case.config:
        message = f"The server's drafter, {drafter[:300]}, cannot be read from here."
        fix = "Give `dflash-forge probe` a copy as --config."
        yield info("weights-not-checked", message, fix)


def _blame(
    case: Case, identity: Identity, probed: Probed, smoke: SmokeResult
) -> tuple[Blame, list[Finding]]:
    smoke = smoke.on([each.prompt for each in probed.exchanges if not each.degenerate])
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
    if smoke.verdict not in ("broken", "misconfigured") and _falls_short(length, expected):
        state = "are good" if smoke.verdict == "healthy" else "do better than this"
        message = f"{figures} The drafter and config {state}: the engine is using them wrongly."
        misuse = error("engine-misuses-drafter", message, _causes(case, identity, probed, smoke))
        return "engine", [misuse, *other_count]
    if smoke.verdict in _DRAFTERS_FAULT:
        return "drafter", [_drafter_at_fault(smoke, figures), *other_count]
    if other_count and _falls_short(length, smoke.acceptance_length):
        return "engine", other_count  # the drafts are good, but too few are asked for
    message = f"{figures} The engine uses the drafter as intended."
    if smoke.verdict != "healthy":
        message += " Whether the drafter and config are good, smoke could not tell."
    return "agrees", [info("engine-agrees", message), *other_count]


def _drafter_at_fault(smoke: SmokeResult, figures: str) -> Finding:
    """With smoke's own reason and advice, since it saw more than a length."""
    where = "the drafter's config" if smoke.verdict == "misconfigured" else "the drafter"
    message = f"{figures} Smoke calls {where} {smoke.verdict}, with no engine involved."
    fix = "Follow the advice in smoke's report."
    if own := smoke.verdict_finding:
        message, fix = f"{message} {own.message[:_LONGEST_QUOTE]}", own.fix[:_LONGEST_QUOTE] or fix
    return (warning if smoke.verdict == "weak" else error)("drafter-at-fault", message, fix)


def _falls_short(length: float, expected: float) -> bool:
    return length < expected * (1 - TOLERANCE)


def _doubt(probed: Probed, smoke: SmokeResult, expected: float) -> str | None:
    score, ours, theirs = probed.score, probed.settings or smoke.settings, smoke.settings
    is_short = _falls_short(score.length, expected)
    if is_short and (ours.reasoning, ours.filters) != (theirs.reasoning, theirs.filters):
        return "Smoke ran with other sampling or thinking settings."
    if probed.is_mixed:
        return "The server's figure includes other requests."
    if probed.is_failing:
        return "Too many prompts failed."
    # A wrong value may cost little, so a config that was mended since does only a little better.
    margin = TOLERANCE if smoke.verdict == "misconfigured" else 0.25
    if smoke.verdict in _DRAFTERS_FAULT and score.length > smoke.acceptance_length * (1 + margin):
        return "The server does better, so it runs another drafter or config than smoke did."
    if smoke.verdict in ("broken", "misconfigured"):
        return None
    if score.steps < FEWEST_STEPS:
        return f"{score.steps} steps are too few to compare."
    # On the same text the two figures differ only by the engine. On other text they also
    # differ by chance, so the shortfall must lie outside the interval.
    pairs = _reply_pairs(probed, smoke)
    shared = sum(_shared_start(*pair) for pair in pairs)
    is_same_text = pairs and shared >= 0.75 * sum(max(map(len, pair)) for pair in pairs)
    if is_short and score.interval[1] > expected and not is_same_text:
        return "The replies differ from smoke's, and the gap is within what that can explain."
    if is_short and not all(each.templated for each in probed.exchanges):
        return "The prompts went in without the chat template that smoke used."
    return None


def _causes(case: Case, identity: Identity, probed: Probed, smoke: SmokeResult) -> str:
    faults = possible_faults(case)[:MOST_FAULTS]
    causes = [
        *(f"{identity.release} {identity.release.hedged(fault, fault.does)}" for fault in faults),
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
    replies = {smoke.results[at].prompt.key: text for at, text in smoke.replies.items()}
    return [
        (each.text.strip(), replies[each.prompt.key].strip())
        for each in probed.exchanges
        if each.text and each.prompt.key in replies
    ]
