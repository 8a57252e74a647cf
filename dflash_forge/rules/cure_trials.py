"""Trying each cure on the Case before it is offered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from dflash_forge.core.findings import Cure, Finding, ForgeError, offer
from dflash_forge.rules.case import Case

MOST_STEPS = 4  # cures in a row, each for an error that the one before it brought


def new_errors(before: Iterable[Finding], after: Iterable[Finding]) -> list[Finding]:
    """Those that a change has brought. A message may change with it, so codes are counted."""
    old, new = ([f for f in found if f.severity == "error"] for found in (before, after))
    more = Counter(each.code for each in new) - Counter(each.code for each in old)
    return [each for each in new if each.code in more and each not in old]


class Route(NamedTuple):
    cure: Cure  # with those of the errors that it brings
    obstacle: Finding | None  # an error that it brings, and that has no cure


@dataclass(frozen=True)
class Adviser:
    case: Case
    findings: Sequence[Finding]
    diagnose: Callable[[Case], Sequence[Finding]]

    def advised(self, finding: Finding) -> Finding:
        """With only advice that leads on."""
        if finding.severity == "info":
            return finding
        if self._goes_with_the_config(finding):
            return replace(finding, fix=self.case.starting_afresh)
        if not finding.cure or finding.cure.command:
            return finding
        ways = [replace(way, advice=way.advice or finding.fix) for way in finding.cure.ways]
        others = [each for each in self.findings if each is not finding and self._is_sure(each)]
        routes = [self._route(way, others) for way in ways]
        sound = [cure for cure, obstacle in routes if not obstacle]
        advice = offer(sound) or self._instead(routes[0])
        fix = finding.fix.replace(offer(ways), advice)
        kept = None
        for way in sound:
            kept = replace(way, alternative=kept)
        return replace(finding, fix=fix, cure=kept)

    def repairs(self, cures: Sequence[Cure]) -> list[Cure]:
        """Of the config's cures all, or else as many as bring no error. Some need each other."""
        if all(each.severity == "info" for each in self.findings) or self._are_safe(cures):
            return list(cures)
        kept: list[Cure] = []
        for cure in cures:
            kept += [cure] if self._are_safe([*kept, cure]) else []
        return kept

    def _is_sure(self, finding: Finding) -> bool:
        """A fault of one part of a range is new to those who move there from another part."""
        release = self.case.release
        return not release or f"{release} {release.doubt}" not in finding.message

    def _are_safe(self, cures: Sequence[Cure]) -> bool:
        return not (cures and new_errors(self.findings, self.diagnose(self.case.cured(*cures))))

    def _route(self, cure: Cure, known: Sequence[Finding]) -> Route:
        for _ in range(MOST_STEPS):
            errors = new_errors(known, self.diagnose(self.case.cured(cure)))
            if not errors:
                return Route(cure, None)
            if not (further := errors[0].cure) or further.command:
                break
            cure = cure.followed_by(replace(further, advice=further.advice or errors[0].fix))
        return Route(cure, errors[0])

    def _instead(self, route: Route) -> str:
        assert route.obstacle
        is_new_sound = self._afresh is not None and not new_errors(self.findings, self._afresh)
        if route.cure.keys and not route.cure.release and is_new_sound:
            return self.case.starting_afresh
        return (
            f"Its cure would bring the error {route.obstacle.code}, so first: {route.obstacle.fix}"
        )

    def _goes_with_the_config(self, finding: Finding) -> bool:
        """If the config has to be written anew, no command should be run on the old one."""
        if not any(each.fix == self.case.starting_afresh for each in self.findings):
            return False
        remains = any(each.code == finding.code for each in self._afresh or ())
        return ("dflash-forge " in finding.fix or "dflash_forge." in finding.fix) and not remains

    @cached_property
    def _afresh(self) -> Sequence[Finding] | None:
        """The findings under the config that infer-config would write, if it can write one."""
        bare = replace(self.case, drafter=replace(self.case.drafter, config=None))
        try:
            return self.diagnose(self.case.with_config(bare.config_used.raw))
        except ForgeError:
            return None
