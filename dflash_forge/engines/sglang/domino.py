"""Domino in SGLang, which runs it under DFLASH."""

from __future__ import annotations

from dflash_forge.engines.effective import EffectiveConfig, VariantSupport
from dflash_forge.engines.faults import KnownFault


def _read_keys(effective: EffectiveConfig) -> None:
    effective.take("sample_from_anchor", "dflash_config.shift_label", "shift_label")
    has_gru = effective.get("dflash_config.conditional_head", "gru") == "gru"
    needed = {"shift_label": effective.value("sample_from_anchor")}
    for name in ("pure_draft_prefix_len", "emb_dim", *(["gru_hidden_dim"] if has_gru else [])):
        needed[name] = effective.take_nested_first(name)
    for name in (name for name, value in needed.items() if value is None):
        effective.stop(
            code="config-key-missing",
            message=f"needs dflash_config.{name} for a Domino drafter",
            fix=f"Add {name} to dflash_config, with the value from training.",
        )
    if has_gru and needed["pure_draft_prefix_len"] not in (None, 1):
        effective.stop(
            code="engine-cannot-express",
            message="runs Domino's GRU only with a pure_draft_prefix_len of 1",
            fix="Set it to 1, and measure what that costs with `dflash-forge smoke`.",
        )
    if effective.get("emb_dim") not in (None, needed["emb_dim"]):
        effective.stop(
            code="config-conflict",
            message="refuses two different values of emb_dim",
            fix="Keep one of them.",
        )


SUPPORT = VariantSupport(("DFlash2DominoDraftModel",), _read_keys)

DOMINO_FAULTS = (
    KnownFault(
        code="launch-flag-refused",
        since="0.5.20",
        effect="stops",
        does="runs a Domino drafter only in bfloat16",
        source="srt/speculative/domino_utils.py",
        holds=lambda s: s.effective.value("emb_dim") and s.forced_dtype not in (None, "bfloat16"),
        fix="Pass --dtype bfloat16.",
    ),
    KnownFault(
        code="variant-mismatch",
        since="0.5.20",
        effect="stops",
        does="refuses Domino's tensors unless projector_type names it",
        source="srt/models/dflash.py",
        holds=lambda setup: (
            setup.anatomy
            and "emb_dim" in setup.anatomy.variant_shapes
            and "emb_dim" not in setup.effective.values
        ),
        fix='Set dflash_config.projector_type to "domino".',
    ),
)
