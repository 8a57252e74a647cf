"""Sorting what a trainer saved into the weights, its settings, and what is left out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from dflash_forge.checkpoint.pickles.loader import Record
from dflash_forge.core import files, limits
from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning

Place = tuple[str, ...]  # the keys that lead to a value
T = TypeVar("T")

_DEPTH = 8
_LONGEST_LIST = limits.DRAFTER_LAYERS
_TRAINING_STATE = re.compile(r"optim|^opt$|^opt_|sched|scaler|(^|_)rng|random_state|param_groups")
_DRAFTER_NORM = re.compile(r"(hidden_norm|context_norm|output_norm_enc)\.weight$")
_USUAL_KEYS = ("draft_state_dict", "model_state_dict", "state_dict", "model", "module")


def is_training_state(place: Place) -> bool:
    return any(map(_TRAINING_STATE.search, place[:-1]))


def leaves(saved: Any, origin: str) -> Iterator[tuple[Place, Any]]:
    """Every value that is no container, and every short list of plain values."""
    pending: list[tuple[Place, Any]] = [((), saved)]
    seen = 0
    while pending:
        place, value = pending.pop()
        if isinstance(value, Record):
            value = value.state if isinstance(value.state, dict) else {}
        if isinstance(value, list | tuple):
            if len(value) > _LONGEST_LIST and _are_plain(value[:_LONGEST_LIST]):
                continue  # a history of losses, or a random state
            if not _are_plain(value):
                value = dict(enumerate(value))
        if not isinstance(value, dict):
            yield place, value
        elif len(place) < _DEPTH:
            # A few bytes of pickle can hold a container inside itself.
            if (seen := seen + len(value)) > limits.PICKLE_ENTRIES:
                raise files.past_limit(f"{origin} has over {limits.PICKLE_ENTRIES:,} entries.")
            named = (item for item in reversed(value.items()) if isinstance(item[0], str | int))
            pending += [((*place, str(key)), inner) for key, inner in named]


def settings_among(values: Mapping[Place, Any]) -> dict[str, Any]:
    """The numbers, words and short lists, nested as they were saved."""
    tree: dict[str, Any] = {}
    for place, value in values.items():
        if place and _is_setting(value) and not is_training_state(place):
            section = tree
            for key in place[:-1]:
                if not isinstance(section.get(key), dict):
                    section[key] = {}
                section = section[key]
            section[place[-1]] = list(value) if isinstance(value, tuple) else value
    return tree


def choose_weights(tensors: Mapping[Place, T], origin: str) -> tuple[dict[str, T], list[Finding]]:
    """The state dict that holds the drafter, or else the largest one."""
    groups: dict[Place, dict[str, T]] = {}
    for place, tensor in tensors.items():
        if place and not is_training_state(place):
            groups.setdefault(place[:-1], {})[place[-1]] = tensor
    if not groups:
        raise ForgeError(
            "checkpoint-not-found",
            f"{origin} holds no model weights" + (", only training state." if tensors else "."),
            "Name the file or folder that holds the model's state dict.",
        )
    drafters = [key for key, names in groups.items() if any(map(_DRAFTER_NORM.search, names))]
    chosen = _among(drafters, origin) if drafters else max(groups, key=lambda k: len(groups[k]))
    findings = []
    if rivals := [_dotted(key) for key in drafters if key != chosen]:
        message = f"{origin} holds several drafters. {_dotted(chosen)} is used, not {rivals[0]}."
        findings.append(warning("drafter-chosen", message, "To use another, save it by itself."))
    others = [place for place in tensors if place and place[:-1] != chosen]
    if others:
        names = listed(sorted({place[0] for place in others}))
        message = f"{len(others):,} tensor(s) beside the weights are left out, under: {names}."
        findings.append(info("training-state-left-out", message))
    return groups[chosen], findings


def _among(drafters: list[Place], origin: str) -> Place:
    usual = [key for key in drafters if not key or key[0] in _USUAL_KEYS]
    if len(candidates := usual or drafters) > 1:
        raise ForgeError(
            "checkpoint-ambiguous",
            f"{origin} holds several drafters: {listed([_dotted(key) for key in candidates])}.",
            "Save the one that you mean by itself.",
        )
    return candidates[0]


def _dotted(place: Place) -> str:
    return ".".join(place) or "the top level"


def _are_plain(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float | str) for value in values)


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _LONGEST_LIST and _are_plain(value)
    return value is None or isinstance(value, int | float | str)
