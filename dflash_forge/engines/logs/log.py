"""What is kept of a log: the one start of the server that tells how it fares now."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from dflash_forge.core.findings import Quote
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.release import Release
from dflash_forge.engines.server import Counts


class Entry(NamedTuple):
    """One thing that the engine said, without colours and prefixes."""

    quote: Quote  # the line that states it
    text: str  # all of it, which may be several lines
    before: str = ""  # its traceback, or else the lines that lead up to it
    is_outlived: bool = False  # a later line shows that the server went on serving


class Stretch(NamedTuple):
    """The speculation that some adjacent lines report."""

    quote: Quote  # the first of them
    time: str | None  # as the log writes it
    counts: Counts


@dataclass(frozen=True)
class Log:
    origin: str
    release: Release | None = None  # None if not even the engine is known; it may be unnamed
    banner: Quote | None = None  # that gives the version
    launch: LaunchLine | None = None  # from the echoed arguments
    echo: Quote | None = None  # of those
    is_launch_whole: bool = True  # if not, a flag that it lacks may have been set
    target: str | None = None  # as the log names it, also where the engine has no launch line
    drafter: str | None = None
    servers: tuple[str, ...] = ()  # if it holds several, their names: first the one that was read
    starts: int = 1  # of the server, in the whole log
    has_later_start: bool = False  # which has neither served nor failed yet
    last_alive: int | None = None  # the last line that shows it serving
    failures: tuple[Entry, ...] = ()  # in order, without those that the start-up survived
    earlier_failures: tuple[Entry, ...] = ()  # of the same server while it served, before a restart
    entries: tuple[Entry, ...] = ()  # every other distinct line that is not routine, up to a limit
    stretches: tuple[Stretch, ...] = ()  # in order; adjacent ones are pooled to keep them few

    @property
    def has_served(self) -> bool:
        """Whether it got as far as taking requests."""
        return self.last_alive is not None

    @property
    def every_entry(self) -> tuple[Entry, ...]:
        return (*self.failures, *self.earlier_failures, *self.entries)

    @property
    def counts(self) -> Counts:
        return Counts.pooled([each.counts for each in self.stretches])

    def matches(self, pattern: str) -> list[re.Match[str]]:
        """One for each entry of this start that holds the pattern."""
        found = (re.search(pattern, each.text) for each in (*self.failures, *self.entries))
        return list(filter(None, found))
