"""From a stream to the Log of the one start that tells how the server fares now."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import BinaryIO

from dflash_forge.engines.engine import all_engines
from dflash_forge.engines.logs.blocks import Block, blocks_of
from dflash_forge.engines.logs.failures import is_crash
from dflash_forge.engines.logs.lines import Line, lines_in
from dflash_forge.engines.logs.log import Entry, Log
from dflash_forge.engines.logs.pasted import (
    LONGEST_PASTE,
    bare_error,
    with_commands,
    with_metrics_whole,
)
from dflash_forge.engines.logs.signs import REPORTED_VERSIONS, Sign, sign_in
from dflash_forge.engines.logs.start import Fact, Start
from dflash_forge.engines.messages import common_messages, messages_of

_MOST_SERVERS = 16
_MOST_STARTS = 6  # that have an outcome, of each server
_DRAFTS = re.compile(r"spec|draft|-md ")
_EXITED = re.compile(r"(\S+) exited with code")  # Compose, without its prefix
_OF_A_SCRIPT = re.compile(r"^\s*#|\b(?:echo|grep|printf) ")  # which may quote a log
_SCRIPT = re.compile(r"\s*(?:#!|services:|apiVersion:|\[Unit\])")


def read_log(stream: BinaryIO, origin: str) -> Log:
    reader = _Reader(origin)
    for block in blocks_of(stream, origin):
        if block.text is None:
            reader.skip(block)
        else:
            reader.read(block.text, block.first)
    return reader.log()


def looks_like_log(text: str) -> bool:
    """Whether the start of an input is a log or holds a piece of one, as a launch file does not."""
    if _SCRIPT.match(text):
        return False
    said = "\n".join(line for line in text.split("\n") if not _OF_A_SCRIPT.search(line))
    reader = _Reader("")
    reader.read(said, 1)
    reader.first_lines = list(islice(lines_in(text), LONGEST_PASTE + 1))  # a heading tells prose
    log = reader.log()
    start = reader.server.current
    if log.failures or log.has_served or start.engine or start.shown_engine == "llama.cpp":
        return True
    if "llama.cpp" in reader.reported:  # what --version prints
        return True
    logged = [line for line in lines_in(said) if line.level or line.site or line.worker]
    if len(logged) > 1 or any(line.site or line.worker or line.time for line in logged):
        return True
    if log.launch:
        return reader.is_report and not text.lstrip().startswith("```")
    return any(map(_is_known, log.entries[:LONGEST_PASTE]))


def _is_known(entry: Entry) -> bool:
    """People also paste a message without its type or its prefix."""
    messages = (message for engine in all_engines() for message in messages_of(engine))
    return any(each.found_in(entry) is not None for each in (*messages, *common_messages()))


def _without_traces(lines: Iterable[Line]) -> Iterator[Line]:
    """llama.cpp's debug messages run over lines without a prefix, and print prompts as they are."""
    is_tracing = False
    for line in lines:
        if line.is_native or not is_tracing or is_crash(line.text):
            is_tracing = line.is_native and line.level == "trace"
            yield line


class _Server:
    """The starts of one container or process."""

    def __init__(self, origin: str) -> None:
        self.earlier: list[Start] = []
        self.current = Start(origin)
        self.count = 0

    @property
    def starts(self) -> list[Start]:
        return [*self.earlier, self.current]

    def restart(self) -> None:
        if self.current.has_outcome:
            self.current.failures.close()
            self.earlier.append(self.current)
        if len(self.earlier) > _MOST_STARTS:  # a loop of failed starts keeps the crash before it
            has_served = [start.has_served for start in self.earlier]
            del self.earlier[1 if has_served[0] and not any(has_served[1:]) else 0]
        self.current = Start(self.current.origin)

    def open(self, opening: Sign | str) -> None:
        if self.current.is_ended_by(opening):
            self.restart()
        self.count += not self.current.openings
        self.current.openings.add(opening)

    def log(self, reported: dict[str, Fact], is_report: bool) -> Log:
        """A report is in no order of time: it shows what failed, and then perhaps what did not."""
        starts = self.starts
        chosen = ([start for start in starts if start.has_outcome] or starts)[-1]
        if is_report:
            chosen = next((start for start in starts if start.failures), chosen)
        is_last = chosen is self.current
        if not (is_last or self.current.has_outcome) and (is_report or not chosen.openings):
            chosen.facts = self.current.facts | chosen.facts
            chosen.engine, is_last = chosen.engine or self.current.engine, True
        crashes = (
            start.entries_of(start.failures.not_outlived())
            for start in reversed(starts[: starts.index(chosen)])
            if start.has_served and start.is_like(chosen)
        )
        return replace(
            chosen.log(reported),
            starts=max(self.count, 1),
            has_later_start=not (is_last or is_report),
            earlier_failures=next(filter(None, crashes), ()),
        )


class _Reader:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.server = _Server(origin)  # of the last line that named one
        self.servers = {"": self.server}
        self.reported: dict[str, Fact] = {}
        self.is_report = False
        self.first_lines: list[Line] = []

    def read(self, text: str, first: int) -> None:
        lines = with_metrics_whole(_without_traces(lines_in(text, first)))
        for line, is_command in with_commands(lines):
            if len(self.first_lines) <= LONGEST_PASTE:
                self.first_lines.append(line)
            self._turn_to(line.server)
            (self._take_command if is_command else self._take)(line)

    def _take_command(self, line: Line) -> None:
        start = self.server.current
        is_second = self.is_report and "command" in start.facts and not start.has_outcome
        if not is_second or _DRAFTS.search(line.text):  # else it is there for comparison
            self.server.open("command")
            self.server.current.facts["command"] = Fact(line.text, line)

    def _take(self, line: Line) -> None:
        text = line.text.strip()
        self.is_report = self.is_report or text.startswith("```")
        if exited := _EXITED.match(text):
            self.server = self.servers.get(exited[1], self.server)
        if found := sign_in(text):
            sign, facts = found
            self._turn_to(facts.pop("port", ""))
            if sign.opens:
                self.server.open(sign)
            start = self.server.current
            start.engine = start.engine or sign.engine
            if sign.engine in (None, start.engine):
                start.facts = {name: Fact(said, line) for name, said in facts.items()} | start.facts
        elif not line.site:
            for engine, pattern in REPORTED_VERSIONS.items():
                if version := pattern.match(text):
                    self.reported.setdefault(engine, Fact(version[version.lastindex or 1], line))
        self.server.current.take(line)

    def skip(self, block: Block) -> None:
        self.server.current.failures.close()
        number, text, counts = block.report or (0, "", None)
        line = next(lines_in(text, number), Line(number, text))
        self._turn_to(line.server)
        if block.starts:
            self.server.restart()
            self.server.count += block.starts
        elif counts:
            self.server.current.count(line, counts)

    def _turn_to(self, name: str) -> None:
        """The first to be named takes the lines above it."""
        if not name:
            return
        if name not in self.servers:
            self.servers[name] = self.servers.pop("", _Server(self.origin))
            if len(self.servers) > _MOST_SERVERS:
                del self.servers[min(list(self.servers)[:-1], key=self._is_engine)]
        self.server = self.servers[name]

    def _is_engine(self, name: str) -> bool:
        return any(start.engine or start.shown_engine for start in self.servers[name].starts)

    def log(self) -> Log:
        """Of several servers, one that drafts, and of those the one that fares worst."""
        start = self.server.current
        if not (start.openings or start.shown_engine == "llama.cpp"):  # which often marks no level
            start.failures.mention = start.failures.mention or bare_error(self.first_lines)
        names = list(filter(self._is_engine, self.servers)) or list(self.servers)
        logs = {name: self.servers[name].log(self.reported, self.is_report) for name in names[::-1]}
        names = sorted(logs, key=lambda name: _trouble(logs[name]), reverse=True)
        return replace(logs[names[0]], servers=tuple(names) if names[1:] else ())


def _trouble(log: Log) -> tuple[bool, bool, float, bool]:
    has_died = not all(each.is_outlived for each in log.failures)
    steps, accepted = log.counts.steps, log.counts.accepted
    drafts = bool(log.drafter or log.stretches)
    return drafts, has_died, steps / (steps + accepted or 1), bool(log.failures)
