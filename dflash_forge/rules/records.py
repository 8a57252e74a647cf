"""Which recorded drafters a Case may be. The record of another drafter is no evidence against it.

Sizes do not settle that: siblings share them, and so do two publishers' drafters for one target.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.core import hub
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.drafters.reference import Reference, all_references
from dflash_forge.drafters.registry import TABLE
from dflash_forge.rules.case import Case
from dflash_forge.rules.rule import Outcomes, rule
from dflash_forge.rules.typed_config import TypedConfig
from dflash_forge.targets.facts import bundled_targets, model_name

# Of a flag with its value. A chat template of the user's own may well be there for this.
_TURNS_THINKING_OFF = re.compile(
    r"enable.thinking\W{0,9}false|^-+(chat-template(-file)? |(reasoning|think)-budget 0$)"
    r"|^-+(reasoning|rea) (off|false|disabled|0)$",
    re.IGNORECASE,
)


def possible_records(case: Case) -> list[Reference]:
    """Those of its shape that nothing rules out. If some are for its very target, only those."""
    alike = [r for r in case.references if _may_fit(case, r) and not why_another(case, r)]
    own = [each for each in alike if is_for_target(case, each)]
    return own or [each for each in alike if is_for_target(case, each) is None]


def published_records(case: Case) -> list[Reference]:
    """Those that may speak against its values. A training config is nobody's weights."""
    return [each for each in possible_records(case) if each.origin == "published"]


def partly_seen_records(case: Case) -> list[Reference]:
    """Published for its very target, with too few sizes on record for a match by shape."""
    config = case.require_config()
    return [
        each
        for each in (all_references() if case.use_references else ())
        if each.geometry is None
        and (each.origin, each.variant) == ("published", config.variant.name)
        and config.layout != "speculators"  # whose trainer has other habits
        and is_for_target(case, each)
        and not (why_another(case, each) or _contradicts(config, each, TABLE.fixed_by("shape")))
    ]


def is_for_target(case: Case, reference: Reference) -> bool | None:
    """None if names cannot tell: there is none, or it is a mere folder's, or a fine-tune's."""
    target, recorded = case.target, case.config and case.config.recorded_target
    given = (target.name, target.hub_id, target.base_model) if target else (recorded,)
    names = {model_name(name): name for name in given if name}
    if reference.target is None:
        return None
    if (theirs := model_name(reference.target)) in names:
        return True
    known = {model_name(each.target) for each in all_references() if each.target}
    known |= {model_name(each.facts.name) for each in bundled_targets()}
    if known & names.keys():
        return False
    is_derived = any(theirs in name for name in names)
    return False if any(map(hub_id_of, names.values())) and not is_derived else None


def why_another(case: Case, reference: Reference) -> str | None:
    """Why it is not the recorded drafter, whatever its sizes; to follow its name in a sentence."""
    config, repo = case.config, hub_id_of(name := case.drafter.weights_name or case.drafter.name)
    if repo and re.search("/dflash(/|$)", name):  # in its target's repo
        repo += "-dflash"
    if config and config.note.home_trained:
        return "is home-trained"
    if repo and model_name(reference.name) not in model_name(repo):  # a copy keeps the name
        return "is published under another name"
    return "comes from another trainer" if config and _is_retrained(config, reference) else None


@rule("thinking")
def thinking(case: Case, config: TypedConfig) -> Outcomes:
    """A drafter that was trained without thinking does not serve a target that thinks."""
    line = case.launch or (case.log.launch if case.log else None)
    flags = (f"{name} {value}" for name, value in (line.flags.items() if line else ()))
    if not any(map(_TURNS_THINKING_OFF.search, flags)):
        yield from trained_without_thinking(case)


def trained_without_thinking(case: Case, *, thinks: bool = False) -> Iterator[Finding]:
    """`thinks` says that a measurement had it on. Only the record's own target is known to."""
    for each in published_records(case) if case.config else ():
        if each.trained_with_thinking is False and is_for_target(case, each):
            effect = "thinking was on here" if thinks else f"{each.target} thinks by default"
            message = (
                f"If this is {each.name}, whose shape it has, it was trained without thinking, "
                f"and {effect}. Far fewer drafts are accepted while the target thinks."
            )
            fix = (
                'Serve it with {"enable_thinking": false} in each request\'s '
                "chat_template_kwargs, or in the server's defaults for those."
            )
            yield (warning if thinks else info)("trained-without-thinking", message, fix)
            return


def follows_conventions(config: TypedConfig) -> bool:
    """A vendor's own class comes with its own trainer, whose habits are not known here."""
    return config.variant.is_supported and config.is_fully_known


def _is_retrained(config: TypedConfig, reference: Reference) -> bool:
    """speculators both trains and converts, and a conversion keeps the block and the layers."""
    if config.stated.is_headless:
        return config.stated.variant != reference.variant
    if config.layout != "speculators" or config.layout == reference.layout or config.get(NOTE_KEY):
        return False
    return _contradicts(config, reference, ("block_size", "layer_types"))


def _contradicts(config: TypedConfig, reference: Reference, names: Iterable[str]) -> bool:
    pairs = ((config.stated.get(name), reference.values.get(name)) for name in names)
    return any(None not in pair and pair[0] != pair[1] for pair in pairs)


def _may_fit(case: Case, reference: Reference) -> bool:
    """With no target at hand, the config's own vocabulary and depth are all that describes it."""
    config = case.require_config()
    vocabulary, depth = config.stated.vocab_size, config.stated.num_target_layers
    return case.target is not None or (
        reference.vocabulary in (None, vocabulary)
        and (depth in (None, len(config.taps)) or reference.depth in (None, depth))
    )


def hub_id_of(name: str) -> str | None:
    with suppress(ForgeError):
        if isinstance(place := hub.locate(name), hub.Repo):
            return place.id
    return None
