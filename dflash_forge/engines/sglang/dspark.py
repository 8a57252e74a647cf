"""DSpark in SGLang, with `--speculative-algorithm DSPARK`."""

from __future__ import annotations

from dflash_forge.config.speculators import LAYERS, TAPS
from dflash_forge.engines import heads
from dflash_forge.engines.effective import Config, EffectiveConfig, NoValue, VariantSupport
from dflash_forge.engines.faults import KnownFault, Workaround
from dflash_forge.engines.setup import Setup

_MODEL = "srt/models/dspark.py"
_PARSER = "srt/speculative/dspark_components/dspark_config.py"
_HOOK = "srt/arg_groups/speculative_hook.py"
_ALGORITHM = "--speculative-algorithm"
_DRAFTS = "--speculative-dspark-block-size"
_METHOD = "DSPARK"


def is_unrecorded(config: Config) -> bool:
    """Whether this is a DSpark that has rules of its own in SGLang, and none here."""
    effective, listed = EffectiveConfig(config), config.get("architectures") or []
    if LAYERS in config or TAPS in config:
        return listed == ["DSparkDraftModel"]
    is_dspark = any("DSpark" in name for name in listed)
    return is_dspark and heads.is_vendors(effective, SUPPORT.architectures)


def _read_keys(effective: EffectiveConfig) -> None:
    """The parser looks in dflash_config too, but the model builds its head from the top level."""
    effective.source = _MODEL
    rank = effective.take("markov_rank", "markov_rank")
    if 0 in (rank, effective.get("dflash_config.markov_rank")):
        effective.stop(
            code="drafts-from-anchor",
            message="refuses a DSpark drafter whose markov_rank is 0",
            fix="Use another engine.",
        )
    elif rank is None:
        heads.stop_without(effective, "markov_rank")
    stated = effective.take("markov_head_type", "markov_head_type", default="vanilla")
    for name in ("enable_confidence_head", "confidence_head_with_markov"):
        effective.set(name, NoValue.UNUSED, note="only SGLANG_RAGGED_VERIFY_MODE builds that head")
    if stated == "rnn_hidden":
        effective.stop(
            code="engine-cannot-express",
            message="has the rnn_hidden head only in a vendor's class",
            fix="Use the class name that came with the drafter.",
        )
    effective.source = _PARSER
    if rank and not (
        effective.has("markov_head_type") or effective.has("dflash_config.markov_head_type")
    ):
        heads.stop_without(effective, "markov_head_type")
    effective.take("sample_from_anchor", "sample_from_anchor", default=True)


def _method(setup: Setup) -> str:
    return _METHOD if setup.spec.variant_keys.head_size_key else "DFLASH"


def _other_algorithm(setup: Setup) -> str:
    stated = (setup.flag(_ALGORITHM) or "").upper()
    return f"the line says {stated}" if {stated, _method(setup)} == {"DFLASH", _METHOD} else ""


def _other_count(setup: Setup) -> bool:
    drafts = setup.launch.drafts if setup.launch else None
    expected = setup.number(_DRAFTS) or setup.spec.block_size
    return _method(setup) == _METHOD and None not in (drafts, expected) and drafts != expected


def _other_head(setup: Setup) -> str:
    shown = setup.anatomy.variant_shapes.get("markov_head_type") if setup.anatomy else None
    built = setup.effective.value("markov_head_type")
    return f"it builds {built}, and they are {shown}" if shown and built and shown != built else ""


SUPPORT = VariantSupport(
    ("Qwen3DSparkModel", "DSparkDraftModel", "LingDSparkModel"), _read_keys, method=_METHOD
)

DSPARK_FAULTS = (
    heads.under_dflash_class(effect="ruins", source="srt/models/dflash.py"),
    heads.anchor_always_drafts(since="0.5.16", fixed="0.5.19", source=_MODEL),
    heads.mask_file_ignored(source=_MODEL),
    KnownFault(
        code="shape-mismatch",
        effect="stops",
        does="takes the kind of Markov head from the top level of the config, not the tensors",
        source=_MODEL,
        holds=_other_head,
        fix="Set markov_head_type at the top level.",
    ),
    KnownFault(
        code="launch-flag-refused",
        effect="ruins",
        does="runs a Markov head only under DSPARK, and other drafters only under DFLASH",
        source=_HOOK,
        holds=_other_algorithm,
        workaround=lambda setup: Workaround({_ALGORITHM: _method(setup)}),
    ),
    KnownFault(
        code="launch-flag-refused",
        effect="stops",
        does=f"takes a DSpark drafter's block_size for its number of drafts, without {_DRAFTS}, "
        "and refuses any other count",
        source=_HOOK,
        holds=_other_count,
        workaround=lambda setup: Workaround({_DRAFTS: str(setup.drafts)}),
    ),
)
