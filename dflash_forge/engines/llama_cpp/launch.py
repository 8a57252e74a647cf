"""llama-server's launch line, from common/arg.cpp."""

from __future__ import annotations

from dflash_forge.engines.launch_syntax import Speculation, Switch, refused, whole_number
from dflash_forge.engines.setup import Flags

_TYPE = "--spec-type"
_DRAFTER = "--spec-draft-model"
_HUB_DRAFTER = "--spec-draft-hf"
_COUNT = "--spec-draft-n-max"
_REMOVED = {"--draft-max": _COUNT, "--draft-min": "--spec-draft-n-min"}
_BLOCK_TYPES = {"draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"}


def _types(flags: Flags) -> list[str]:
    return [name for name in (flags.get(_TYPE) or "").split(",") if name not in ("", "none")]


def speculation(flags: Flags) -> Speculation:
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


def switch(flags: Flags, drafter: str, drafts: int) -> Switch:
    # N-gram lookups work beside a drafter; another drafter's type does not.
    types = [*(name for name in _types(flags) if name.startswith("ngram")), "draft-dflash"]
    own: dict[str, str | None] = {_DRAFTER: drafter, _TYPE: ",".join(types), _COUNT: str(drafts)}
    if "--draft-min" in flags:
        own[_REMOVED["--draft-min"]] = flags["--draft-min"]
    # Without --metrics, probe can only estimate the number of steps.
    return Switch({**own, "--metrics": None}, dropped=(_HUB_DRAFTER, *_REMOVED))
