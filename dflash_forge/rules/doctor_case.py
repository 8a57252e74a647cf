"""One Case from all of a user's things. Where two tell the same, the running server counts most."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dflash_forge.checkpoint.folders import holds_weights
from dflash_forge.core import files, hub
from dflash_forge.core.findings import Finding, ForgeError, error, info, listed, warning
from dflash_forge.core.progress import Progress
from dflash_forge.drafters.drafter import CONFIG_NAME, Drafter, open_drafter
from dflash_forge.engines.client import Client
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch.syntax import is_variable
from dflash_forge.engines.logs.log import Log
from dflash_forge.engines.release import Release
from dflash_forge.measure.default_thinking import default_thinking
from dflash_forge.measure.prober import Probed, Prober
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.reports import ProbeSettings
from dflash_forge.rules.acceptance import score_of
from dflash_forge.rules.case import Case
from dflash_forge.rules.doctor_inputs import Kind, Thing

_TIMEOUT = 120.0  # seconds for a request


def case_of(
    things: Sequence[Thing], engine: str | None, api_key: str | None, progress: Progress
) -> Case:
    reports = tuple((each.name, each.content) for each in things if each.kind == "report")
    case = Case(launch=_launch(things), reports=reports)
    if address := _only(things, "server"):
        try:
            case = _with_server(case, Client(address.name, api_key, _TIMEOUT), progress)
        except ForgeError as failure:
            if len(things) == 1 or failure.finding.code != "server-unreachable":
                raise
            case = replace(case, notices=(failure.finding,))  # the other things may tell why
    if log := _joined([each.content for each in things if each.kind == "log"]):
        case = _with_log(case, log)
    named = _only(things, "release")
    release = _release(case, Release.parse(engine) if engine else named.content if named else None)
    drafter, notices = _drafter(case, [each for each in things if each.kind == "drafter"])
    target = _only(things, "target")
    opened = _opened(case, drafter, target.name if target else None, release)
    known = {name: getattr(case, name) for name in ("server", "log", "probed", "reports")}
    notices = (*case.notices, *notices, *opened.notices)
    case = replace(opened, **known)
    return replace(case, notices=(*notices, *_lacking_files(case))).with_tables_compared()


def _lacking_files(case: Case) -> Iterator[Finding]:
    """A line may be for another machine, so its drafter is missed only where its folder is here."""
    drafter, line = case.drafter, case.launch
    if drafter.checkpoint and not drafter.config:
        message = f"No {CONFIG_NAME} was found for {drafter.name}."
        yield error("config-not-found", message, case.starting_afresh)
    if not line or case.log or case.server or "/" not in (line.speculation.drafter or ""):
        return
    path = Path(line.on_this_machine(line.speculation.drafter or ""))
    is_mapped = not line.container or line.container.outside(line.speculation.drafter or "")
    if is_mapped and path.parent.name and not is_variable(str(path)) and any(path.parent.glob("*")):
        if not files.occupied(path):
            message = f"The line's drafter, {path}, does not exist, though {path.parent} does."
            yield error("file-not-found", message, "Correct the path.")
        elif path.is_dir() and not holds_weights(path):
            message = f"The line's drafter, {path}, holds no weights."
            yield error("checkpoint-not-found", message, "Download or copy them there.")


def _launch(things: Sequence[Thing]) -> LaunchLine | None:
    """A script brings along the --config file that it names."""
    given = [each for each in things if each.kind == "launch"]
    settings = [x.content.settings for x in given]
    named = {Path(each.origin).resolve() for each in settings if each and not each.is_alone}
    launch = _only([each for each in given if Path(each.name).resolve() not in named], "launch")
    return launch.content if launch else None


def _with_log(case: Case, log: Log) -> Case:
    """A server that answers outranks its log, and the log a file that may never have been run."""
    never_started = log.failures and not log.has_served
    if case.server and (never_started or not _may_be(case.server.release, log.release)):
        return _leaving_out(case, f"{log.origin} is not of the server that answers now")
    if case.launch and not _may_be_of(case.launch, log):
        reason = f"{case.launch.origin} does not start what the log shows"
        case = replace(_leaving_out(case, reason), launch=None)
    # Rules would take a flag that a partial echo lacks for one that was not given.
    echoed = replace(log.launch, echo=log.echo) if log.launch and log.is_launch_whole else None
    logged = Probed(score_of(log.stretches)) if log.stretches else None
    return replace(case, log=log, launch=case.launch or echoed, probed=case.probed or logged)


def _may_be(one: Release, other: Release | None) -> bool:
    if other is None:
        return True
    return one.engine is other.engine and (one == other or not (one.is_exact and other.is_exact))


def _may_be_of(line: LaunchLine, log: Log) -> bool:
    if log.release and log.release.engine is not line.engine:
        return False
    given = line.speculation.drafter or ""
    is_hidden = is_variable(given) or line.unread or line.serves_speculators_model
    return bool(is_hidden or not log.drafter or Path(log.drafter).name == Path(given).name)


def _leaving_out(case: Case, reason: str) -> Case:
    fix = "Give things that are of one and the same start."
    notice = warning("log-of-other-launch", f"{reason}, so it was left out.", fix)
    return replace(case, notices=(*case.notices, notice))


def _only(things: Sequence[Thing], kind: Kind) -> Thing | None:
    if len(found := [each for each in things if each.kind == kind]) > 1:
        raise _too_many(found)
    return next(iter(found), None)


def _too_many(things: Sequence[Thing]) -> ForgeError:
    message = f"{listed([each.name for each in things])} were each taken for a {things[0].kind}."
    return ForgeError("option-invalid", message, "Give one of them at a time.")


def _joined(logs: Sequence[Log]) -> Log | None:
    """Several are the parts of one server's: its two streams, or its nodes."""
    if len(logs) < 2:
        return next(iter(logs), None)
    starts = {(str(x.release), x.launch.text) for x in logs if x.banner and x.launch}
    if len(starts) > 1 or len({x.release.engine for x in logs if x.release}) > 1:
        raise _too_many([Thing(each.origin, "log") for each in logs])
    main = max(logs, key=lambda each: (bool(each.banner), bool(each.launch), bool(each.release)))
    return replace(
        main,
        last_alive=next((each.last_alive for each in logs if each.has_served), None),
        failures=tuple(entry for each in logs for entry in each.failures),
        entries=tuple(entry for each in logs for entry in each.entries),
        stretches=tuple(stretch for each in logs for stretch in each.stretches),
    )


def _with_server(case: Case, client: Client, progress: Progress) -> Case:
    server = client.identify()
    probed = Prober(client, server, ProbeSettings()).send(BUILT_IN_PROMPTS, progress)
    _, found = default_thinking(client, server, probed, None, progress)
    score = replace(probed.score, findings=(*probed.score.findings, *found))
    return replace(case, server=server, probed=replace(probed, score=score))


def _release(case: Case, named: Release | None) -> Release | None:
    """An image's tag is left to Case.open, as the least sure of all."""
    if named and case.log and case.log.release and not _may_be(named, case.log.release):
        message = f"{case.log.origin} is a log of {case.log.release.option}, not of {named.option}."
        raise ForgeError("option-invalid", message, "Name no release, or give the log of that one.")
    probed = (
        Release.of_server(r.engine, r.versions.get(r.engine))
        for _, r in case.reports
        if r.url and r.engine
    )
    said = [named, case.server and case.server.release, case.log and case.log.release, *probed]
    releases = [each for each in said if isinstance(each, Release)]
    alike = [each for each in releases if each.engine is releases[0].engine]
    return max(alike, key=lambda each: each.is_named, default=None)


def _drafter(case: Case, given: Sequence[Thing]) -> tuple[Drafter, tuple[Finding, ...]]:
    """What is wrong with its files is a finding here, and no reason to stop."""
    drafter = Drafter("")
    try:
        drafter = _given_drafter(given) if given else _named_drafter(case)
        if drafter.name and not drafter.checkpoint:
            drafter.require_config()
    except ForgeError as failure:
        if failure.finding.code == "option-invalid":
            raise
        if failure.finding.code in (*hub.ACCESS_FAILURES, "file-not-found"):
            message = f"The drafter cannot be read here: {failure.finding.message}"
            return drafter, (info("weights-not-checked", message, failure.finding.fix),)
        return drafter, (failure.finding,)
    return drafter, ()


def _given_drafter(given: Sequence[Thing]) -> Drafter:
    """A config and weights may come apart, or each beside the folder that holds them."""
    if failures := [each.content for each in given if isinstance(each.content, ForgeError)]:
        raise failures[0]
    drafters: list[Drafter] = [each.content for each in given]
    weights = {Path(each.checkpoint.source).resolve(): each for each in drafters if each.checkpoint}
    configs = {x.config.origin: x for x in drafters if x.config and not x.checkpoint}
    if len(weights) > 1 or len(configs) > 1:
        raise _too_many(given)
    if weights and configs:
        (one,), (config,) = weights.values(), configs
        return open_drafter(one.weights_name, config=config)
    return next(iter([*weights.values(), *drafters]))


def _named_drafter(case: Case) -> Drafter:
    name = case.served.drafter
    if case.server and name == case.server.served.drafter:
        name = case.server.within_reach(name)
    if not (name and (hub.is_hub_id(name) or files.occupied(Path(name)))):
        name = next((report.drafter for _, report in case.reports if report.drafter), name)
    if case.served.may_be_dflash:
        return open_drafter(name) if name else Drafter("")
    with suppress(ForgeError):  # under another method, only a DFlash drafter is of interest
        if (drafter := open_drafter(name or "")).variant.is_dflash:
            return drafter
    return Drafter("")


def _opened(case: Case, drafter: Drafter, target: str | None, release: Release | None) -> Case:
    """A target that was only named by a log, a server or a report may be out of reach."""
    engine = release.option if release else None
    if target is None and not case.launch:
        served = case.server.within_reach(case.served.target) if case.server else case.served.target
        if name := served or next((report.target for _, report in case.reports), None):
            with suppress(ForgeError):
                return Case.open(drafter, name, engine=engine)
    return Case.open(drafter, target, engine=engine, command=case.launch)
