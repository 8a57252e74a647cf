"""Checking a config in the z-lab layout against the JSON Schema that ships in `schemas`."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import fastjsonschema

from dflash_forge.core.files import data_folder

SCHEMA_NAME = "drafter-config.schema.json"


def schema_problem(config: dict[str, Any]) -> str | None:
    """The first violation, if there is one."""
    try:
        _check()(config)
    except fastjsonschema.JsonSchemaValueException as failure:
        # Of a failed choice of places, only the description says which field is meant.
        if failure.rule == "anyOf":
            return str(failure.definition["description"])
        return str(failure.message).removeprefix("data.")
    return None


@cache
def _check() -> Callable[[Any], Any]:
    schema = json.loads((data_folder("schemas") / SCHEMA_NAME).read_bytes())
    check: Callable[[Any], Any] = fastjsonschema.compile(
        schema, use_default=False, use_formats=False
    )
    return check
