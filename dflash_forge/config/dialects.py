"""Reading a JSON drafter config of any layout."""

from __future__ import annotations

from typing import Any, Literal

from dflash_forge.config.model import FieldTable, StatedConfig
from dflash_forge.config.provenance import read_note
from dflash_forge.config.speculators import LAYERS, TAPS, read_speculators, verifier_name
from dflash_forge.config.zlab import read_zlab

Dialect = Literal["z-lab", "speculators"]


def dialect_of(config: dict[str, Any]) -> Dialect:
    marks = ("speculators_model_type", LAYERS, TAPS)
    return "speculators" if any(key in config for key in marks) else "z-lab"


def read_spec(config: dict[str, Any], origin: str, table: FieldTable) -> StatedConfig:
    read = read_speculators if dialect_of(config) == "speculators" else read_zlab
    return read(config, origin, table)


def recorded_target(config: dict[str, Any], origin: str) -> str | None:
    """The target that a config names, if it names one."""
    return read_note(config, origin).target or verifier_name(config)
