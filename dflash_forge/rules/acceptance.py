"""What a server's acceptance says by itself, whether it was asked for or logged."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from dflash_forge.core.findings import Finding, Quote, Severity, error, has_error, info, warning
from dflash_forge.engines.logs.log import Log, Stretch
from dflash_forge.engines.server import ServedModels
from dflash_forge.measure.prober import Probed
from dflash_forge.measure.score import Score
from dflash_forge.rules.case import Case
from dflash_forge.rules.release_faults import mended_faults
from dflash_forge.rules.replies import COLLAPSED, degenerate_replies, slow_parts
from dflash_forge.rules.rule import Outcomes, rule
from dflash_forge.rules.verdict import PROSE, STEPS_TO_CONDEMN, Name, judge

# The steady rate that gives the least length reported for a healthy drafter.
LEAST_HEALTHY_FIRST = 1 - 1 / PROSE
BROKEN_FIRST = 0.25
_WORST_FIRST = ("broken", "weak", "inconclusive", "healthy")
FEWEST_STEPS = 20
_USUAL_DRAFTS = 15
_FEWEST_STRETCHES = 3  # one odd request can fill fewer


@rule("acceptance")
def acceptance(case: Case, probed: Probed) -> Outcomes:
    """The server's acceptance length is that of a drafter that works."""
    if probed.score.steps:
        smoke = _smoke_advice(case)
        verdict, findings = length_verdict(probed, smoke)
        for each in findings:
            if verdict == "inconclusive" and _is_low(probed.score):
                message = f"{_figures(probed.score)}. That is low, but of few requests."
                verdict, each = "weak", warning("verdict-weak", message, smoke)
            yield _with_suspects(case, verdict, replace(each, fix=smoke, evidence=_quoted(case)))
    elif (rate := probed.score.rate) is not None:
        yield _of_rate(case, rate, probed.score.counts.drafted)
    yield from hidden_by_length(probed)
    yield from probed.score.findings


def _of_rate(case: Case, rate: float, drafted: int) -> Finding:
    """Some builds of llama.cpp log no steps. Even a whole block a step bounds the length."""
    message = f"{rate:.1%} of the drafts were accepted; the log gives no length."
    if rate * _USUAL_DRAFTS >= BROKEN_FIRST or drafted < FEWEST_STEPS * _USUAL_DRAFTS:
        return info("verdict-inconclusive", message)
    low = error("verdict-broken", f"{message} That is too few to work.", _smoke_advice(case))
    return _with_suspects(case, "broken", replace(low, evidence=_quoted(case)))


def _smoke_advice(case: Case) -> str:
    return f"Test the drafter and its config without the engine: `{measuring(case)}`"


def _is_low(score: Score) -> bool:
    """People paste a line or two, which no interval can condemn."""
    bar = LEAST_HEALTHY_FIRST if score.steps >= 2 * STEPS_TO_CONDEMN else BROKEN_FIRST
    return score.steps >= FEWEST_STEPS and score.first_draft.length - 1 < bar


def measuring(case: Case) -> str:
    """A server fills its GPUs, so it writes the replies."""
    return case.next_steps.smoke(*(("--server", case.server.url) if case.server else ()))


def _with_suspects(case: Case, verdict: Name, finding: Finding) -> Finding:
    if verdict not in ("broken", "weak"):
        return replace(finding, severity="info")
    if not case.served.may_be_dflash:
        return replace(finding, message=f"{finding.message} {of_other_method(case.served)}", fix="")
    for name, report in case.reports:
        if verdict == "broken" and report.verdict == "healthy" and report.url is None:
            message = f"{finding.message} Yet {name} found it healthy with no engine involved."
            fix = f"Find what the server really does: `{case.next_steps.parity(url_of(case))}`"
            return replace(finding, code="engine-misuses-drafter", message=message, fix=fix)
    finding = replace(finding, message=f"{finding.message} A length cannot tell why.")
    if case.release and mended_faults(case):
        upgrade = case.release.engine.upgrade_to_newest
        fix = f"{upgrade.advice} It mends faults that lower acceptance. {finding.fix}"
        return replace(finding, fix=fix, cure=upgrade)
    return finding


def url_of(case: Case) -> str:
    return case.server.url if case.server else "URL"


def _quoted(case: Case) -> tuple[Quote, ...]:
    """The line that stands for the most steps."""
    stretches = case.log.stretches if case.log and not case.server else ()
    return (max(stretches, key=lambda each: each.counts.steps).quote,) if stretches else ()


@rule("acceptance-over-time")
def acceptance_over_time(case: Case, log: Log) -> Outcomes:
    """A drafter that worked has not stopped working, which the pooled length would hide."""
    runs = [(is_dead, [*run]) for is_dead, run in groupby(log.stretches, _is_dead)]
    dead = [run for is_dead, run in runs if is_dead and len(run) >= _FEWEST_STRETCHES]
    others = score_of([each for each in log.stretches if not _is_dead(each)])
    if not (dead and others.steps >= STEPS_TO_CONDEMN and others.length >= PROSE):
        return
    worst = max(dead, key=lambda run: (run is runs[-1][1], score_of(run).steps))
    if (fallen := score_of(worst)).steps >= STEPS_TO_CONDEMN:
        is_lasting = worst is runs[-1][1]
        message = (
            f"The acceptance length fell from {others.length:.2f} to {fallen.length:.2f}, "
            f"{'and stayed there' if is_lasting else 'for a while'} ({fallen.steps:,} steps). "
            "The log cannot tell whether the requests changed, as to a long context, or the server."
        )
        fix = (
            f"See whether it is low on short prompts too: `dflash-forge probe {url_of(case)}`. "
            "If it is, and a restart mends it, the engine is at fault and not the config."
        )
        severity: Severity = "error" if is_lasting else "warning"
        yield Finding("acceptance-fell", severity, message, fix, evidence=(worst[0].quote,))


def _is_dead(stretch: Stretch) -> bool:
    return score_of([stretch]).length < COLLAPSED


def score_of(stretches: Iterable[Stretch]) -> Score:
    return Score.of_counts(*(each.counts for each in stretches))


def length_verdict(probed: Probed, next_step: str) -> tuple[Name, list[Finding]]:
    """That of the server's worst process."""
    return min(
        (_verdict(probed, each, next_step) for each in probed.processes or [probed.score]),
        key=lambda judged: _WORST_FIRST.index(judged[0]),
    )


def hidden_by_length(probed: Probed) -> Iterator[Finding]:
    for each in degenerate_replies(probed.score):
        yield replace(each, severity="error") if probed.score.is_void else each
    yield from () if probed.is_mixed else slow_parts(probed.score)


def has_other_fault(probed: Probed) -> bool:
    return probed.is_failing or has_error(hidden_by_length(probed))


def of_other_method(served: ServedModels) -> str:
    return f"The server speculates with {served.method}; the thresholds are DFlash's."


def _verdict(probed: Probed, score: Score, next_step: str) -> tuple[Name, list[Finding]]:
    """Of one server process, by smoke's thresholds on the length, and one on the first draft.

    The finding names no cause, since that may be the engine.
    """
    if score.is_void or probed.is_mixed:
        return "inconclusive", []
    name = judge(score)
    if name == "healthy" and has_other_fault(probed):
        return "inconclusive", []
    if name == "healthy":
        message = "The drafter works, but a length cannot rule out a wrong value in its config."
        return name, [info("verdict-healthy", message, "`dflash-forge smoke` can do that.")]
    is_long, firsts = score.steps >= STEPS_TO_CONDEMN, score.first_draft
    first, first_at_best = firsts.length - 1, firsts.interval[1] - 1
    figures = _figures(score)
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
        next_step = "Give `probe` more prompts, a larger --max-new-tokens, or a longer --watch."
    elif score.observations == 1:
        message = f"{figures}. One prompt, or one burst of traffic, is too little for a verdict."
        next_step = "Give `probe` more prompts, or a longer --watch."
    return name, [warning("verdict-inconclusive", message, next_step)]


def _figures(score: Score) -> str:
    first = score.first_draft.length - 1
    figures = f"The acceptance length is {score.length:.2f}"
    if score.rate is not None:
        figures += f", from {score.rate:.1%} of all drafts"
    if score.has_positions:
        figures += f", and the first draft of a step is accepted {first:.0%} of the time"
    elif first < 1:
        figures += f", so the first draft of a step is accepted at most {first:.0%} of the time"
    return figures
