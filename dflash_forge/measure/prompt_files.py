"""Prompts and conversations as users give them, in a list or a file: all of them, or a sample."""

from __future__ import annotations

import heapq
import json
import os
import random
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from dflash_forge.core import files, limits
from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning
from dflash_forge.core.options import require_between
from dflash_forge.measure.entry import Entry
from dflash_forge.measure.messages import FORMATS, fields, key_name, unpacked
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt, Traffic
from dflash_forge.measure.rows import Row, RowFile

Prompts = files.PathLike | Sequence[str | Mapping[str, Any]]
Conversations = files.PathLike | Sequence[Mapping[str, Any]]

# Without a limit, traffic of up to this size is measured whole, and of more a sample is taken.
WHOLE_PROMPTS = 1000
WHOLE_CHARACTERS = 32 * 2**20
DEFAULT_SAMPLE = 200


def read_prompts(
    given: Prompts | None, limit: int | None = None, seed: int = 0, by: str | None = None
) -> Traffic:
    """One for each row, up to its last question. The built-in ones if none are given."""
    reader = _Reader(() if given is None else given, "prompts", limit, seed, by)
    if given is None:
        return reader.traffic(list(BUILT_IN_PROMPTS[:limit]))
    return reader.traffic([prompt for (prompt,) in reader.sample(Entry.prompts)])


def read_conversations(
    given: Conversations, limit: int | None = None, seed: int = 0, by: str | None = None
) -> Traffic:
    """One for each of the assistant's turns, holding that reply. `limit` counts turns."""
    reader = _Reader(given, "text", limit, seed, by)
    reader.rows = _with_batch_joined(reader.rows)
    return reader.traffic(list(_each_turn_once(reader.sample(Entry.turns))))


class _Reader:
    def __init__(self, given: Prompts, argument: str, limit: int | None, seed: int, by: str | None):
        require_between("limit", limit, 1, limits.PROMPTS)
        self.code = "text-invalid" if argument == "text" else "prompts-invalid"
        self.limit, self.seed, self.by, self.room = limit, seed, by, limit or WHOLE_PROMPTS
        self.name, self.findings = f"The list given as {argument}=", list[Finding]()
        if isinstance(given, str | os.PathLike):
            file = RowFile(given)
            self.rows, self.name, self.findings = iter(file), str(file.path), file.findings
        elif isinstance(given, Iterable) and not isinstance(given, Mapping):
            self.rows = ((f"{argument}[{n}]", partial(copy, x)) for n, x in enumerate(given))
        else:
            raise ForgeError(self.code, f"{argument}= is not a path or a list.", "Give either.")
        self.total = self.parsed = self.usable = 0  # rows
        self.bad: list[Finding] = []
        self.left_out: Counter[str] = Counter()
        self.keys: set[str] = set()  # of the rows, for `by`

    def sample(self, prompts_of: Callable[[Entry], Iterable[Prompt]]) -> list[list[Prompt]]:
        """The prompts of the usable rows that draw the highest lots, in the file's order."""
        draw, characters = random.Random(self.seed).random, 0
        kept: list[tuple[float, int, list[Prompt]]] = []
        for row in self.rows:
            self.total, lot = self.total + 1, draw()
            # The first rows are all parsed, so that a small file's faults show under any limit.
            if self.total > WHOLE_PROMPTS and self.usable > self.room and lot < kept[0][0]:
                continue
            if prompts := self._parse(row, prompts_of):
                heapq.heappush(kept, (lot, self.total, prompts))
                self.usable += 1
                characters += sum(map(len, prompts[-1].texts))
            if not self.limit and (self.usable > WHOLE_PROMPTS or characters > WHOLE_CHARACTERS):
                self.room = DEFAULT_SAMPLE
            while len(kept) > self.room:
                heapq.heappop(kept)
        self._refuse_if_too_bad()
        return [prompts for *_, prompts in sorted(kept, key=lambda row: row[1])]

    def _parse(self, row: Row, prompts_of: Callable[[Entry], Iterable[Prompt]]) -> list[Prompt]:
        place, load = row
        self.parsed += 1
        try:
            entry = Entry(value := load(), place, self.seed)
            prompts = list(prompts_of(entry))
            group = self.by and self._group(self.by, value, entry.request)
        except ForgeError as failure:
            self.bad.append(failure.finding)
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError):
            # Any key of a row may hold any value.
            self.bad.append(warning(self.code, f"{place} has a value of the wrong type.", FORMATS))
        else:
            self.left_out.update(sorted(entry.left_out - {f"`{self.by}`"}))
            return [replace(prompt, group=group) for prompt in prompts]
        if len(self.bad) % WHOLE_PROMPTS == 0:  # so that a large file of the wrong kind stops soon
            self._refuse_if_too_bad()
        return []

    def _group(self, by: str, row: Any, request: Mapping[str, Any]) -> str | None:
        self.keys.update(found := dict(_flat(request)) | dict(_flat(row)))
        value = found.get(key_name(by))
        return value if isinstance(value, str | None) else json.dumps(value, default=str)

    def _refuse_if_too_bad(self) -> None:
        bad = len(self.bad)
        if bad and (2 * bad >= self.parsed or bad > max(5, self.parsed / 4)):
            first = self.bad[0]
            code = self.code if first.code == "prompts-invalid" else first.code
            count = f" {bad:,} of the {self.parsed:,} rows read cannot be used, which is too many."
            raise ForgeError(code, first.message + count * (self.parsed > 1), first.fix)

    def traffic(self, prompts: list[Prompt]) -> Traffic:
        lost = listed([f"{what} ({n:,})" for what, n in self.left_out.most_common()], 12)
        if not prompts:
            cause = f" Left out: {lost}." if lost else ""
            raise ForgeError(self.code, f"{self.name} holds no prompt to measure.{cause}", FORMATS)
        if self.by is not None and key_name(self.by) not in self.keys:
            names = listed(sorted(self.keys, key=lambda name: (name.count("."), name)), 30)
            fix = f"Give one of: {names}." if names else "Leave it out: these rows have no fields."
            raise ForgeError("option-invalid", f"No row has the field of --by {self.by}.", fix)
        if self.bad:
            named = " ".join(found.message for found in self.bad[:5])
            message = f"Skipped {len(self.bad):,} of the {self.parsed:,} rows read. {named}"
            self.findings.append(warning("rows-skipped", message, self.bad[0].fix))
        if lost:
            message = f"Left out, with the number of rows among the {self.parsed:,} read: {lost}."
            fix = "The figures hold without these. Put any text that the model needs in the prompt."
            self.findings.append(warning("prompt-parts-left-out", message, fix))
        # As many rows as turns were kept, so the turns come from many conversations.
        room = self.room if self.limit or len(prompts) <= WHOLE_PROMPTS else DEFAULT_SAMPLE
        if len(prompts) > room or self.usable > room:
            chosen = random.Random(self.seed).sample(range(len(prompts)), min(room, len(prompts)))
            prompts = [prompts[at] for at in sorted(chosen)]
            drawn = f"A sample of {len(prompts):,} prompts was drawn, with seed {self.seed}."
            message = f"{self.name} has {self.total:,} rows. {drawn}"
            self.findings.append(info("prompts-sampled", message, "--limit N sets its size."))
        return Traffic(tuple(prompts), tuple(self.findings))


def _flat(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no object, by its dotted path."""
    for key, item in fields(value).items():
        is_object = isinstance(unpacked(item), Mapping)
        yield from _flat(item, f"{prefix}{key}.") if is_object else [(prefix + key, item)]


def _with_batch_joined(rows: Iterable[Row]) -> Iterator[Row]:
    """A batch's input and output rows wait on disk, and are then merged by `custom_id`."""
    with closing(sqlite3.connect("")) as disk:
        disk.execute("create table half (id, is_input, place, members, unique (id, is_input))")
        for number, (place, load) in enumerate(rows):
            row = {}
            with suppress(ForgeError, ValueError, LookupError):  # named when it is loaded again
                row = fields(load()) if number < WHOLE_PROMPTS or disk.total_changes else {}
            if "custom_id" not in row or ("body" in row) == ("response" in row or "error" in row):
                yield place, load
                continue
            half = repr(row["custom_id"]), "body" in row, place, json.dumps(row, default=str)[1:-1]
            if not disk.execute("insert or ignore into half values (?, ?, ?, ?)", half).rowcount:
                message = f"{place} repeats a `custom_id`, so replies cannot be matched."
                raise ForgeError("text-invalid", message, "Give one batch at a time.")
        merged = "select place, group_concat(members) from half group by id order by min(rowid)"
        yield from ((at, partial(json.loads, f"{{{x}}}")) for at, x in disk.execute(merged))


def _each_turn_once(rows: list[list[Prompt]]) -> Iterator[Prompt]:
    """A log repeats a turn in each later row of its conversation. The row that it ends keeps it."""
    marks = [_marks(turns[-1]) for turns in rows]
    taken = {row[-1] for row in marks}
    conversations: dict[int, int] = {}  # by the mark of a row's last turn
    count = 0
    for turns, row in zip(rows, marks, strict=True):
        number = next((conversations[mark] for mark in row[:-1] if mark in conversations), count)
        conversations[row[-1]], count = number, max(count, number + 1)
        for turn in turns:
            if (mark := row[len(turn.messages)]) not in taken or turn is turns[-1]:
                taken.add(mark)
                yield replace(turn, conversation=number)


def _marks(turn: Prompt) -> list[int]:
    """A hash of the conversation up to each message. Clients drop the reasoning from a history."""
    assert turn.reply
    calls = [*(x.get("tool_calls", ()) for x in turn.messages), turn.reply.tool_calls]
    said = zip((*turn.texts, turn.reply.text), calls, strict=True)
    steps = (hash((text.strip(), str([x["function"] for x in made]))) for text, made in said)
    return list(accumulate(steps, lambda before, step: hash((before, step))))
