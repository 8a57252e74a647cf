"""How an engine's own launch line is spelled: its programs, its flags and what they ask for."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from dflash_forge.core.findings import Finding, Quote
from dflash_forge.engines.setup import Flags


class Speculation(NamedTuple):
    """What a line says about drafting."""

    method: str | None = None  # in the engine's words; None if the line names none
    is_dflash: bool = False  # whether the engine will take the DFlash path
    drafter: str | None = None
    drafter_revision: str | None = None
    drafts: int | None = None  # for each step, without the anchor; None if the line does not say
    faults: tuple[Finding, ...] = ()
    detects_method: bool = False  # the line leaves it to the drafter's class


class Switch(NamedTuple):
    """The changes that make a line serve a DFlash drafter."""

    flags: Flags  # to set
    dropped: tuple[str, ...] = ()  # flags that belong to the former drafter or method
    dropped_settings: tuple[str, ...] = ()  # the same, inside a flag's value


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LaunchSyntax:
    """The [launch] table of an engine's file, with the functions of its module."""

    programs: Sequence[str]  # the words that start the server; a path counts by its last part
    image: str  # a pattern for its own container images, whose tags are its releases
    entrypoint: str | None = None  # a pattern for those that start the server themselves
    # Each flag that we read, with its other spellings. Environment variables are in capitals.
    flags: Mapping[str, Sequence[str]]
    abbreviates: bool = True  # as argparse does
    takes_positional: bool = True  # the target may stand alone, without its flag
    accumulates: Sequence[str] = ()  # flags whose repeats add up; elsewhere the last wins
    target: str
    hub_target: str | None = None  # names it as org/name:quantization
    follows_verifier: bool = False  # a speculators drafter may stand in its target's place
    context: str
    tensor_parallel: str | None = None
    settings_file: str | None = None  # a flag that names a file of more flags
    # Patterns for "--flag" or "--flag value" as only forks take them, each with the engine's own.
    forks: Mapping[str, str] = field(default_factory=dict)
    publisher: str  # how the names of its own images begin, where others' are like them
    count: str  # what the user calls the setting for the number of drafts
    count_offset: int  # what that setting holds beyond the number of drafts
    default_drafts: int | None = None  # where the engine does not ask the drafter
    clamps_drafts: bool = False  # to the drafter's block
    speculation: Callable[[Flags], Speculation]
    switch: Callable[[Flags, str, int], Switch]  # given the drafter's path and the drafts

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {each: name for name, others in self.flags.items() for each in (name, *others)}

    @property
    def takes_variables(self) -> bool:
        return any(name.isupper() for name in self._spellings)

    def variable_name(self, name: str) -> str:
        return self._spellings.get(name, name)

    def long_name(self, typed: str) -> str:
        """The one spelling of a flag. A dotted key, as in -sc.model, stays behind it."""
        name, dot, key = typed.partition(".")
        if name.startswith("--"):
            name = name.replace("_", "-")
        meant = {long for other, long in self._spellings.items() if other.startswith(name)}
        if name in self._spellings:
            name = self._spellings[name]
        elif self.abbreviates and name.startswith("--") and len(meant) == 1:
            name = meant.pop()
        return name + dot + key


def whole_number(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"-?[0-9]{1,12}", str(value)) else None


def is_variable(value: object) -> bool:
    """Whether a value is left to a shell variable or a command that we know nothing of."""
    return isinstance(value, str) and bool(re.search(r"\$[\w{(]|`", value))


def refused(message: str, fix: str, *evidence: Quote) -> Finding:
    return Finding("launch-flag-refused", "error", message, fix, evidence=evidence)
