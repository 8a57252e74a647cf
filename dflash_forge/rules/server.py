"""What could lower a server's acceptance: its release's known faults, and the served config."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from dflash_forge.core.findings import Finding, info, warning
from dflash_forge.engines.faults import KnownFault
from dflash_forge.rules.case import Case
from dflash_forge.rules.rule import Outcomes, rule

if TYPE_CHECKING:  # every check imports this module, and few need a client
    from dflash_forge.engines.client import Identity

_MOST_FAULTS = 3  # the table lists the likeliest first


@rule("release-faults")
def release_faults(case: Case, server: Identity) -> Outcomes:
    """Where the drafter is not known: the server's release has no fault that was mended since."""
    release = server.release
    faults = [fault for fault in _possible_faults(case, server) if fault.fixed]
    for fault in faults[:_MOST_FAULTS]:
        yield warning(
            fault.code,
            f"{release} {fault.does}. Whether that affects this drafter was not checked.",
            f"Upgrade to {release.engine.title} {fault.fixed} or later.",
        )
    if others := [f"{fault.does} (until {fault.fixed})" for fault in faults[_MOST_FAULTS:]]:
        yield info("engine-known-fault", f"{release} also {'; '.join(others)}.")


def _possible_faults(case: Case, server: Identity) -> list[KnownFault]:
    """Given the drafter, the engine's rule names the ones that hold for it instead."""
    is_open = server.served.may_be_dflash and not case.drafter.name
    return server.release.silent_faults if is_open and server.release.is_named else []


@dataclass(frozen=True)
class Suspects:
    """The findings on a server's Case, as leads for a user whose acceptance is low."""

    url: str
    identity: Identity
    case: Case
    found: Sequence[Finding]

    @property
    def causes(self) -> list[str]:
        faults = _possible_faults(self.case, self.identity)[:_MOST_FAULTS]
        return [f"{self.identity.release} {fault.does}" for fault in faults]

    def findings(self, *, is_well: bool) -> list[Finding]:
        """A server that does well has shown that none of them is fatal."""
        found = self._of_config if self.case.config else list(self.found)
        if is_well:
            return [replace(f, severity="warning" if self.case.config else "info") for f in found]
        return found if self._is_other_method else [*found, *self._unknowns()]

    @property
    def next_step(self) -> str:
        release, url, steps = self.identity.release, shlex.quote(self.url), self.case.next_steps
        if self._is_other_method:
            method = self.identity.served.method
            return f"The server speculates with {method}; the thresholds are DFlash's."
        if not self.case.config:
            check = f"dflash-forge probe {url} --config DRAFTER"
            if mended := [f for f in _possible_faults(self.case, self.identity) if f.fixed]:
                return (
                    f"Suspect the engine first: {release} has {len(mended)} known fault(s) that "
                    f"lower acceptance. Upgrade to {release.engine.version}, or see which hold "
                    f"for the drafter that it serves: {check}"
                )
            return (
                f"The cause may be the engine or the drafter. Name the one that it serves: {check}"
            )
        smoke = (
            f"`{steps.smoke()} --json > smoke.json; dflash-forge probe {url} --smoke smoke.json`. "
            f"If the server leaves no room for the target, give `smoke` --server {url}."
        )
        curable = {fault.code for fault in release.silent_faults if fault.workaround}
        if release.is_named and any(each.code in curable for each in self._of_config):
            return (
                f"Upgrade {release}, or serve an export that works around what it can: "
                f"`{steps.export(release.option)}`. If it stays low: {smoke}"
            )
        if self._of_config:
            return f"Start with the findings on the served drafter. If it stays low: {smoke}"
        evidence = {"weights": self.case.geometry, "target": self.case.target}
        gaps = " and the ".join(name for name, known in evidence.items() if not known)
        paper = "Nothing is wrong on paper" + (f" (not checked: the {gaps})." if gaps else ".")
        return f"{paper} Measure it without the engine: {smoke}"

    @property
    def _is_other_method(self) -> bool:
        return not (self.identity.served.may_be_dflash or self.case.config)

    @property
    def _of_config(self) -> list[Finding]:
        """A server that answers has started, so a warning that it might not is void."""
        release = self.identity.release
        stops = (fault.does for fault in release.engine.known_faults if fault.effect == "stops")
        void = tuple(f"{release} {does}" for does in (*stops, "may lack DFlash"))
        return [
            each
            for each in self.found
            if each.severity == "error"
            or (each.severity == "warning" and not each.message.startswith(void))
        ]

    def _unknowns(self) -> Iterator[Finding]:
        release, drafter = self.identity.release, self.identity.served.drafter
        if not release.is_named:
            message = (
                "The server does not say which release it is, so no known fault was looked up."
            )
            fix = f"Name it to `dflash-forge probe`: --engine {release.option}@VERSION"
            yield info("engine-known-fault", message, fix)
        elif release.is_newer:
            message = f"{release} is newer than {release.engine.version}, the last that was read."
            yield info("engine-known-fault", f"{message} Its own faults are not known.")
        if drafter and not self.case.config:
            message = f"The server's drafter, {drafter[:300]}, cannot be read from here."
            fix = "Give `dflash-forge probe` a copy as --config."
            yield info("served-config-not-checked", message, fix)
