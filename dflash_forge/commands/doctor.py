"""The likeliest cause and its cure, from whatever the user has."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dflash_forge.commands.report import Report
from dflash_forge.core import files
from dflash_forge.core.findings import Finding, Quote
from dflash_forge.core.progress import Progress, silent
from dflash_forge.engines.logs.log import Stretch
from dflash_forge.measure.prober import Figures, figures_of
from dflash_forge.rules import acceptance, log, subject
from dflash_forge.rules.case import Case
from dflash_forge.rules.cause import (
    SYMPTOMS,
    as_the_server_shows,
    entry_behind,
    is_part_of,
    likeliest_cause,
)
from dflash_forge.rules.check import RULES, UncheckedRule, check
from dflash_forge.rules.cure_steps import steps_of
from dflash_forge.rules.doctor_case import case_of
from dflash_forge.rules.doctor_inputs import Thing, things_of
from dflash_forge.rules.launch import LaunchSummary, summary_of
from dflash_forge.rules.rule import rules_in

_EVERY_RULE = (*RULES, *rules_in(log, acceptance, subject))
_PERIODS, _FRAMES = 8, 12


@dataclass(frozen=True)
class Period:
    line: int | None  # of the log, at which it starts
    time: str | None  # as the log writes it
    acceptance_length: float
    steps: int


@dataclass(frozen=True)
class DoctorReport(Report):
    things: tuple[Thing, ...]
    engine: str | None
    version: str | None  # None if nothing names the release
    target: str | None
    drafter: str | None  # as given, or as the server names it; see `unchecked` for if it was read
    launch: LaunchSummary | None
    acceptance: Figures | None  # pooled over a log's lines, or over the built-in prompts
    over_time: tuple[Period, ...]
    cause: Finding | None  # None if there is no fault, or if the evidence does not tell
    evidence: tuple[Quote, ...]  # of the cause, or else of a failure that is not explained
    traceback: tuple[str, ...]  # the innermost frames, where that is a log's failure
    cure: tuple[str, ...]  # lines for a shell: commands, and comments that start with "# "
    checked: tuple[str, ...]  # the ids of the rules that ran
    unchecked: tuple[UncheckedRule, ...]  # the others, with the evidence that each needs
    next_command: str | None  # it would settle most of what is open

    @property
    def ok(self) -> bool:
        return super().ok and self.cause is None


def doctor(
    *things: files.PathLike,
    target: files.PathLike | None = None,
    engine: str | None = None,
    api_key: str | None = None,
    progress: Progress = silent,
) -> DoctorReport:
    """Run every rule that the things allow. Raises ForgeError if one of them cannot be used.

    A thing is a log, a launch line or file, a server's address, a drafter, a target, a report,
    or "-" for standard input. With none, the current folder is looked through. A server is sent
    eight short prompts. `engine` is a name, or a name and a version as in "vllm@0.20.1".
    """
    given = things_of(things or ["."])
    if target is not None:
        given = [
            *(x for x in given if x.kind != "target"),
            Thing(files.path_text(target), "target"),
        ]
    case = case_of(given, engine, api_key, progress)
    diagnosis = check(case, _EVERY_RULE)
    findings = as_the_server_shows(case, diagnosis.findings)
    if cause := likeliest_cause(case, findings):
        findings = [cause, *(each for each in findings if not is_part_of(case, each, cause))]
    else:  # a failure that is not explained comes before faults that need not bear on it
        findings.sort(key=lambda each: (each.code, each.severity) != (log.UNEXPLAINED, "error"))
    shown = cause or next((each for each in findings if each.severity == "error"), None)
    cure = steps_of(case, cause, diagnosis.cures) if cause else []
    release, score = case.release, case.probed.score if case.probed else None
    return DoctorReport(
        things=tuple(given),
        engine=release.engine.name if release else None,
        version=release.version if release and release.is_named else None,
        target=case.target.name if case.target else case.served.target,
        drafter=case.drafter.name or case.served.drafter,
        launch=summary_of(case.launch) if case.launch else None,
        acceptance=figures_of(score) if score and score.steps else None,
        over_time=tuple(_over_time(case.log.stretches if case.log else ())),
        cause=cause,
        evidence=shown.evidence if shown else (),
        traceback=_frames(case, shown),
        cure=tuple(cure),
        checked=diagnosis.checked,
        unchecked=diagnosis.unchecked,
        next_command=next((x for x in _settling(case, findings) if not _is_among(x, cure)), None),
        findings=tuple(findings),
    )


def _is_among(command: str, cure: Sequence[str]) -> bool:
    """As a step, or in the comment that stands for one where a name is not known."""
    return command in cure or (len(cure) == 1 and command in cure[0])


def _frames(case: Case, finding: Finding | None) -> tuple[str, ...]:
    entry = entry_behind(case, finding) if finding else None
    return tuple(re.findall(r'File ".*', entry.before)[-_FRAMES:]) if entry else ()


def _over_time(stretches: Sequence[Stretch]) -> Iterator[Period]:
    size = -(-len(stretches) // _PERIODS)
    for start in range(0, len(stretches), size or 1):
        first, score = stretches[start], acceptance.score_of(stretches[start : start + size])
        yield Period(first.quote.line, first.time, score.length, score.steps)


def _settling(case: Case, findings: Sequence[Finding]) -> Iterator[str]:
    """Only a measurement clears a config, but none can run until its errors are mended."""
    has_error = any(each.severity == "error" and each.code not in SYMPTOMS for each in findings)
    if case.launch and case.launch.may_use_bundled_drafter and not case.drafter.name:
        yield from () if case.probed else ["dflash-forge probe URL"]  # there are no files to check
        return
    if case.may_serve_dflash and not has_error:
        if not any(
            report.verdict in ("healthy", "weak") and not report.url for _, report in case.reports
        ):
            yield acceptance.measuring(case)
        elif case.config:
            yield case.next_steps.parity(acceptance.url_of(case))
    is_unseen = any(each.code in ("launch-path-unseen", "drafter-as-model") for each in findings)
    if case.may_serve_dflash and not (case.drafter.name or is_unseen):
        yield case.next_steps.validate(case.release.option if case.release else None)
