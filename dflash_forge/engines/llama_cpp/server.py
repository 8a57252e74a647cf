"""How a running llama.cpp reports on itself."""

from __future__ import annotations

from typing import Any

from dflash_forge.engines.server import (
    Counts,
    Server,
    count_of,
)


def _read_reply(reply: dict[str, Any]) -> Counts | None:
    """Each step commits one token of the target's own, and the prefill gives the first."""
    timings = reply.get("timings")
    drafted, accepted = count_of(timings, "draft_n"), count_of(timings, "draft_n_accepted")
    tokens = count_of(timings, "predicted_n") or count_of(reply.get("usage"), "completion_tokens")
    if not drafted or accepted is None or tokens is None:
        return None
    return Counts(max(tokens - 1 - accepted, 1), accepted, drafted, estimated=True)


SERVER = Server(
    owner="llamacpp",
    version_at=("/props", "build_info"),
    read_reply=_read_reply,
    token_counter="tokens_predicted_total",
    # A cached prefix is evaluated in other batches, which can change a greedy reply.
    request={"repeat_penalty": 1.0, "cache_prompt": False},
    how_to_enable="Start it with -md DRAFTER.gguf --spec-type draft-dflash --metrics.",
    count_flag="--spec-draft-n-max",
    count_offset=0,
    likely_causes=(
        "the GGUF holds another mask id or theta than the config (`dflash-forge diff` shows)",
        "llama.cpp's converter drops a mask id outside dflash_config, and a window without "
        "use_sliding_window",
        "it has one causality for all layers",
    ),
    logged_rate="draft acceptance = {:.5f}",
    how_to_count="Start it with a drafter and --metrics.",
)
