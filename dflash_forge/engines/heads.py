"""Rules that engines share for the heads of DSpark and Domino."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from dflash_forge.engines import common_faults as common
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.faults import Effect, KnownFault
from dflash_forge.engines.setup import Setup


def true_value(setup: Setup, name: str) -> Any:
    """What the weights show, or failing that what the config says."""
    shown = setup.anatomy.variant_shapes if setup.anatomy else {}
    return shown.get(name, setup.spec.get(name))


def is_vendors(effective: EffectiveConfig, known: Collection[str]) -> bool:
    """A vendor's DSpark has its own layers and keys, also under a class name that is shared."""
    is_known = not set(known).isdisjoint(effective.get("architectures") or ())
    return not is_known or effective.get("model_type") not in ("qwen3", None)


def stop_without(effective: EffectiveConfig, name: str) -> None:
    """For a key that the engine reads only at the top level."""
    effective.set(name, NoValue.UNKNOWN)
    if effective.get(f"dflash_config.{name}") is None:
        effective.stop(code="config-key-missing", message=f"needs {name}", fix=f"Add {name}.")
    else:
        effective.stop(
            code="config-key-misplaced",
            message=f"needs {name} at the top level, and does not look in dflash_config",
            fix=f"Also set {name} at the top level.",
        )


def mask_file_ignored(*, source: str) -> KnownFault:
    fault = common.mask_file_ignored(source=source)
    return replace(
        fault,
        does=f"{fault.does}, in a DSpark drafter",
        holds=lambda setup: setup.effective.value("markov_rank") and fault.holds(setup),
        fix="Serve the drafter with llama.cpp, whose export has that row in it.",
    )


def anchor_always_drafts(*, since: str, fixed: str, source: str) -> KnownFault:
    return KnownFault(
        code="engine-too-old",
        since=since,
        fixed=fixed,
        effect="ruins",
        does="does not read sample_from_anchor, so a DSpark drafter's anchor slot always drafts",
        source=source,
        holds=lambda setup: (
            setup.effective.value("markov_rank")
            and setup.effective.value("sample_from_anchor") is False
            and setup.key_of("variant") == "architectures"  # not speculators' layout
        ),
    )


def only_vanilla(*, source: str) -> KnownFault:
    def other_head(setup: Setup) -> str:
        kind = true_value(setup, "markov_head_type") if true_value(setup, "markov_rank") else None
        use = setup.effective.values.get("markov_head_type")
        is_judged = use and use.value is not NoValue.UNKNOWN
        return f"this one is {kind}" if is_judged and kind not in (None, "vanilla") else ""

    return KnownFault(
        code="engine-cannot-express",
        effect="stops",
        does="has only the vanilla Markov head for a DSpark drafter of Qwen3 layers",
        source=source,
        holds=other_head,
        fix="Serve the drafter with SGLang.",
    )


def under_dflash_class(*, effect: Effect, source: str) -> KnownFault:
    """ModelOpt saves a DSpark drafter so."""
    return KnownFault(
        code="architectures-foreign",
        effect=effect,
        does="builds no Markov head under DFlash's class name, whatever projector_type says",
        source=source,
        holds=lambda setup: (
            true_value(setup, "markov_rank")
            and setup.effective.get("architectures") == ["DFlashDraftModel"]
        ),
        fix="`dflash-forge export` writes DSpark's class name.",
    )


def no_domino(*, source: str) -> KnownFault:
    return KnownFault(
        code="engine-cannot-express",
        effect="stops",
        does="has no place for the tensors of a Domino drafter",
        source=source,
        holds=lambda setup: setup.effective.get("dflash_config.projector_type") == "domino",
        fix="Serve the drafter with SGLang.",
    )
