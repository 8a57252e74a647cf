"""A change to one key of a config."""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from dflash_forge.engines.effective import Config, NoValue


@dataclass(frozen=True)
class Edit:
    path: str  # dotted
    value: Any  # NoValue.ABSENT removes the key
    reason: str


def apply_edits(config: Config, edits: Iterable[Edit]) -> Config:
    """A copy in which every other key keeps its value and its position."""
    edited = deepcopy(config)
    for edit in edits:
        *sections, key = edit.path.split(".")
        home = edited
        for section in sections:
            if not isinstance(home.get(section), dict):
                home[section] = {}
            home = home[section]
        if edit.value is NoValue.ABSENT:
            home.pop(key, None)
        else:
            home[key] = edit.value
    return edited
