"""Which finding is the likeliest cause, and the lines that show it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from dflash_forge.core import files, limits
from dflash_forge.core.findings import Finding, ForgeError, Quote
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.launch.mistakes import of_a_fork
from dflash_forge.engines.logs.log import Entry
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import has_consequence, keys_named
from dflash_forge.rules.cure_steps import IF_ALIKE
from dflash_forge.rules.log import UNEXPLAINED, VAGUE, drafting_function
from dflash_forge.rules.release_faults import fault_behind, foretells_a_stop, partial_setup

# They say that something is wrong, and not why.
SYMPTOMS = (
    "verdict-broken",
    "verdict-weak",
    "drafter-at-fault",
    "below-card",
    "prompt-failed",
    "server-unreachable",
)
# Warnings that tell of a cost, beside those that check.py gives a consequence.
_COSTS = (
    *("recovered-config-unused", "drafts-from-anchor", "engine-differs", "launch-draft-count"),
    *("taps-differ", "acceptance-falls-with-context", "slow-part"),
)
_KEYS_BY_WORD = {
    r"\b[Tt]ap": "target_layer_ids",
    "mask": "mask_token_id",
    "archit": "architectures",
}
# Where these hold, nothing is drafted or nothing accepted. Some releases cope with the last.
_NOT_DRAFTING = ("launch-no-drafter", "launch-line-rejoined", "vocab-mismatch")
# An engine warns that these may cost acceptance, which a good one shows that they do not.
_LOGGED_DOUBTS = (
    "engine-dtype",
    "launch-draft-count",
    "mask-missing",
    "num-target-layers-mismatch",
)
_MOST_KEYS = 2
# To tell which fault of the files a log's message is of.
_ABOUT_THE_FILES = re.compile(r"dflash-forge (recover|infer-config|validate|export) ")
_NAMES_ITS_CURE = re.compile(r"dflash-forge (recover|infer-config|export) |validate [^`]*-fix")
_OF_ANY_MESSAGE = ("config-of-another-drafter", "config-not-dflash", "config-not-found")
_OF_SHAPES = {
    *("shape-mismatch", "head-count-mismatch", "head-dim-mismatch", "head-dim-missing"),
    *("tap-count-mismatch", "target-mismatch", "config-key-missing"),
}
_OF_TAPS = {"taps-missing", "taps-unsorted", "taps-duplicate", "tap-out-of-range"}
_KIN = (  # faults that give one another's messages
    {*_OF_SHAPES, "taps-missing"},
    {*_OF_TAPS, "tap-count-mismatch", "config-key-misplaced"},
    {"mask-missing", "mask-out-of-range", "config-key-misplaced"},
)


def as_the_server_shows(case: Case, findings: Sequence[Finding]) -> list[Finding]:
    """A server that serves has started, whatever its release or its line was thought to refuse."""
    if not _has_served(case):
        return list(findings)
    codes = {each.code for each in findings}
    has_drafted = case.probed and case.probed.score.steps and codes.isdisjoint(SYMPTOMS)
    is_other_kind = not (case.served.may_be_dflash or case.drafter.name)
    belied = ("launch-path-unseen", *(_NOT_DRAFTING if has_drafted or is_other_kind else ()))

    def is_belied(finding: Finding) -> bool:
        fault = None if case.config else fault_behind(finding, case.release)
        is_idle = fault and not fault.usual and "verdict-healthy" in codes
        return finding.code in belied or bool(is_idle and finding.severity == "warning")

    kept = (each for each in findings if not foretells_a_stop(each, case.release))
    return [replace(each, severity="info") if is_belied(each) else each for each in kept]


def _has_served(case: Case) -> bool:
    return bool(case.server or (case.log and case.log.has_served and not case.log.failures))


def likeliest_cause(case: Case, findings: Sequence[Finding]) -> Finding | None:
    """None where nothing is wrong, and where the server failed for a reason that is not known."""
    logged = {each: entry for each in findings if (entry := entry_behind(case, each))}
    others = [each for each in findings if each not in logged and each.code not in SYMPTOMS]
    if failure := next((each for each in logged if each.severity == "error"), None):
        cause = _cause_of_failure(case, failure, logged[failure], others)
        return cause and _shown(case, cause)
    symptoms = [each for each in findings if each.code in SYMPTOMS]
    works = any(each.code == "verdict-healthy" for each in findings)
    is_low = any(each.code != "server-unreachable" for each in symptoms)
    causes = (
        *(each for each in others if each.severity == "error"),
        *(each for each in others if each.code == "launch-drafter-differs"),
        *(each for each in logged if _is_logged_cost(each, works=works)),
        *(each for each in others if _costs(case, each, works=works, is_low=is_low)),
        *symptoms,
        *(of_a_fork(case.launch) if case.launch and not (case.log or case.server) else ()),
    )
    measured = (quote for each in symptoms for quote in each.evidence)
    return _shown(case, _beside_a_server(case, causes[0]), *measured) if causes else None


def entry_behind(case: Case, finding: Finding) -> Entry | None:
    entries = case.log.every_entry if case.log and finding.evidence else ()
    return next((each for each in entries if each.quote is finding.evidence[0]), None)


def _cause_of_failure(
    case: Case, failure: Finding, entry: Entry, others: Sequence[Finding]
) -> Finding | None:
    """What the other rules found of the same fault is more exact, and its cure has been tried."""
    errors = [each for each in others if each.severity == "error"]
    is_in_loading = case.log and not case.log.has_served
    alone = [each for each in errors if each.code == "drafter-as-model"]
    if alone and is_in_loading and failure.code != "not-the-drafter":  # it fails in many ways
        same = alone
    elif failure.code == UNEXPLAINED:
        same = errors if case.config and is_in_loading and drafting_function(entry) else []
    elif fault := fault_behind(failure, case.release):
        same = [f for f in others if case.config and fault_behind(f, case.release) is fault]
    elif case.drafter.name and _ABOUT_THE_FILES.search(failure.fix):
        alike = [f for f in others if f.code == failure.code and f.severity != "info"]
        risks = [f for f in others if _may_stop(fault_behind(f, case.release))]
        kin = [each for each in (*errors, *risks) if _may_give(case, each, failure)]
        same = [*(each for each in alike if each in errors), *kin, *alike]
        # An export may be for sound files in another form, and unseen parts may hide the error.
        if not (case.lacking or "dflash-forge export" in failure.fix):
            since = f"{case.drafter.name} has no such error: it may have been mended since."
            fix = f"Start the server again. {IF_ALIKE}, see that it reads this copy. {failure.fix}"
            failure = replace(failure, message=f"{failure.message} {since}", fix=fix)
    else:
        same = [f for f in errors if f.code == failure.code and (f.cure or not failure.cure)]
        same += [f for f in errors if f.cure and any(flag in failure.fix for flag in f.cure.flags)]
    if same:
        return replace(same[0], severity="error", evidence=(entry.quote, *same[0].evidence))
    return None if failure.code == UNEXPLAINED else failure


def _may_give(case: Case, fault: Finding, failure: Finding) -> bool:
    """Whether a fault of the files, under another code, can be what the log's message is of."""
    if fault.evidence or fault.code == "launch-flag-refused":  # it is of the line
        return False
    if (row := fault_behind(fault, case.release)) and not row.says:  # it shares a commoner one's
        return True
    is_vague = not _NAMES_ITS_CURE.search(failure.fix)
    return (
        is_vague
        or fault.code in _OF_ANY_MESSAGE
        or any({fault.code, failure.code} <= each for each in _KIN)
    )


def _may_stop(fault: KnownFault | None) -> bool:
    return fault is not None and not (fault.is_silent or fault.quiet)


def _is_logged_cost(finding: Finding, *, works: bool) -> bool:
    is_belied = works and finding.code in _LOGGED_DOUBTS
    return finding.severity == "warning" and finding.code not in VAGUE and not is_belied


def _beside_a_server(case: Case, cause: Finding) -> Finding:
    """Files that the release refuses are at fault, but are not those of a server that serves."""
    stops = cause.code in _OF_SHAPES or f"{case.release} " in cause.message
    is_refusal = case.config and cause.severity == "error" and stops
    if is_refusal and _has_served(case) and not fault_behind(cause, case.release):
        return replace(cause, message=f"{cause.message} The server did start, so on other files.")
    return cause


def is_part_of(case: Case, finding: Finding, cause: Finding) -> bool:
    """The cause may have been made of two: the log's, and that of a rule on the files."""
    entry = entry_behind(case, finding)
    is_same_line = entry is not None and entry.quote in cause.evidence
    fault = fault_behind(finding, case.release)
    is_same_fault = fault is not None and fault is fault_behind(cause, case.release)
    return (
        is_same_line
        or (is_same_fault and finding.severity != "info")
        or cause.message.startswith(finding.message)
    )


def _costs(case: Case, finding: Finding, *, works: bool, is_low: bool) -> bool:
    """Whether a warning is of something that lowers this server's acceptance."""
    if finding.severity != "warning":
        return False
    if finding.code in ("slow-when-thinking", "trained-without-thinking"):
        return True  # though the drafter works
    if not (case.release and (fault := fault_behind(finding, case.release))):
        return not works and (has_consequence(finding) or finding.code in _COSTS)
    if not case.config:
        holds = fault.usual or fault.may_hold(partial_setup(case))
        is_sure = bool(holds and case.release.has(fault))
    else:
        is_sure = is_low or case.release.has(fault)
    if fault.effect == "weakens":
        return is_sure
    return is_sure and ((fault.effect == "ruins" and not works) or (fault.quiet and is_low))


def _shown(case: Case, cause: Finding, *symptoms: Quote) -> Finding:
    """With every line that bears on it."""
    lines, launch = [], case.launch
    if fault_behind(cause, case.release):
        image = launch.quote_image() if launch and launch.image else None
        banner = case.log.banner if case.log and case.log.release == case.release else None
        lines.append(banner or image)
    elif IF_ALIKE not in cause.fix and (not cause.evidence or entry_behind(case, cause)):
        lines += _config_lines(case, cause)
    if launch and not cause.evidence:
        named = [flag for flag in re.findall(r"--[\w-]+", cause.message) if flag in launch.flags]
        lines += map(launch.quote, named[:1])
    evidence = dict.fromkeys(filter(None, (*cause.evidence, *lines, *symptoms)))
    return replace(cause, evidence=tuple(evidence))


def _config_lines(case: Case, cause: Finding) -> Iterator[Quote]:
    if not (case.config and (path := case.config.path)) or cause.code in SYMPTOMS:
        return
    changed = [key.rpartition(".")[2] for key in cause.cure.keys] if cause.cure else []
    changed += [key for word, key in _KEYS_BY_WORD.items() if re.search(word, cause.message)]
    named = sorted(keys_named(replace(cause, fix="")), key=cause.message.index)
    with suppress(ForgeError):
        lines = files.read_text(path, limits.CONFIG_BYTES).split("\n")
        found = (
            Quote(str(path), number, line[line.index(f'"{key}"') :][:200])
            for key in dict.fromkeys(changed or named)
            for number, line in enumerate(lines, 1)
            if f'"{key}"' in line
        )
        yield from list(found)[:_MOST_KEYS]
