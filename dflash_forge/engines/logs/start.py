"""What the lines of one start of a server add up to."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from dflash_forge.core.findings import ForgeError, Quote
from dflash_forge.core.redaction import without_secrets
from dflash_forge.engines.engine import engine_named
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch.read import launch_lines, meant
from dflash_forge.engines.launch.servers import line_of_arguments
from dflash_forge.engines.logs.acceptance import (
    REPEATING_RANK,
    SGLANG_INTERVAL,
    Timeline,
    counts_in,
    running_totals,
)
from dflash_forge.engines.logs.echo import echoed_words
from dflash_forge.engines.logs.failures import Failures, Said, shape_of
from dflash_forge.engines.logs.lines import Line
from dflash_forge.engines.logs.log import Entry, Log, Stretch
from dflash_forge.engines.logs.signs import (
    LOADING,
    READY,
    REFUSING,
    ROUTINE,
    SERVING,
    STOPPING,
    Sign,
    engine_shown_by,
)
from dflash_forge.engines.release import Release
from dflash_forge.engines.server import Counts

_LONGEST_QUOTE = 400
_MOST_ENTRIES = 1500  # and a third as many again of warnings and errors
_MOST_ALIKE = 4  # the target's and the drafter's lines often differ only in their numbers
_ELISION = re.compile(r"(?:^|\s)(?:\.\.\.|…)")
_LISTED_NAME = re.compile(r"\w+\.[\w.]+[,.]")  # MLX gives each tensor a line
_OF_A_REQUEST = re.compile(r"\S*(?:Value|Validation|Template|JSONDecode)Error")
_INTERVAL = re.compile(r"decode_log_interval\W+([1-9]\d{0,5})")


class Fact(NamedTuple):
    value: str
    line: Line


class Start:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.engine: str | None = None  # as its own start-up lines name it
        self.shown_engine: str | None = None  # as any other line does
        self.openings: set[Sign | str] = set()
        self.facts: dict[str, Fact] = {}  # by the names of the signs' groups, and "command"
        self._is_ready = False
        self.failures = Failures()
        self.timeline = Timeline()
        self._entries: dict[str, Said] = {}
        self._alike: Counter[str] = Counter()
        self._recent: deque[str] = deque(maxlen=24)

    @property
    def has_served(self) -> bool:
        return self.failures.last_alive is not None

    @property
    def has_outcome(self) -> bool:
        return self.has_served or bool(self.failures)

    def is_ended_by(self, opening: Sign | str) -> bool:
        """Whether a line that each start prints once belongs to the next."""
        if isinstance(opening, Sign) and opening.repeats:
            return self.has_outcome and self.openings <= {opening}
        return opening in self.openings or (self.has_served if self.openings else self.has_outcome)

    def take(self, line: Line) -> None:
        text = line.text.strip()
        if line.is_native and line.level == "trace":
            return
        self.shown_engine = self.shown_engine or engine_shown_by(line)
        if not (self._take_acceptance(line, text) or self.failures.take(line, self._recent)):
            self._take_progress(line, text)
            if text and not ROUTINE.search(text):
                self._take_entry(line, text)
        if text:
            self._recent.append(text[:500])

    def _take_progress(self, line: Line, text: str) -> None:
        is_warming_up = self.engine == "sglang" and not self.has_served
        if READY.search(text) and not (is_warming_up and text.startswith("Application")):
            if self.openings and not self._is_ready:
                self.failures.survive()
                self.timeline = Timeline()  # of the engine's own warm-up
            self._is_ready = True
            self.failures.is_dead = self.failures.is_stopping = False
            self.failures.live(line)
        elif SERVING.search(text) and not is_warming_up:
            self.failures.live(line)
        elif REFUSING.search(text):
            self.failures.errors = []
            raised = self.failures.not_outlived()
            if self.has_served and all(_OF_A_REQUEST.match(said.message[0]) for said in raised):
                self.failures.live(line)
        elif LOADING.search(text) and line.level != "error":
            self.failures.errors = []
        elif text.startswith("```"):  # what a report shows next may be of another run
            self._is_ready = self._is_ready or self.has_outcome
        elif STOPPING.match(text) and not self.failures.not_outlived():
            self.failures.is_stopping = True

    def _take_acceptance(self, line: Line, text: str) -> bool:
        if "#gen" in text and (totals := running_totals(text)):
            self.timeline.totals = Stretch(self._quote(line), line.time, totals)
            self.failures.live(line)
            self.shown_engine = "llama.cpp"
            return True
        if "ccept" not in text:
            return False
        above = "\n".join([*self._recent, ""])  # some counts stand on earlier lines
        if not (found := counts_in(above + text, len(above))):
            return False
        self.shown_engine = self.shown_engine or found[0]
        if not REPEATING_RANK.search(line.ranks):
            self.count(line, found[2])
        return True

    def count(self, line: Line, counts: Counts) -> None:
        self.failures.live(line)
        self.timeline.add(Stretch(self._quote(line), line.time, counts))

    def _take_entry(self, line: Line, text: str) -> None:
        most = _MOST_ENTRIES * 4 // 3 if line.level in ("warning", "error") else _MOST_ENTRIES
        text = text[:8000]
        last = next(reversed(self._entries.values()), None)
        if last and last.line.text.endswith(":") and _LISTED_NAME.fullmatch(text):
            last.message += [text] if len(last.message) < _MOST_ENTRIES else []
        elif len(self._entries) < most and text not in self._entries:
            shape = shape_of(text)
            if self._alike[shape] < _MOST_ALIKE:
                self._alike[shape] += 1
                self._entries[text] = Said(line._replace(text=text), [text], tuple(self._recent))

    def _quote(self, line: Line) -> Quote:
        text = line.text.strip()
        is_long = len(text) > _LONGEST_QUOTE
        return Quote(self.origin, line.number, text[:_LONGEST_QUOTE] + "…" if is_long else text)

    def entries_of(self, all_said: Iterable[Said]) -> tuple[Entry, ...]:
        ordered = sorted(all_said, key=lambda said: said.line.number)
        texts = without_secrets([said.texts for said in ordered])
        alive = self.failures.last_alive or 0
        return tuple(
            Entry(self._quote(line._replace(text=quoted)), text, before, line.number < alive)
            for line, (quoted, text, before) in zip((x.line for x in ordered), texts, strict=True)
        )

    def _value(self, name: str) -> str | None:
        return self.facts[name].value if name in self.facts else None

    @cached_property
    def launch(self) -> tuple[LaunchLine | None, Line | None, bool]:
        """With the line that states it, and whether it is whole. An echo is what really ran."""
        values = {name: fact.value for name, fact in self.facts.items()}
        words, is_whole = echoed_words(self.engine or "", values)
        if not is_whole and (typed := self._typed(values.get("command", ""))):
            return typed, self.facts["command"].line, not _ELISION.search(typed.text)
        if not (self.engine and words):
            return None, None, False
        line = line_of_arguments(engine_named(self.engine), without_secrets(words), self.origin)
        name = next(filter(values.get, ("echo", "config", "drafter", "target", *values)))
        return line, self.facts[name].line, is_whole

    def _typed(self, command: str) -> LaunchLine | None:
        """Unless the log shows that another command started this server."""
        try:
            line = meant(launch_lines(without_secrets(command)))
        except ForgeError:
            return None
        is_engine = (self.engine or self.shown_engine) in (None, line.engine.name)
        has_drafted = self.timeline or self.facts.keys() & {"drafter", "method"}
        return line if is_engine and (line.speculates or not has_drafted) else None

    def is_like(self, other: Start) -> bool:
        """Whether nothing shows that its release or its launch differs."""
        ours, theirs = (
            (each._value("version"), each.launch[0] and {**each.launch[0].flags, "--port": None})
            for each in (self, other)
        )
        return all(a == b for a, b in zip(ours, theirs, strict=True) if a and b)

    def _failed(self) -> list[Said]:
        """Lesser signs count only where nothing was raised since the last sign of life."""
        failures = self.failures
        if failures.not_outlived():
            return list(failures.found.values())
        # A start-up logs errors that it outlives, and sentences that name an exception.
        is_starting = self.engine and not self.has_served
        mention = None if self.engine or self.has_served else failures.mention
        if failures.errors and not is_starting:
            return [*failures.found.values(), *failures.errors]
        return list(failures.found.values() or filter(None, [failures.cut_short or mention]))

    def log(self, reported: dict[str, Fact]) -> Log:
        """`reported` has the version of each engine that a pasted environment lists."""
        launch, stated_in, is_whole = self.launch
        engine = self.engine or self.shown_engine or (launch and launch.engine.name)
        engine = engine or next(iter(reported), None)
        version = self.facts.get("version") or reported.get(engine or "")
        release = Release.of_server(engine, version and version.value) if engine else None
        if launch and not version:
            release = launch.release
        interval = _INTERVAL.search(self._value("echo") or "")
        scale = int(interval[1]) / SGLANG_INTERVAL if interval else 1
        drafts = (launch.drafts if is_whole else launch.speculation.drafts) if launch else None
        return Log(
            origin=self.origin,
            release=release,
            banner=self._quote(version.line) if version else None,
            launch=launch,
            echo=self.entries_of([Said(stated_in, [])])[0].quote if stated_in else None,
            is_launch_whole=is_whole,
            target=launch.target if launch else self._value("target"),
            drafter=launch.speculation.drafter if launch else self._value("drafter"),
            last_alive=self.failures.last_alive,
            failures=self.entries_of(self._failed()),
            entries=self.entries_of([*self._entries.values(), *self.failures.harmless.values()]),
            stretches=self.timeline.stretches(drafts, scale),
        )
