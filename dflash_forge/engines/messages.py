"""What an engine prints when something is wrong, and what that shows.

catalog/common_messages.toml has the format.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any, Literal, NamedTuple

from dflash_forge.core.findings import Cure
from dflash_forge.engines.engine import Engine, read_table
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.logs.log import Entry, Log
from dflash_forge.engines.setup import as_flags

Kind = Literal["cause", "cost", "harmless", "aftermath"]
Groups = Mapping[str, str]  # the named groups of a message's patterns


class Meaning(NamedTuple):
    code: str
    means: str
    fix: str
    cure: Cure | None = None


@dataclass(frozen=True, kw_only=True)
class Message:
    id: str
    says: str
    after: str = ""
    kind: Kind = "cause"
    code: str = ""
    means: str = ""
    fix: str = ""
    flags: Mapping[str, Any] | None = None
    source: str = ""
    explain: Callable[[Groups, Log], Meaning | None] | None = None
    fault: KnownFault | None = None  # whose row holds it, and says what it means

    @cached_property
    def _says(self) -> re.Pattern[str]:
        return re.compile(self.says)

    def found_in(self, entry: Entry) -> Groups | None:
        """None unless the entry is this message."""
        said = self._says.search(entry.text)
        if not said and "\n" in entry.text:  # people wrap what they paste
            said = self._says.search(" ".join(entry.text.split()))
        if not (said and (before := re.search(self.after, f"{entry.before}\n{entry.text}"))):
            return None
        return {name: text or "" for name, text in (before.groupdict() | said.groupdict()).items()}

    def meaning(self, found: Groups, log: Log) -> Meaning | None:
        """With its groups still to be filled in. None if the log rules it out."""
        if self.explain:
            return self.explain(found, log)
        cure = Cure(flags=as_flags(self.flags)) if self.flags else None
        return Meaning(self.code, self.means, self.fix, cure)


@cache
def messages_of(engine: Engine) -> tuple[Message, ...]:
    """The most particular first: those of its known faults, and then its others."""
    of_faults = (
        Message(id=fault.id, says=fault.says, after=fault.after, code=fault.code, fault=fault)
        for fault in engine.known_faults
        if fault.says
    )
    rows = read_table(engine.messages).items() if engine.messages else ()
    return (*of_faults, *(_message(engine, f"{engine.name}/{key}", **row) for key, row in rows))


@cache
def common_messages() -> tuple[Message, ...]:
    """Those that any engine may print. An engine's own come before them."""
    return tuple(Message(id=key, **row) for key, row in read_table("common_messages").items())


def _message(engine: Engine, name: str, explain: str | None = None, **row: Any) -> Message:
    module = f"{engine.code.__package__}.{engine.messages}"
    function = getattr(import_module(module), explain) if explain else None
    return Message(id=name, explain=function, **row)
