"""Rules on a log. What each message means is in the engines' data files."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import Template
from typing import NamedTuple

from dflash_forge.core.blocks import shortened
from dflash_forge.core.findings import Finding, Severity, info, listed, warning
from dflash_forge.engines.engine import all_engines
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.logs.log import Entry, Log
from dflash_forge.engines.messages import Groups, Kind, Message, common_messages, messages_of
from dflash_forge.engines.release import Release
from dflash_forge.rules.acceptance import measuring
from dflash_forge.rules.case import Case
from dflash_forge.rules.engine_view import setup_of_case
from dflash_forge.rules.release_faults import mending_of, partial_setup
from dflash_forge.rules.rule import Outcomes, error_if, rule

UNEXPLAINED = "log-unexplained"
VAGUE = ("not-the-drafter", UNEXPLAINED)
_DRAFTING_CODE = re.compile(r"dflash|dspark|spec_decode|speculative|draft", re.IGNORECASE)
_SEVERITIES: dict[Kind, Severity] = {"cause": "error", "cost": "warning"}

Fitting = list[tuple[Message, Groups]]


class Recognised(NamedTuple):
    kind: Kind
    finding: Finding


@rule("log")
def log_messages(case: Case, log: Log) -> Outcomes:
    """Nothing in the log failed, and the engine has not warned of anything that slows it."""
    known = {entry: _recognised(case, log, entry) for entry in log.every_entry}
    if failure := _failure(log, known):
        yield failure
    elif log.echo and not (log.has_served or case.server):
        message = "The log ends while the server is still starting, with no error."
        fix = "Give the rest. If there is none, see whether the system killed it for memory."
        yield warning(UNEXPLAINED, message, fix)
    said: dict[tuple[str, str], Finding] = {}
    for each in map(known.get, (*log.failures, *log.entries)):
        if each and each.kind in ("cost", "harmless"):
            said.setdefault((each.finding.code, each.finding.fix), each.finding)
    yield from said.values()
    if log.has_later_start:
        message = "A later start in the log has neither served nor failed yet, and was not judged."
        yield info("log-harmless", message)
    if log.servers:
        message = f"The log holds {listed(log.servers)}. The first fares worst, and was judged."
        yield info("log-harmless", message)


def _failure(log: Log, known: Mapping[Entry, Recognised | None]) -> Finding | None:
    """The first cause counts, and what ended the server comes before what it outlived."""
    failed = (*log.failures, *log.earlier_failures)
    suspects = failed if log.has_served else log.every_entry
    for has_ended in (True, False):
        among = {x: known[x] for x in suspects if x.is_outlived != has_ended}
        cause = next((x.finding for x in among.values() if x and x.kind == "cause"), None)
        unknown = next((entry for entry, x in among.items() if not x and entry in failed), None)
        aftermath = next((entry for entry, x in among.items() if x and x.kind == "aftermath"), None)
        if cause and not (unknown and _may_follow(cause, unknown)):
            is_error = has_ended or cause.code not in VAGUE
            return cause if is_error else replace(cause, severity="warning")
        if unknown:
            return _unexplained(unknown)
        if aftermath and has_ended:
            message = "The server stopped, but the log holds only what came after the cause."
            fix = "Give the whole log of that start, with standard error and every worker's lines."
            severity = error_if(not log.has_served)  # an ordinary shutdown may print the same
            return Finding(UNEXPLAINED, severity, message, fix, evidence=(aftermath.quote,))
    return None


def _recognised(case: Case, log: Log, entry: Entry) -> Recognised | None:
    """A fragment may not show its engine, and then the message does."""
    releases = [case.release] if case.release else [Release(e, e.version) for e in all_engines()]
    for release in releases:
        fitting = _fitting(messages_of(release.engine), entry)
        faults = [each.fault.knowing(groups) for each, groups in fitting if each.fault]
        if faults := _possible(case, release, faults):
            return Recognised("cause", _of_faults(case, release, faults, entry))
        others = [each for each in fitting if not each[0].fault]
        if found := _of_messages(case, log, release, others, entry):
            return found
    return _of_messages(case, log, case.release, _fitting(common_messages(), entry), entry)


def _fitting(messages: Sequence[Message], entry: Entry) -> Fitting:
    return [(each, groups) for each in messages if (groups := each.found_in(entry)) is not None]


def _possible(case: Case, release: Release, faults: list[KnownFault]) -> list[KnownFault]:
    """Those that the release, the line and the target allow; or that the drafter bears out."""
    if not (faults and case.may_serve_dflash):
        return []
    setup = partial_setup(case)
    allowed = [f for f in faults if release.may_have(f) or not release.is_named]
    allowed = [fault for fault in allowed if fault.may_hold(setup) is not False]
    if allowed and case.config and case.config.is_dflash:
        setup = setup_of_case(release.engine, case)
    return [fault for fault in allowed if fault.may_hold(setup)] or allowed


def _of_faults(case: Case, release: Release, faults: list[KnownFault], entry: Entry) -> Finding:
    likeliest, *others = {fault.does: fault for fault in faults}.values()
    until = f" (before {likeliest.fixed})" if likeliest.fixed else ""
    setup = partial_setup(case)
    is_sure = likeliest.effect != "risks" or likeliest.may_hold(setup)
    lead = "This is" if is_sure and not others else "This may be"
    message = f"{lead} a known fault: {_name_of(release)} {likeliest.does}{until}."
    if others:
        alike = "; or that it ".join(fault.does for fault in others)
        message += f" It may also mean that it {alike}."
    fix, cure = mending_of(likeliest, release, setup)
    return Finding(likeliest.code, "error", message, fix, cure, (entry.quote,))


def _of_messages(
    case: Case, log: Log, release: Release | None, fitting: Fitting, entry: Entry
) -> Recognised | None:
    """By the first that the rest of the log does not rule out."""
    for message, groups in fitting:
        if meaning := message.meaning(groups, replace(log, release=release)):
            # A log may be a stranger's, so nothing of it may pass for a command in backticks.
            values = {name: shortened(text.replace("`", "'")) for name, text in groups.items()}
            values = _names_and_commands(case, release) | values
            means, fix = (Template(x).safe_substitute(values) for x in (meaning.means, meaning.fix))
            severity = _SEVERITIES.get(message.kind, "info")
            finding = Finding(meaning.code, severity, means, fix, meaning.cure, (entry.quote,))
            return Recognised(message.kind, finding)
    return None


def _names_and_commands(case: Case, release: Release | None) -> dict[str, str]:
    steps = case.next_steps
    return {
        "release": _name_of(release) if release else "The engine",
        "drafter": steps.weights or "the drafter",
        "target": steps.target or "the target",
        "smoke": measuring(case),
        "recover": steps.recover(),
        "infer_config": steps.infer_config(),
        "repair": steps.repair(),
        "validate": steps.validate(release.option if release else None),
        "export": steps.export(release.option if release else "ENGINE"),
    }


def _name_of(release: Release) -> str:
    return str(release) if release.is_named else release.engine.title


def _unexplained(entry: Entry) -> Finding:
    if entry.is_outlived:
        message = "The log has an error that is not known here, after which the server went on."
        return Finding(UNEXPLAINED, "warning", message, "", evidence=(entry.quote,))
    message = "The first error in the log is not one that is known here."
    if function := drafting_function(entry):
        message += f" It was raised under the engine's code for drafting ({function})."
    fix = (
        "Start the server once without the drafter: if it fails alike, the drafter is not the "
        "cause. Else report it to the engine, with the page from `dflash-forge doctor --report`."
    )
    return Finding(UNEXPLAINED, "error", message, fix, evidence=(entry.quote,))


def drafting_function(entry: Entry) -> str | None:
    """The innermost one in its traceback. Users' own folders are often named after DFlash too."""
    frames = re.findall(r'File "[^"]*?((?:[^"/]*/)?[^"/]*)", line [0-9]+, in (\w+)', entry.before)
    return next((f[1] for f in reversed(frames) if _DRAFTING_CODE.search(" ".join(f))), None)


def _may_follow(cause: Finding, earlier: Entry) -> bool:
    """A port in use, say, may be what an earlier crash left behind."""
    is_later = (cause.evidence[0].line or 0) > (earlier.quote.line or 0)
    return is_later and cause.code in VAGUE and 'File "' in earlier.before
