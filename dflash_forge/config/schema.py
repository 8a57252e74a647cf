"""Checking a config in the z-lab layout against the JSON Schema that ships in `schemas`."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import fastjsonschema

from dflash_forge.io.resources import data_folder

SCHEMA_NAME = "drafter-config.schema.json"


def schema_problems(config: dict[str, Any]) -> list[str]:
    """One line for each violation; none if the config is valid."""
    # jsonschema lists every fault, but importing it takes as long as a whole header command.
    try:
        _quick_check()(config)
    except fastjsonschema.JsonSchemaValueException as failure:
        return _explain(config) or [failure.message]
    return []


@cache
def _schema() -> Any:
    return json.loads((data_folder("schemas") / SCHEMA_NAME).read_bytes())


@cache
def _quick_check() -> Callable[[Any], Any]:
    check: Callable[[Any], Any] = fastjsonschema.compile(
        _schema(), use_default=False, use_formats=False, detailed_exceptions=False
    )
    return check


def _explain(config: dict[str, Any]) -> list[str]:
    from jsonschema import Draft7Validator

    problems = []
    for failure in Draft7Validator(_schema()).iter_errors(config):
        # A failed choice of places would print the whole config; its description is clearer.
        rule: Any = failure.schema
        text = rule["description"] if failure.validator == "anyOf" else failure.message[:200]
        place = ".".join(map(str, failure.absolute_path))
        problems.append(f"{place}: {text}" if place else text)
    return sorted(set(problems))
