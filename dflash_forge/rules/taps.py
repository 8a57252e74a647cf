"""Rules on what the drafter is fed: which of the target's layers, and which token as the mask."""

from __future__ import annotations

from dflash_forge.checkpoint.anatomy import Geometry
from dflash_forge.config.model import even_taps
from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.drafters.reference import all_references
from dflash_forge.rules.case import Case
from dflash_forge.rules.provenance import (
    differs_from_published,
    how_to_tell,
    is_as_published,
    published_values,
)
from dflash_forge.rules.records import partly_seen_records
from dflash_forge.rules.rule import Outcomes, error_if, rule
from dflash_forge.rules.typed_config import TypedConfig
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.tokens import mask_objection, token_roles

_TAPS, _MASK = "target_layer_ids", "mask_token_id"
_NUMBERING = "target_layer_ids are zero-based layers; speculators and GGUF store each plus one."


def target_depth(case: Case) -> int | None:
    """The target's; failing that the config's, unless that is just the number of taps."""
    if case.target:
        return case.target.num_hidden_layers
    config = case.require_config()
    if config.layout == "gguf":  # it has no key for that, but the records of its shape have
        depths = {reference.values.get("num_target_layers") for reference in case.references}
        return depths.pop() if len(depths) == 1 else None
    depth = config.stated.num_target_layers
    return None if depth == len(config.taps) else depth


def _named(config: TypedConfig, taps: tuple[int, ...]) -> str:
    if config.layout == "z-lab":
        return str(list(taps))
    return f"{list(taps)} (stored as {[tap + 1 for tap in taps]})"


@rule("taps-stated")
def taps_stated(case: Case, config: TypedConfig) -> Outcomes:
    """The config lists its taps, each once and in ascending order."""
    taps, advice = config.taps, how_to_tell(case, _TAPS)
    if config.stated.target_layer_ids == () or config.omits(_TAPS):
        message = "The config names no taps. Each engine then picks its own, or fails."
        yield warning("taps-missing", message, advice)
    if len(set(taps)) < len(taps):
        message = f"Taps {_named(config, taps)} name a layer more than once."
        yield warning("taps-duplicate", message, advice)
    if list(taps) != sorted(taps):
        yield warning(
            "taps-unsorted",
            f"Taps {_named(config, taps)} are not in ascending order. z-lab's loader feeds fc in "
            "the listed order; vLLM and SGLang feed it in layer order.",
            f"Sort them, unless the drafter was trained in this order. {advice}",
        )


@rule("tap-count")
def tap_count(case: Case, config: TypedConfig, geometry: Geometry) -> Outcomes:
    """There are as many taps as fc takes."""
    if (taps := config.taps) and len(taps) != geometry.num_taps:
        message = f"The config lists {len(taps)} taps, but fc takes {geometry.num_taps}."
        yield error("tap-count-mismatch", message, how_to_tell(case, _TAPS))


@rule("tap-range", guards=_TAPS)
def tap_range(case: Case, config: TypedConfig) -> Outcomes:
    """Each tap is a layer of the target, or of the one that the config describes."""
    if outside := _outside(case, config):
        layers = f"layers 0 to {depth - 1}" if (depth := target_depth(case)) else "layers"
        message = (
            f"Taps {_named(config, outside)} are outside the target's {layers}. Engines stop at "
            "start, or at the first request."
        )
        yield Finding("tap-out-of-range", error_if(case.target), message, how_to_tell(case, _TAPS))


def _outside(case: Case, config: TypedConfig) -> tuple[int, ...]:
    taps, depth = config.taps, target_depth(case)
    lowest = 0 if config.layout == "z-lab" else -1  # a stored 0 is the embedding's output
    return tuple(tap for tap in taps if tap < lowest or (depth and tap >= depth))


@rule("tap-ends")
def tap_ends(case: Case, config: TypedConfig) -> Outcomes:
    """Neither the embedding nor the last layer is tapped: engines differ on both."""
    if _outside(case, config):
        return
    if -1 in config.taps:
        yield warning(
            "tap-out-of-range",
            "The tap that is stored as 0 is no layer, but the embedding's output. This layout "
            "stores each layer plus one, so the list may be one too low.",
            how_to_tell(case, _TAPS),
        )
    depth = target_depth(case)
    if depth and depth - 1 in config.taps and not is_as_published(case, _TAPS):
        yield warning(
            "tap-last-layer",
            f"Tap {depth - 1} is the target's last layer. transformers returns that one after the "
            "final norm, and speculators' converter drops it.",
            "Measure with `dflash-forge probe` in the engine that you serve with.",
        )


@rule("tap-pattern")
def tap_pattern(case: Case, config: TypedConfig) -> Outcomes:
    """Taps that pass every hard check do not look like a known slip."""
    taps, depth = config.taps, target_depth(case)
    if not taps or list(taps) != sorted(set(taps)) or is_as_published(case, _TAPS):
        return
    if config.is_measured(_TAPS) or (case.geometry and case.geometry.num_taps != len(taps)):
        return
    published, advice = published_values(case, _TAPS), how_to_tell(case, _TAPS)
    partly_seen = {each.name: each.values.get(_TAPS, ()) for each in partly_seen_records(case)}
    for names, theirs in (published or partly_seen).items():
        if shift := _shift(config, tuple(theirs)):
            fix = f"Use {_named(config, tuple(theirs))}, if these are their weights. {advice}"
            yield warning("taps-shifted", f"{shift} those of {names}. {_NUMBERING}", fix)
            return
    usual = even_taps(depth, len(taps)) if depth else ()
    spaced_for = taps[-1] + 3
    if depth and len(taps) > 2 and spaced_for < depth and taps == even_taps(spaced_for, len(taps)):
        source = next((r.name for r in all_references() if r.values.get(_TAPS) == taps), None)
        yield Finding(
            "taps-other-depth",
            "warning" if source or published else "info",
            f"Taps {_named(config, taps)} are the even spacing for a target of {spaced_for} "
            f"layers{f', as in {source}' if source else ''}; this one has {depth}.",
            advice,
        )
    elif published:
        if case.target or taps != usual:  # else they may well be those of a sibling's drafter
            yield differs_from_published(case, _TAPS, list(taps), published)
    # speculators' users often train with z-lab's numbers as the stored ones.
    elif (shift := _shift(config, usual)) and (config.layout != "speculators" or taps > usual):
        yield info(
            "taps-shifted",
            f"{shift} z-lab's even spacing over {depth} layers. Some drafters are trained so, but "
            f"a conversion can slip the same way: {_NUMBERING}",
            advice,
        )


def _shift(config: TypedConfig, others: tuple[int, ...]) -> str | None:
    """The start of a sentence, if every tap is one off in the same direction."""
    shifts = {tap - other for tap, other in zip(config.taps, others, strict=False)}
    if not 1 < len(others) == len(config.taps) or shifts not in ({1}, {-1}):
        return None
    return f"Taps {_named(config, config.taps)} are each one {'above' if 1 in shifts else 'below'}"


@rule("mask-range", guards=_MASK)
def mask_range(case: Case, config: TypedConfig) -> Outcomes:
    """The mask id is there, and is a row of the embedding."""
    token, rows = config.stated.mask_token_id, (case.target or config.stated).vocab_size
    if config.omits(_MASK):
        yield warning("mask-missing", "mask_token_id is missing.", _mask_fix(case))
    elif token is not None and not 0 <= token < (rows or token + 1):
        message = f"mask_token_id {token} is outside the vocabulary{f' of {rows}' if rows else ''}."
        yield Finding("mask-out-of-range", error_if(case.target), message, _mask_fix(case))


@rule("mask-role")
def mask_role(case: Case, config: TypedConfig) -> Outcomes:
    """The mask is not the pad or the eos token."""
    token = _doubtful_mask(case, config)
    if token is None or not (roles := _roles(case, token)) or is_as_published(case, _MASK):
        return
    said = f"mask_token_id {token} is the {' and '.join(roles)} token."
    if roles == ["pad"] and not published_values(case, _MASK):  # which text never holds
        message = f"{said} Some drafters are trained with that, and most with an unused id."
        yield info("mask-is-pad-or-eos", message, how_to_tell(case, _MASK))
    else:
        message = f"{said} Drafters are nearly always trained with an id that text never uses."
        yield warning("mask-is-pad-or-eos", message, _mask_fix(case))


@rule("mask-token")
def mask_token(case: Case, config: TypedConfig, target: TargetFacts) -> Outcomes:
    """The mask is a token that the target's text never holds."""
    token = _doubtful_mask(case, config)
    if token is not None and not _roles(case, token) and (fault := mask_objection(target, token)):
        yield warning("mask-ordinary-token", f"mask_token_id {token} {fault}.", _mask_fix(case))


def _doubtful_mask(case: Case, config: TypedConfig) -> int | None:
    """A mask that would load, and that no measurement vouches for."""
    is_settled = any(mask_range.check(case, config)) or config.is_measured(_MASK)
    return None if is_settled else config.stated.mask_token_id


def _roles(case: Case, token: int) -> list[str]:
    stated = case.require_config().stated
    eos = stated.eos_token_id if isinstance(stated.eos_token_id, tuple) else (stated.eos_token_id,)
    metadata = case.drafter.checkpoint.metadata if case.drafter.checkpoint else {}
    pad = (stated.pad_token_id, metadata.get("tokenizer.ggml.padding_token_id"))
    own = [role for role, ids in (("pad", pad), ("eos", eos)) if token in ids]
    return (token_roles(case.target, token) if case.target else []) or own


def _mask_fix(case: Case) -> str:
    published = published_values(case, _MASK).items()
    others = "".join(f"; {token} in {names}" for names, token in published if token is not None)
    return f"Use the id from training{others}. {how_to_tell(case, _MASK)}"
