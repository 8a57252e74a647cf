"""The `when` of a known fault: named facts of a setup, each compared with a value."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from dflash_forge.engines.setup import Setup

_Predicate = TypeVar("_Predicate", bound=Callable[..., object])
PREDICATES: dict[str, Callable[..., object]] = {}


def predicate(function: _Predicate) -> _Predicate:
    """Let the engines' files name this function of a setup."""
    PREDICATES[function.__name__] = function
    return function


def fact(setup: Setup, name: str) -> Any:
    """A predicate, or a path of attributes of the setup. A method takes the rest of the path."""
    if name in PREDICATES:
        return PREDICATES[name](setup)
    found: Any = setup
    while name and found is not None:
        attribute, _, name = name.partition(".")
        found = getattr(found, attribute)
        if callable(found):
            return found(name)
    return found


def filled(template: Any, setup: Setup) -> Any:
    """With the fact in place of each "{fact}"."""
    if isinstance(template, Mapping):
        return {key: filled(value, setup) for key, value in template.items()}
    is_fact = isinstance(template, str) and template.startswith("{")
    return fact(setup, template[1:-1]) if is_fact else template


def _is(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, bool):
        return bool(found) == wanted
    return found in (wanted if isinstance(wanted, list) else [wanted])


def _matches(found: Any, pattern: str) -> bool:
    texts = [found] if isinstance(found, str) else found or ()
    return any(re.search(pattern, text) for text in texts)


_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "is": _is,
    "not": lambda found, wanted: not _is(found, wanted),
    "other_than": lambda found, wanted: found not in (None, wanted),
    "is_set": lambda found, wanted: (found is not None) == wanted,
    "above": lambda found, bound: (found or 0) > bound,
    "has": lambda found, item: item in (found or ()),
    "matches": _matches,
    "lacks": lambda found, pattern: not _matches(found, pattern),
}


class Condition(NamedTuple):
    fact: str
    comparison: str
    value: Any

    def holds(self, setup: Setup) -> bool:
        return _COMPARISONS[self.comparison](fact(setup, self.fact), self.value)


def conditions(table: Mapping[str, Any], *path: str) -> Iterator[Condition]:
    """TOML makes nested tables of the dots in `number.--pp-size.above = 1`."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from conditions(value, *path, key)
        elif key in _COMPARISONS:
            yield Condition(".".join(path), key, value)
        else:
            yield Condition(".".join((*path, key)), "is", value)
