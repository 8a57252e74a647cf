"""SGLang's launch line, from srt/server_args.py and srt/arg_groups/."""

from __future__ import annotations

import re

from dflash_forge.engines.conditions import predicate
from dflash_forge.engines.launch_syntax import Speculation, Switch, refused, whole_number
from dflash_forge.engines.setup import Flags, Setup

_ALGORITHM = "--speculative-algorithm"
_DRAFTER = "--speculative-draft-model-path"
_COUNT = "--speculative-num-draft-tokens"
_BLOCK = "--speculative-dflash-block-size"
_OF_ONE_DRAFTER = re.compile(
    "--speculative-(num-steps|eagle-topk|token-map|adaptive.*|(ngram|dspark|dfly|domino)-.*"
    "|draft-model-(revision|quantization)|draft-load-format)|--enable-multi-layer-eagle"
)


def speculation(flags: Flags) -> Speculation:
    method, block = flags.get(_ALGORITHM), whole_number(flags.get(_BLOCK) or flags.get(_COUNT))
    is_dflash = (method or "").upper() in ("DFLASH", "DSPARK")
    counts = {whole_number(flags.get(name)) for name in (_COUNT, _BLOCK)} - {None}
    conflict = refused(f"SGLang refuses different values of {_COUNT} and {_BLOCK}.", "Keep one.")
    return Speculation(
        method=method,
        is_dflash=is_dflash,
        drafter=flags.get(_DRAFTER),
        drafter_revision=flags.get("--speculative-draft-model-revision"),
        drafts=None if block is None else block - 1,
        faults=(conflict,) if is_dflash and len(counts) > 1 else (),
    )


def switch(flags: Flags, drafter: str, drafts: int) -> Switch:
    counts = [name for name in (_COUNT, _BLOCK) if name in flags] or [_COUNT]
    return Switch(
        {_ALGORITHM: "DFLASH", _DRAFTER: drafter, **dict.fromkeys(counts, str(drafts + 1))},
        dropped=tuple(name for name in flags if _OF_ONE_DRAFTER.fullmatch(name)),
    )


@predicate
def has_dp_attention(setup: Setup) -> bool:
    replicas = setup.number("--dp-size") or 1
    is_enabled = setup.has_flag("--enable-dp-attention") and replicas > 1
    return is_enabled or (setup.number("--attn-dp-size") or 1) > 1


@predicate
def may_be_split(setup: Setup) -> bool:
    return setup.launch is None or setup.tensor_parallel > 1


@predicate
def inherited_quantization(setup: Setup) -> str:
    method = (setup.flag("--quantization") or "unquant").lower()
    is_named = setup.has_flag("--speculative-draft-model-quantization")
    return "" if is_named or setup.spec.quantization_config or method == "unquant" else method


@predicate
def served_block(setup: Setup) -> int:
    return (setup.drafts or 0) + 1


@predicate
def window_is_under_block(setup: Setup) -> bool:
    return 0 < (setup.number("--speculative-draft-window-size") or 0) < served_block(setup)


@predicate
def own_algorithm(setup: Setup) -> str:
    return "DSPARK" if setup.spec.variant_keys.head_size_key else "DFLASH"


@predicate
def other_algorithm(setup: Setup) -> str:
    stated = (setup.flag(_ALGORITHM) or "").upper()
    is_wrong = {stated, own_algorithm(setup)} == {"DFLASH", "DSPARK"}
    return f"the line says {stated}" if is_wrong else ""


@predicate
def asks_for_other_count(setup: Setup) -> bool:
    drafts = setup.launch.drafts if setup.launch else None
    expected = setup.number("--speculative-dspark-block-size") or setup.spec.block_size
    return None not in (drafts, expected) and drafts != expected
