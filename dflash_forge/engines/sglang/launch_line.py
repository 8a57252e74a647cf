"""SGLang's launch line, from srt/server_args.py and srt/arg_groups/."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dflash_forge.core.findings import Finding
from dflash_forge.engines.faults import KnownFault, Workaround
from dflash_forge.engines.launch_syntax import (
    LaunchSyntax,
    Speculation,
    Switch,
    refused,
    whole_number,
)
from dflash_forge.engines.setup import Flags, Setup

_ALGORITHM = "--speculative-algorithm"
_DRAFTER = "--speculative-draft-model-path"
_COUNT = "--speculative-num-draft-tokens"
_BLOCK = "--speculative-dflash-block-size"
_STEPS = "--speculative-num-steps"
_WINDOW = "--speculative-draft-window-size"
_HOOK = "srt/arg_groups/speculative_hook.py"
_OF_ONE_DRAFTER = re.compile(
    "--speculative-(num-steps|eagle-topk|token-map|adaptive.*|(ngram|dspark|dfly|domino)-.*"
    "|draft-model-(revision|quantization)|draft-load-format)|--enable-multi-layer-eagle"
)


def _speculation(flags: Flags) -> Speculation:
    method, block = flags.get(_ALGORITHM), whole_number(flags.get(_BLOCK) or flags.get(_COUNT))
    is_dflash = (method or "").upper() in ("DFLASH", "DSPARK")
    return Speculation(
        method=method,
        is_dflash=is_dflash,
        drafter=flags.get(_DRAFTER),
        drafter_revision=flags.get("--speculative-draft-model-revision"),
        drafts=None if block is None else block - 1,
        faults=tuple(_refusals(flags)) if is_dflash else (),
    )


def _refusals(flags: Flags) -> Iterator[Finding]:
    if len({whole_number(flags.get(name)) for name in (_COUNT, _BLOCK)} - {None}) > 1:
        yield refused(f"SGLang refuses different values of {_COUNT} and {_BLOCK}.", "Keep one.")


def _switch(flags: Flags, drafter: str, drafts: int) -> Switch:
    counts = [name for name in (_COUNT, _BLOCK) if name in flags] or [_COUNT]
    return Switch(
        {_ALGORITHM: "DFLASH", _DRAFTER: drafter, **dict.fromkeys(counts, str(drafts + 1))},
        dropped=tuple(name for name in flags if _OF_ONE_DRAFTER.fullmatch(name)),
    )


def _has_dp_attention(setup: Setup) -> bool:
    replicas = setup.number("--dp-size") or 1
    is_enabled = setup.has_flag("--enable-dp-attention") and replicas > 1
    return is_enabled or (setup.number("--attn-dp-size") or 1) > 1


def _pipeline_refused(*, prefill: bool) -> KnownFault:
    return KnownFault(
        code="launch-flag-refused",
        since="0.5.11",
        fixed="1.0.1" if prefill else None,
        effect="stops",
        does="refuses DFLASH under --pp-size",
        source=_HOOK,
        holds=lambda setup: (
            (setup.number("--pp-size") or 1) > 1
            and (setup.flag("--disaggregation-mode") == "prefill") == prefill
        ),
        fix="Split the target with --tp-size alone.",
    )


FLAG_FAULTS = (
    _pipeline_refused(prefill=False),
    _pipeline_refused(prefill=True),
    KnownFault(
        code="launch-flag-refused",
        since="0.5.11",
        fixed="0.5.23",
        effect="stops",
        does="refuses DFLASH with data-parallel attention on a GPU",
        source=_HOOK,
        holds=_has_dp_attention,
        fix="Or remove --enable-dp-attention.",
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.5.23",
        effect="stops",
        does="refuses DFLASH with data-parallel attention unless the head is data-parallel too",
        source=_HOOK,
        holds=lambda s: _has_dp_attention(s) and not s.has_flag("--enable-dp-lm-head"),
        workaround=lambda setup: Workaround({"--enable-dp-lm-head": None}),
    ),
    KnownFault(
        code="launch-flag-refused",
        since="1.0.1",
        effect="stops",
        does=f"refuses DFLASH with any {_STEPS} but 1",
        source=_HOOK,
        holds=lambda setup: setup.number(_STEPS) not in (None, 1),
        fix="Remove that flag: it is EAGLE's.",
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.5.11",
        effect="stops",
        does="refuses a draft window that is shorter than the block",
        source=_HOOK,
        holds=lambda s: s.drafts and 0 < (s.number(_WINDOW) or 0) <= s.drafts,
        workaround=lambda setup: Workaround({_WINDOW: str((setup.drafts or 0) + 1)}),
    ),
    KnownFault(
        code="launch-flag-refused",
        since="0.5.16",
        effect="stops",
        does="refuses DFLASH on a CPU",
        source=_HOOK,
        holds=lambda setup: setup.flag("--device") == "cpu",
        fix="Serve it on a GPU, or with llama.cpp.",
    ),
)

SYNTAX = LaunchSyntax(
    programs=("sglang.launch_server", "sglang serve", "sglang_router.launch_server"),
    image=r"(^|/)lmsysorg/sglang",
    flags={
        "--model-path": ("--model",),
        "--revision": (),
        "--config": (),
        "--dtype": (),
        "--device": (),
        "--context-length": (),
        "--trust-remote-code": (),
        "--disable-radix-cache": (),
        "--tp-size": ("--tensor-parallel-size",),
        "--pp-size": ("--pipeline-parallel-size",),
        "--dp-size": ("--data-parallel-size",),
        "--attn-dp-size": ("--attention-data-parallel-size",),
        _ALGORITHM: (),
        _DRAFTER: ("--speculative-draft-model",),
        _COUNT: (),
        _BLOCK: (),
        _STEPS: (),
        _WINDOW: ("--speculative-dflash-draft-window-size",),
        "--speculative-eagle-topk": (),
    },
    target="--model-path",
    context="--context-length",
    tensor_parallel="--tp-size",
    settings_file="--config",
    count=_COUNT,
    count_offset=1,
    speculation=_speculation,
    switch=_switch,
)
