"""llama-server's launch line, from common/arg.cpp."""

from __future__ import annotations

from dflash_forge.engines.launch_syntax import (
    LaunchSyntax,
    Speculation,
    Switch,
    refused,
    whole_number,
)
from dflash_forge.engines.setup import Flags

_TYPE = "--spec-type"
_DRAFTER = "--spec-draft-model"
_HUB_DRAFTER = "--spec-draft-hf"
_COUNT = "--spec-draft-n-max"
_REMOVED = {"--draft-max": _COUNT, "--draft-min": "--spec-draft-n-min"}
_BLOCK_TYPES = {"draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"}


def _types(flags: Flags) -> list[str]:
    return [name for name in (flags.get(_TYPE) or "").split(",") if name not in ("", "none")]


def _speculation(flags: Flags) -> Speculation:
    drafter = flags.get(_DRAFTER) or flags.get(_HUB_DRAFTER)
    return Speculation(
        method=flags.get(_TYPE),
        # Without a type, it takes one from the drafter's own metadata.
        is_dflash=bool(_BLOCK_TYPES & set(_types(flags)) if _types(flags) else drafter),
        drafter=drafter,
        drafts=whole_number(flags.get(_COUNT)),
        faults=tuple(
            refused(f"llama-server no longer has {old}.", f"Use {new}.")
            for old, new in _REMOVED.items()
            if old in flags
        ),
    )


def _switch(flags: Flags, drafter: str, drafts: int) -> Switch:
    # N-gram lookups work beside a drafter; another drafter's type does not.
    types = [*(name for name in _types(flags) if name.startswith("ngram")), "draft-dflash"]
    own: dict[str, str | None] = {_DRAFTER: drafter, _TYPE: ",".join(types), _COUNT: str(drafts)}
    if "--draft-min" in flags:
        own[_REMOVED["--draft-min"]] = flags["--draft-min"]
    # Without --metrics, probe can only estimate the number of steps.
    return Switch({**own, "--metrics": None}, dropped=(_HUB_DRAFTER, *_REMOVED))


SYNTAX = LaunchSyntax(
    programs=("llama-server", "llama-server.exe"),
    image=r"/llama\.cpp:",
    entrypoint=r"llama\.cpp:(server|full)",
    flags={
        "--model": ("-m", "LLAMA_ARG_MODEL"),
        "--hf-repo": ("-hf", "-hfr", "LLAMA_ARG_HF_REPO"),
        "--ctx-size": ("-c", "LLAMA_ARG_CTX_SIZE"),
        "--metrics": ("LLAMA_ARG_ENDPOINT_METRICS",),
        _TYPE: ("LLAMA_ARG_SPEC_TYPE",),
        _DRAFTER: ("-md", "--model-draft", "LLAMA_ARG_SPEC_DRAFT_MODEL"),
        _HUB_DRAFTER: ("-hfd", "-hfrd", "--hf-repo-draft", "LLAMA_ARG_SPEC_DRAFT_HF_REPO"),
        _COUNT: ("LLAMA_ARG_SPEC_DRAFT_N_MAX",),
        "--draft-max": ("--draft", "--draft-n", "LLAMA_ARG_DRAFT_MAX"),
        "--draft-min": ("--draft-n-min", "LLAMA_ARG_DRAFT_MIN"),
    },
    abbreviates=False,
    takes_positional=False,
    accumulates=frozenset({_TYPE}),
    target="--model",
    hub_target="--hf-repo",
    context="--ctx-size",
    count=_COUNT,
    default_drafts=3,
    clamps_drafts=True,
    speculation=_speculation,
    switch=_switch,
)
