"""DSpark in vLLM, which serves it under a method of its own. Domino it does not serve."""

from __future__ import annotations

import json

from dflash_forge.drafters.dspark import VARIANT
from dflash_forge.engines import heads
from dflash_forge.engines.effective import EffectiveConfig, NoValue, VariantSupport
from dflash_forge.engines.faults import KnownFault, Workaround
from dflash_forge.engines.setup import Setup
from dflash_forge.engines.vllm.launch_line import SYNTAX

_MODEL = "model_executor/models/qwen3_dspark.py"
_CONFIG = "--speculative-config"
_METHOD = "dspark"


def read_head(effective: EffectiveConfig) -> None:
    """Nothing of this is looked for in dflash_config, where SpecForge puts it."""
    effective.source = _MODEL
    rank = effective.take("markov_rank", "markov_rank")
    if rank is None:
        heads.stop_without(effective, "markov_rank")
    effective.set("markov_head_type", "vanilla" if rank else None, note="it has no other")
    for name in ("enable_confidence_head", "confidence_head_with_markov"):
        effective.take(name, name, default=False)


def read_keys(effective: EffectiveConfig) -> None:
    if heads.is_vendors(effective, (*SUPPORT.architectures, "Qwen3OmniDSparkModel")):
        for field in VARIANT.fields:
            effective.set(field.name, NoValue.UNKNOWN)
    else:
        read_head(effective)
    effective.source = "v1/worker/gpu/spec_decode/dspark/config.py"
    effective.take("sample_from_anchor", "sample_from_anchor", default=True)


def _other_method(setup: Setup) -> str:
    stated = SYNTAX.speculation(setup.launch.flags).method if setup.launch else None
    is_wrong = {stated, _method(setup)} == {"dflash", _METHOD}
    return f"the line says {stated}" if is_wrong else ""


def _method(setup: Setup) -> str:
    is_dspark = setup.spec.variant_keys.head_size_key is not None
    return _METHOD if is_dspark else "dflash"


def _with_method(setup: Setup) -> Workaround:
    if setup.has_flag(f"{_CONFIG}.method"):
        return Workaround({f"{_CONFIG}.method": _method(setup)})
    try:
        settings = {**json.loads(setup.flag(_CONFIG) or "{}"), "method": _method(setup)}
    except (ValueError, TypeError):  # it holds a shell variable
        settings = {"method": _method(setup)}
    return Workaround({_CONFIG: json.dumps(settings, ensure_ascii=False)})


SUPPORT = VariantSupport(("DSparkDraftModel", "Qwen3DSparkModel"), read_keys, method=_METHOD)

HEAD_FAULTS = (
    heads.only_vanilla(source=_MODEL),
    heads.anchor_always_drafts(
        since="0.25.0", fixed="0.27.0", source="v1/worker/gpu/spec_decode/dspark/speculator.py"
    ),
    heads.under_dflash_class(effect="stops", source="model_executor/models/qwen3_dflash.py"),
    heads.no_domino(source="model_executor/models/qwen3_dflash.py"),
    heads.mask_file_ignored(source=_MODEL),
    KnownFault(
        code="launch-flag-refused",
        effect="stops",
        does="refuses a method that is not the drafter's own",
        source="v1/worker/gpu/spec_decode/speculator_config.py",
        holds=_other_method,
        workaround=_with_method,
    ),
)
