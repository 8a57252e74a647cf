"""Rules on where the values that no shape shows came from: a record, a guess or a measurement."""

from __future__ import annotations

import json
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dflash_forge.config.model import comparable, resolve, same
from dflash_forge.config.provenance import NOTE_KEY, Sourced
from dflash_forge.core import files
from dflash_forge.core.advice import RECOVERED_NAME, flag_words, forge_command, shell_path
from dflash_forge.core.findings import Cure, Finding, ForgeError, info, listed, warning
from dflash_forge.core.redaction import without_secrets
from dflash_forge.drafters.drafter import CONFIG_NAME, require_config
from dflash_forge.drafters.registry import FIELDS, TABLE
from dflash_forge.rules.case import Case
from dflash_forge.rules.records import possible_records, published_records
from dflash_forge.rules.rule import Outcomes, rule
from dflash_forge.rules.typed_config import TypedConfig

# The taps have rules of their own. For the optional fields, null is a value like any other.
_STATED = ("mask_token_id", "block_size", "rope_theta", "rms_norm_eps", "sliding_window")
_OPTIONAL = ("layer_types", "rope_scaling", "is_causal")


def how_to_tell(case: Case, name: str) -> str:
    """The advice for a value that no shape shows."""
    config, steps = case.require_config(), case.next_steps
    is_edited = name in (config.note.measured or {})
    if config.is_measured(name) or (config.is_searched and not is_edited):
        return f"Other values have been tried. Check the result: `{steps.smoke()}`"
    if name == "target_layer_ids":
        return f"Read the taps from the weights: `{steps.recover_taps()}`"
    return f"Measure it: `{steps.recover()}`"


def given_fields(case: Case) -> dict[str, Sourced]:
    """What the config means, each value with the source that the config itself records."""
    resolved = case.resolved
    names = (name for name, origin in resolved.origins.items() if origin != "off")
    return {name: given_field(case, name, resolved.get(name)) for name in names}


def given_field(case: Case, name: str, value: Any) -> Sourced:
    config, field = case.require_config(), FIELDS[name]
    fixed = resolve(TABLE.stated(), case.anatomy, case.target)
    if value == fixed.get(name) and fixed.origins[name] == "shape":
        return Sourced(value, "shape", field.seen_in or "the tensors")
    if value == fixed.get(name) and fixed.origins[name] == "target":
        return Sourced(value, "target", "its config")
    if case.resolved.origins[name] == "default":
        return Sourced(value, "assumed", "its loader's default")
    if config.is_measured(name) and name in (config.note.measured or {}):
        return Sourced(value, "measured", "by an earlier recover")
    if config.is_measured(name):
        return Sourced(value, "assumed", "the best that smoke tried, or what fc showed")
    if name in config.note.assumed:
        return Sourced(value, "assumed", "as the config records")
    is_published = config.note.weights == "published" and field.fixed_by == "training"
    if is_published and value is not None and is_as_published(case, name):
        return Sourced(value, "reference", "as published")
    return Sourced(value, "user", "as given")


def is_as_published(case: Case, name: str) -> bool:
    """A look-alike vouches for a value, unless the drafter may be one that has another."""
    value = case.require_config().stated.get(name)
    records = possible_records(case) if published_values(case, name) else case.references
    return any(reference.values.get(name) == value for reference in records)


def published_values(case: Case, name: str) -> dict[str, Any]:
    """Each value of the published drafters that this may be, under the names of its holders."""
    holders: dict[str, list[str]] = defaultdict(list)
    for reference in published_records(case):
        if name in reference.values:
            holders[json.dumps(comparable(reference.stated)[name])].append(reference.name)
    return {" and ".join(names): json.loads(value) for value, names in holders.items()}


def differs_from_published(case: Case, name: str, ours: Any, known: Mapping[str, Any]) -> Finding:
    theirs = "; ".join(f"{json.dumps(value)} in {names}" for names, value in known.items())
    doubt = "" if case.target else ", which naming the target can rule out"
    fix = f"That is a fault only if these are their weights{doubt}. {how_to_tell(case, name)}"
    if path := case.require_config().path:
        record = forge_command("validate", shell_path(path), "--no-references", "--fix")
        fix += f"; or record that you trained them: `{record}`"
    return warning(
        "differs-from-published",
        f"{name} is {json.dumps(ours)[:200]}. Published drafters of this shape have {theirs}.",
        fix,
    )


@rule("as-published")
def as_published(case: Case, config: TypedConfig) -> Outcomes:
    """The values are those of the published drafters that these weights may be."""
    if not case.use_references and not config.note.home_trained:
        note = replace(config.note, weights="home-trained")
        yield Cure("--no-references: the weights are home-trained", {NOTE_KEY: note.to_json()})
    ours = config.values | {"layer_types": list(case.resolved.get("layer_types") or ())}
    for name in (*_STATED, *_OPTIONAL):
        known = published_values(case, name)
        if not known or (ours[name] is None and name in _STATED) or config.is_measured(name):
            continue
        if not any(same(ours[name], value) for value in known.values()):
            yield differs_from_published(case, name, ours[name], known)


@rule("as-measured")
def as_measured(config: TypedConfig) -> Outcomes:
    """What recover measured has not been changed since."""
    for name, value in (config.note.measured or {}).items():
        if name in FIELDS and not config.is_measured(name):
            yield warning(
                "differs-from-measured",
                f"{name} is {json.dumps(config.stated.get(name))[:200]}, but recover measured "
                f"{json.dumps(value)[:200]}.",
                "Put the measured value back, unless these are other weights.",
            )


@rule("assumed")
def assumed(case: Case, config: TypedConfig) -> Outcomes:
    """Which values the config itself records as guesses."""
    note, steps = config.note, case.next_steps
    sentences = []
    if note.assumed:
        sentences.append(f"The config records these values as assumed: {', '.join(note.assumed)}.")
    has_taps = "target_layer_ids" in (note.measured or {}) | (note.preferred or {})
    if note.weights == "published" and not (has_taps or config.is_searched):
        sentences.append(
            "The taps and the mask are those of a published drafter, matched by shape alone."
        )
    if config.is_searched:
        fix = "recover has measured what it could. The training config has the rest."
    elif note.measured is None and (
        "target_layer_ids" in note.assumed or note.weights == "published"
    ):
        fix = f"Read the taps: `{steps.recover_taps()}`; or measure all: `{steps.recover()}`"
    else:
        fix = f"Measure them: `{steps.recover()}`"
    if sentences:
        yield info("values-assumed", " ".join(sentences), fix)


@rule("recovered-config")
def recovered_config(case: Case) -> Outcomes:
    """No config that recover wrote lies unused beside the one that it mends."""
    in_use, checkpoint = case.config, case.drafter.checkpoint
    folder = checkpoint.folder if checkpoint else None
    if in_use and in_use.path:  # a config under another name was chosen on purpose
        folder = in_use.path.parent if in_use.path.name == CONFIG_NAME else None
    if folder is None or not files.occupied(path := folder / RECOVERED_NAME):
        return
    try:
        recovered = Case().with_config(require_config(path))
        recovered.require_config().require_usable()
    except ForgeError:
        return  # a damaged file is no better than the one in use
    message = f"recover wrote {path}, which is not in use."
    if in_use:
        old, new = (comparable(c.resolved) for c in (Case().with_config(in_use.file), recovered))
        matter = (name for name, field in FIELDS.items() if field.rating != "none")
        if not (changed := [name for name in matter if not same(old[name], new[name])]):
            return
        message += f" It differs from {in_use.origin} in {listed(changed, 6)}."
    words = list(case.rerun or _validate_words(case))
    fix = f"Use it: `{forge_command(*words, shell_path(path))}`"
    if without_secrets(words) != words:  # it would not work without them
        fix = f"Use it: repeat this command with {shlex.quote(shell_path(path))} as its config."
    yield warning("recovered-config-unused", message, fix)


def _validate_words(case: Case) -> list[str]:
    options = {
        "--weights": case.checkpoint and shell_path(case.checkpoint.source),
        "--target": case.target and case.target.name,
        "--engine": case.release and case.release.option,
    }
    return ["validate", *flag_words(options)]
