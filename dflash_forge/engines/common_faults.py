"""Faults that several engines have, each in its own releases and its own file."""

from __future__ import annotations

from dflash_forge.checkpoint.table import MASK_FILE
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.engines.effective import EffectiveConfig
from dflash_forge.engines.faults import KnownFault, Workaround
from dflash_forge.engines.setup import Setup


def no_dflash(*, fixed: str, source: str) -> KnownFault:
    return KnownFault(
        code="engine-too-old",
        fixed=fixed,
        effect="stops",
        does="has no DFlash support",
        source=source,
        holds=lambda setup: True,
    )


def sliding_ignored(*, since: str, fixed: str, source: str) -> KnownFault:
    def reread(effective: EffectiveConfig) -> None:
        layers, note = len(effective.value("layer_types")), "sliding layers are ignored"
        effective.revise("layer_types", [FULL] * layers, note)
        effective.revise("sliding_window", None, note)
        effective.revise("is_causal", [False] * layers, note)
        moot = ("sliding-window-off", "sliding-window-missing")
        effective.stops[:] = [stop for stop in effective.stops if stop.code not in moot]

    return KnownFault(
        code="engine-sliding-ignored",
        since=since,
        fixed=fixed,
        effect="weakens",
        does="runs sliding layers as full attention",
        source=source,
        holds=lambda setup: SLIDING in (setup.effective.value("layer_types") or ()),
        reread=reread,
    )


def field_ignored(name: str, neutral: object, *, since: str, fixed: str, source: str) -> KnownFault:
    """Later releases read the field; these run as if it were `neutral`."""
    return KnownFault(
        code="engine-will-ignore",
        since=since,
        fixed=fixed,
        effect="weakens",
        does=f"does not read {name}",
        source=source,
        holds=lambda setup: setup.effective.value(name) not in (None, neutral),
        reread=lambda effective: effective.revise(name, neutral, "not read by this release"),
    )


def mask_file_ignored(*, since: str = "0", fixed: str | None = None, source: str) -> KnownFault:
    return KnownFault(
        code="engine-will-ignore",
        since=since,
        fixed=fixed,
        effect="weakens",
        does=f"does not read {MASK_FILE}, and uses the target's row for the mask",
        source=source,
        holds=lambda setup: setup.weights and MASK_FILE in (setup.weights.folder or ()),
        fix="" if fixed else "Serve the drafter with vLLM, SGLang or llama.cpp.",
    )


def own_vocabulary_ignored(*, source: str) -> KnownFault:
    def unused(setup: Setup) -> str:
        anatomy, value = setup.anatomy, setup.effective.value
        if anatomy is None:
            return ""
        is_read = {
            "embed_tokens": value("has_embed_tokens"),
            "lm_head": value("has_own_lm_head") or anatomy.draft_vocab_size,
        }
        return " and ".join(
            f"{name}, which {'differs' if name in anatomy.is_copy else 'may differ'}"
            for name in anatomy.own_tables
            if not is_read[name]
        )

    return KnownFault(
        code="engine-will-ignore",
        effect="weakens",
        does="uses the target's tables in place of the drafter's own",
        source=source,
        holds=unused,
        fix="Trained tables need vLLM or llama.cpp.",
    )


def remote_tokenizer(*, source: str) -> KnownFault:
    """Any launch of such a target needs the flag, so only a known launch line is judged."""
    flag = "--trust-remote-code"

    def lacks_flag(setup: Setup) -> bool:
        needs_it = setup.target is not None and setup.target.remote_tokenizer
        return needs_it and setup.launch is not None and not setup.has_flag(flag)

    return KnownFault(
        code="engine-remote-code",
        effect="stops",
        does="cannot load a target whose tokenizer is custom code, unless told to trust it",
        source=source,
        holds=lacks_flag,
        workaround=lambda setup: Workaround(
            {flag: None}, cost="That runs code from the target's repo, so read the code first."
        ),
    )
