"""A release's known faults where the drafter is not at hand. With it, engine_view.py has them."""

from __future__ import annotations

from dflash_forge.core.findings import Cure, Finding, info, offer, warning
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.release import Release
from dflash_forge.engines.setup import NotKnown, PartialSetup, Setup
from dflash_forge.rules.case import Case
from dflash_forge.rules.rule import Outcomes, error_if, rule

MOST_FAULTS = 3  # to name; each engine lists the likeliest first


@rule("release-faults")
def release_faults(case: Case, release: Release) -> Outcomes:
    """Without the drafter: the release has no fault that the line meets, or that is mended now."""
    setup = partial_setup(case)
    met = [fault for fault in _open_faults(case) if fault.may_hold(setup)]
    for fault in met:
        message = f"{release} {release.hedged(fault, fault.describe(setup))}."
        severity = error_if(fault.effect in ("stops", "ruins") and release.has(fault))
        yield Finding(fault.code, severity, message, *mending_of(fault, release, setup))
    faults = [fault for fault in mended_faults(case) if fault not in met]
    for fault in faults[:MOST_FAULTS]:
        doubt = "Whether that affects this drafter was not checked."
        if fault.usual:
            doubt = "That affects a drafter unless its config was adapted, which was not checked."
        message = f"{release} {release.hedged(fault, fault.does)} (before {fault.fixed}). {doubt}"
        yield warning(fault.code, message, *mending_of(fault, release, setup))
    if others := faults[MOST_FAULTS:]:
        also = "also" if all(map(release.has, others)) else "may also be a release that"
        does = "; ".join(f"{fault.does} (before {fault.fixed})" for fault in others)
        yield info("engine-known-fault", f"{release} {also} {does}.")


def partial_setup(case: Case) -> Setup:
    return PartialSetup.of(case.target, case.launch.launch if case.launch else None)


def possible_faults(case: Case) -> list[KnownFault]:
    """What may lower the acceptance, for all that the target and the launch line tell."""
    setup = partial_setup(case)
    return [f for f in _open_faults(case) if f.is_silent and f.may_hold(setup) is not False]


def mended_faults(case: Case) -> list[KnownFault]:
    """Those of them that an upgrade ends."""
    return [fault for fault in possible_faults(case) if fault.fixed]


def _open_faults(case: Case) -> list[KnownFault]:
    release = case.release
    if case.drafter.name or not (release and release.is_named and case.may_serve_dflash):
        return []
    return list(filter(release.may_have, release.engine.known_faults))


def mending_of(fault: KnownFault, release: Release, setup: Setup) -> tuple[str, Cure | None]:
    """A finding's fix and its cure. The release that mends one fault may refuse a drafter that we
    have not seen, so the move is to the newest."""
    upgrade = release.engine.upgrade_to_newest if fault.fixed else None
    try:
        cure = fault.cure(setup, upgrade)
    except NotKnown:  # the workaround is made of the config's values
        lead = f"{upgrade.advice} Or let" if upgrade else "Let"
        more = "" if "dflash-forge export" in fault.fix else fault.fix
        return f"{lead} `dflash-forge export` work around it. {more}".strip(), upgrade
    return f"{offer(cure.ways if cure else ())} {fault.fix}".strip(), cure


def fault_behind(finding: Finding, release: Release | None) -> KnownFault | None:
    """The row of the release's table that a finding was made of."""
    faults = filter(release.may_have, release.engine.known_faults) if release else ()
    worded = [fault for fault in faults if fault.does in finding.message]
    return max(worded, key=lambda fault: len(fault.does), default=None)


def foretells_a_stop(finding: Finding, release: Release | None) -> bool:
    fault = fault_behind(finding, release)
    return fault.effect == "stops" if fault else f"{release} may lack DFlash" in finding.message
