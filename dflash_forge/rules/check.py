"""Running every rule that a Case allows, and putting the likeliest cause first."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from dflash_forge.config.provenance import read_note
from dflash_forge.core.findings import Cure, Finding, ForgeError, Severity, warning
from dflash_forge.drafters.registry import FIELDS
from dflash_forge.rules import (
    engine_view,
    identity,
    keys,
    launch,
    launch_file,
    layers,
    loadable,
    provenance,
    records,
    release_faults,
    taps,
    target,
    weights,
)
from dflash_forge.rules.case import Case
from dflash_forge.rules.cure_trials import Adviser
from dflash_forge.rules.engine_view import EngineView
from dflash_forge.rules.rule import Rule, evidence_of, rules_in

# Of two cures for one key the first wins, so shapes and the target come before the config's copies.
_OF_THE_CONFIG = (identity, weights, target, taps, layers, keys, provenance, loadable, records)
RULES = rules_in(*_OF_THE_CONFIG, launch, launch_file, release_faults, engine_view)

NOT_JSON = ("json-comment", "json-encoding", "json-trailing-comma")
# One of these may be about any key, so two findings that share it need not be of one fault.
_OF_ANY_KEY = (
    *("config-key-missing", "config-key-misplaced", "config-conflict", "config-value-type"),
    *("config-value-invalid", "shape-mismatch"),
)
_DEAD = "With wrong taps nothing fails, and acceptance falls sharply."
_WEAK = "With a wrong value nothing fails, and fewer drafts are accepted."
_MASK = "With a wrong mask nothing fails, and fewer drafts are accepted."
_FAR = "Wrong positions cost acceptance, the more the longer the text."
_UNLOADABLE = "The weights will not load."
_OTHERS = ""  # any other code, such as that of an engine's known fault

# The consequence is empty where the message gives it.
_LIKELIEST_FIRST = {
    **dict.fromkeys(("launch-path-unseen", "drafter-as-model"), ""),
    "config-of-another-drafter": "",
    "recovered-config-unused": "What it measured has no effect until an engine is given it.",
    "target-mismatch": "No engine can serve this pair.",
    "differs-from-measured": _WEAK,
    "tap-count-mismatch": _UNLOADABLE,
    "tap-out-of-range": "",
    **dict.fromkeys(("taps-missing", "taps-other-depth", "taps-shifted", "taps-unsorted"), _DEAD),
    "taps-duplicate": _DEAD,
    **dict.fromkeys(("drafts-from-anchor", "target-not-recorded"), ""),
    "mask-out-of-range": "The embedding has no such row.",
    **dict.fromkeys(("mask-missing", "mask-ordinary-token", "mask-is-pad-or-eos"), _MASK),
    "differs-from-published": _WEAK,
    _OTHERS: "",
    **dict.fromkeys(("shape-mismatch", "head-count-mismatch", "head-dim-mismatch"), _UNLOADABLE),
    **dict.fromkeys(("rope-theta-missing", "rope-theta-lost", "rope-theta-unlike-target"), _FAR),
    "rope-partial": _FAR,
    **dict.fromkeys(("layer-types-missing", "hidden-act-unusual", "config-conflict"), _WEAK),
    "block-size-missing": "Drafts past the trained size are seldom accepted.",
    "num-target-layers-mismatch": "Most often the config, and so its taps, is for another target.",
    **dict.fromkeys(("config-key-unread", "config-key-misplaced"), ""),
    **dict.fromkeys(("engine-not-verified", "schema-violation"), ""),
}
_RANKS = {code: rank for rank, code in enumerate(_LIKELIEST_FIRST)}


@dataclass(frozen=True)
class UncheckedRule:
    rule: str
    needs: tuple[str, ...]  # "config", "weights", "target", "engine", "launch", "log" and so on


class Diagnosis(NamedTuple):
    findings: tuple[Finding, ...]  # errors first, since nothing can be measured before they go
    checked: tuple[str, ...]  # the ids of the rules that ran
    unchecked: tuple[UncheckedRule, ...]
    cures: tuple[Cure, ...]  # of the config, one for each key: certain, and good for every engine
    engines: tuple[EngineView, ...]  # the case's release, or else the newest of each engine


def check(case: Case, rules: Iterable[Rule] = RULES) -> Diagnosis:
    """No cure is offered before it has been applied to the case, and the rules have run again."""
    diagnosis = _diagnose(case, rules)
    adviser = Adviser(case, diagnosis.findings, findings_alone)
    findings = tuple(map(adviser.advised, diagnosis.findings))
    return diagnosis._replace(
        findings=findings,
        cures=tuple(adviser.repairs(diagnosis.cures)),
        engines=tuple(view.with_advice_of(findings) for view in diagnosis.engines),
    )


def findings_alone(case: Case) -> tuple[Finding, ...]:
    """To try a change out. Their advice is unchecked, and only a named engine is asked."""
    return _diagnose(case, [r for r in RULES if r is not engine_view.every_engine]).findings


def _diagnose(case: Case, rules: Iterable[Rule]) -> Diagnosis:
    found: list[Finding] = []
    given = evidence_of(case, found)
    outcomes, checked, unchecked = [], [], []
    for rule in rules:
        if needs := rule.lacks(given):
            unchecked.append(UncheckedRule(rule.id, needs))
            continue
        checked.append(rule.id)
        outcomes += (new := list(rule.run(given)))
        found += [each for each in new if isinstance(each, Finding)]
        if rule is identity.is_dflash and found:  # what is of another kind is no evidence
            is_of_weights = found[0].code == "weights-not-dflash"
            given |= dict.fromkeys(("anatomy", "geometry") if is_of_weights else ("config",))
    views = tuple(each for each in outcomes if isinstance(each, EngineView))
    said = {each.message for each in found}  # a rule may have given one a higher severity
    opening = [each for each in _opening_findings(case) if each.message not in said]
    found = [*_with_engines(map(_with_consequence, found), views, case), *opening]
    cures = (each.cure if isinstance(each, Finding) else each for each in outcomes)
    return Diagnosis(
        tuple(sorted(dict.fromkeys(found), key=_rank)),
        tuple(checked),
        tuple(unchecked),
        tuple(_one_for_each_key(each for each in cures if isinstance(each, Cure))),
        views,
    )


def remarks(case: Case) -> list[Finding]:
    """What a command that has made `case.reading()` reports about its drafter and its target.

    Its exit status is its verdict's, so what did not stop the run is at most a warning.
    """
    found = list(_opening_findings(case))
    if not case.drafter.variant.runs_as_given:  # no rule is about such a drafter
        notes = {"values-assumed", *(each.code for each in found)}
        found = [f for f in check(case).findings if f.severity != "info" or f.code in notes]
    found += case.reading_findings
    return [replace(f, severity="warning") if f.severity == "error" else f for f in found]


def _opening_findings(case: Case) -> Iterator[Finding]:
    """About the files themselves, and the parts that were looked for but could not be used."""
    yield from case.drafter.findings
    yield from case.notices
    yield from case.target.findings if case.target else ()
    for found in case.drafter.unusable:
        if found.code in ("tensor-missing", "tensor-contradiction") and _has_own_layout(case):
            message = f"{found.message} The config describes layers that are not known here."
            fix = "Load them in their engine to check them."
            yield warning("weights-not-checked", message, fix)
        else:
            yield found
    if failure := case.target_error:
        message = f"The recorded target could not be used. {_unless_too_new(failure).message}"
        yield warning("target-not-checked", message, "Name it with --target.")
    if file := case.drafter.config:
        for found in file.findings:
            yield replace(found, severity="error") if found.code in NOT_JSON else found
        try:
            read_note(file.raw, file.origin)
        except ForgeError as failure:
            yield replace(_unless_too_new(failure), severity="warning")


def _unless_too_new(failure: ForgeError) -> Finding:
    if failure.finding.code == "format-too-new":
        raise failure
    return failure.finding


def _has_own_layout(case: Case) -> bool:
    if not (config := case.config) or not config.is_dflash:
        return False
    paths = keys.meaningful_keys(config.stated)
    is_reshaped = any(use.reshapes for path, use in keys.KEY_USES.items() if path in paths)
    is_narrower = config.stated.target_hidden_size not in (None, config.stated.hidden_size)
    return is_reshaped or is_narrower or not config.is_fully_known


def _with_engines(
    found: Iterable[Finding], views: Sequence[EngineView], case: Case
) -> list[Finding]:
    """A fault that stops the named engine becomes an error. With none named, it says which stop."""
    own, joined = [each for view in views for each in view.findings], []
    for finding in found:
        if not case.release:
            titles = [v.title for v in views if any(_is_stop_for(finding, f) for f in v.findings)]
            stops = f" This stops {', '.join(titles)}." if titles else ""
            joined.append(replace(finding, message=finding.message + stops))
        elif stop := next((each for each in own if _is_stop_for(finding, each)), None):
            own.remove(stop)
            also = "" if stop.fix in finding.fix else f" (For {views[0].title}: {stop.fix})"
            message, fix = f"{finding.message} {stop.message}", finding.fix + also
            joined.append(Finding(finding.code, "error", message, fix, finding.cure or stop.cure))
        else:
            joined.append(finding)
    return [*joined, *own] if case.release else joined


def _is_stop_for(finding: Finding, stop: Finding) -> bool:
    if finding.evidence or (stop.code, stop.severity) != (finding.code, "error"):
        return False
    return finding.code not in _OF_ANY_KEY or bool(keys_named(finding) & keys_named(stop))


def keys_named(finding: Finding) -> set[str]:
    words = re.findall(r"\w+", f"{finding.message} {finding.fix}")
    return {word for word in words if word in FIELDS or "_" in word} - {"dflash_config"}


def has_consequence(finding: Finding) -> bool:
    """Whether it is known to cost acceptance, or to stop the weights from loading."""
    return bool(_LIKELIEST_FIRST.get(finding.code))


def _with_consequence(finding: Finding) -> Finding:
    consequence = not finding.evidence and _LIKELIEST_FIRST.get(finding.code)  # a log shows its own
    return replace(finding, message=f"{finding.message} {consequence}") if consequence else finding


def _rank(finding: Finding) -> tuple[int, int]:
    return get_args(Severity).index(finding.severity), _RANKS.get(finding.code, _RANKS[_OTHERS])


def _one_for_each_key(cures: Iterable[Cure]) -> Iterable[Cure]:
    first: dict[str, Cure] = {}
    for cure in cures:
        for path, value in cure.keys.items():
            first.setdefault(path, Cure(cure.reason, {path: value}))
    return first.values()
