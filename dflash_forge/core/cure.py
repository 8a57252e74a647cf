"""A change that mends a fault, as data: it can be applied, checked and printed."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Removal(Enum):
    REMOVE = "remove"


REMOVE = Removal.REMOVE  # as the value of a key: take the key out


@dataclass(frozen=True)
class Cure:
    reason: str = ""  # why this is the right change
    keys: Mapping[str, Any] = field(default_factory=dict)  # of the config, by dotted path
    flags: Mapping[str, str | None] = field(default_factory=dict)  # a switch has the value None
    release: str | None = None  # to move to, as in "vllm@0.29.0"
    command: str | None = None  # to run
    cost: str = ""  # a sentence on what the user gives up

    def applied_to(self, config: dict[str, Any]) -> dict[str, Any]:
        """A copy of a config, in which every other key keeps its value and its position."""
        edited = deepcopy(config)
        for path, value in self.keys.items():
            *sections, key = path.split(".")
            home = edited
            for section in sections:
                if not isinstance(home.get(section), dict):
                    home[section] = {}
                home = home[section]
            if value is REMOVE:
                home.pop(key, None)
            else:
                home[key] = value
        return edited

    @property
    def steps(self) -> list[str]:
        """What to do, in order, for someone who makes the change by hand."""
        steps = [f"Move to {self.release}."] if self.release else []
        for path, value in self.keys.items():
            change = f"remove {path}" if value is REMOVE else f"set {path} to {json.dumps(value)}"
            steps.append(f"In the config, {change}.")
        if words := [word for pair in self.flags.items() for word in pair if word is not None]:
            steps.append(f"Start the server with {shlex.join(words)}.")
        return [*steps, self.command] if self.command else steps
