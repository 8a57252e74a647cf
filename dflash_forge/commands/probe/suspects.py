"""What could lower a server's acceptance: its release's known faults, and the served config."""

from __future__ import annotations

import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from dflash_forge.commands.validate import ValidateReport, validate
from dflash_forge.core import files, hub
from dflash_forge.core.advice import NextSteps
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.engines.client.identify import Identity
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.registry import parse_engine
from dflash_forge.engines.release import Release

_MOST_FAULTS = 3  # the table lists the likeliest first
_DFLASH_METHODS = (None, "dflash", "dspark")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@dataclass(frozen=True)
class Suspects:
    url: str
    engine: str  # as --engine takes it
    release: Release | None = None  # None if it is unknown, or the server runs no DFlash drafter
    other_method: str | None = None
    checked: str | None = None  # the drafter that `validation` is of
    validation: ValidateReport | None = None
    notes: tuple[Finding, ...] = ()

    @property
    def _faults(self) -> list[KnownFault]:
        """Given the drafter, validate names the ones that hold for it instead."""
        return self.release.silent_faults if self.release and not self.validation else []

    @property
    def _config_findings(self) -> list[Finding]:
        """A server that answers has started, so a warning that it might not is void."""
        found = self.validation.findings if self.validation else ()
        faults = self.release.engine.known_faults if self.release else ()
        stops = tuple(f"{self.release} {each.does}" for each in faults if each.effect == "stops")
        cured = (*stops, f"{self.release} may lack DFlash")
        return [
            finding
            for finding in found
            if finding.severity == "error"
            or (finding.severity == "warning" and not finding.message.startswith(cured))
        ]

    @property
    def causes(self) -> list[str]:
        return [f"{self.release} {fault.does}" for fault in self._faults[:_MOST_FAULTS]]

    def findings(self, *, is_well: bool) -> list[Finding]:
        """A server that does well has shown that none of them is fatal."""
        if is_well:
            found = [replace(finding, severity="warning") for finding in self._config_findings]
            return [*found, *(replace(each, severity="info") for each in self._fixed_since())]
        return [*self._config_findings, *self._fixed_since(), *self.notes]

    def next_step(self) -> str:
        if self.other_method:
            return f"The server speculates with {self.other_method}; the thresholds are DFlash's."
        if self._has_workaround():
            return (
                f"Upgrade {self.release}, or serve an export that works around what it can: "
                f"`{self._steps().export(self.engine)}`. If it stays low: {self._smoke()}"
            )
        if self._config_findings:
            return (
                f"Start with the findings on the served drafter. If it stays low: {self._smoke()}"
            )
        if self.validation:
            gaps = " and the ".join(self.validation.unchecked)
            found = "Nothing is wrong on paper" + (f" (not checked: the {gaps})." if gaps else ".")
            return f"{found} Measure it without the engine: {self._smoke()}"
        check = f"dflash-forge probe {shlex.quote(self.url)} --config DRAFTER"
        if self.release and (fixes := [fault.fixed for fault in self._faults if fault.fixed]):
            return (
                f"Suspect the engine first: {self.release} has {len(fixes)} known fault(s) that "
                f"lower acceptance. Upgrade to {self.release.engine.version}, or see which hold "
                f"for the drafter that it serves: {check}"
            )
        return f"The cause may be the engine or the drafter. Name the one that it serves: {check}"

    def _has_workaround(self) -> bool:
        """Whether an export for this release would mend a fault that lowers acceptance."""
        faults = self.release.silent_faults if self.release else []
        mended = {fault.code for fault in faults if fault.workaround}
        return any(finding.code in mended for finding in self._config_findings)

    def _steps(self) -> NextSteps:
        assert self.checked and self.validation
        if self.checked.endswith(".json") and files.occupied(Path(self.checked)):
            return NextSteps(str(Path(self.checked).parent), self.validation.target, self.checked)
        return NextSteps(self.checked, self.validation.target)

    def _smoke(self) -> str:
        url = shlex.quote(self.url)
        return (
            f"`{self._steps().smoke()} --json > smoke.json; "
            f"dflash-forge probe {url} --smoke smoke.json`. If the server leaves no room for the "
            f"target, give `smoke` --server {url}."
        )

    def _fixed_since(self) -> list[Finding]:
        """The release's faults that a later one has mended."""
        if not self.release:
            return []
        faults, title = [fault for fault in self._faults if fault.fixed], self.release.engine.title
        found = [
            warning(
                fault.code,
                f"{self.release} {fault.does}. Whether that affects this drafter was not checked.",
                f"Upgrade to {title} {fault.fixed} or later.",
            )
            for fault in faults[:_MOST_FAULTS]
        ]
        if others := [f"{fault.does} (until {fault.fixed})" for fault in faults[_MOST_FAULTS:]]:
            message = f"{self.release} also {'; '.join(others)}."
            found.append(info("engine-known-fault", message))
        return found


def find_suspects(
    url: str,
    identity: Identity,
    engine: str | None,
    config: files.PathLike | None,
    target: files.PathLike | None,
) -> Suspects:
    """What the user names must be usable. What the server names may be out of reach."""
    served, release = identity.served, _release(identity, engine)
    name = f"{identity.engine}@{release.version}" if release else identity.engine
    if config is None and served.method not in _DFLASH_METHODS:
        return Suspects(url, name, other_method=served.method)
    notes = list(_release_notes(release, identity))
    drafter = _within_reach(served.drafter, url) if config is None else config
    validation = None
    try:
        if drafter is not None:
            validation = _validate(drafter, name, target, _within_reach(served.target, url))
    except ForgeError:
        if config is not None or target is not None:
            raise
    if served.drafter and validation is None:
        message = f"The server's drafter, {served.drafter[:300]}, cannot be read from here."
        notes.append(info("served-config-not-checked", message, "Give a copy as --config."))
    checked = str(drafter) if validation else None
    return Suspects(url, name, release, None, checked, validation, tuple(notes))


def _release(identity: Identity, engine: str | None) -> Release | None:
    """A version in --engine wins over the server's own word."""
    if engine and (named := parse_engine(engine)).is_named:
        return named
    with suppress(ForgeError):
        if identity.version and not identity.version.startswith("0.0.0"):  # a build from source
            return parse_engine(f"{identity.engine}@{identity.version}")
    return None


def _release_notes(release: Release | None, identity: Identity) -> list[Finding]:
    if release is None:
        message = "The server does not say which release it is, so no known fault was looked up."
        return [info("engine-known-fault", message, f"Name it: --engine {identity.engine}@VERSION")]
    if release.is_newer:
        message = f"{release} is newer than {release.engine.version}, the last that was read."
        return [info("engine-known-fault", f"{message} Its own faults are not known.")]
    return []


def _within_reach(name: str | None, url: str) -> str | None:
    """A hub id, or a folder of a server on this machine. Another machine's path may differ here."""
    with suppress(ForgeError, OSError, ValueError):
        place = hub.locate(name or "")
        if isinstance(place, hub.Repo):
            return name
        if urlsplit(url).hostname in _THIS_MACHINE and place.is_dir():
            return name
    return None


def _validate(
    drafter: files.PathLike, engine: str, target: files.PathLike | None, served_target: str | None
) -> ValidateReport:
    if target is None and served_target:
        with suppress(ForgeError):  # then the config's recorded target will do
            return validate(drafter, target=served_target, engine=engine)
    return validate(drafter, target=target, engine=engine)
