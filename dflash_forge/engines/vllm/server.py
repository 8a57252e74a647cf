"""How a running vLLM reports on itself."""

from __future__ import annotations

import re
from typing import Any

from dflash_forge.engines.server import (
    Counts,
    Served,
    Server,
    count_of,
    counts_from_histogram,
    text_of,
)


def _read_reply(reply: dict[str, Any]) -> Counts | None:
    """Replies carry counts only if the server was started with per-request metrics."""
    match reply:
        case {"metrics": {"speculative_decoding": {"acceptance_histogram": histogram} as stats}}:
            return counts_from_histogram(histogram, count_of(stats, "num_draft_tokens"))
    return None


def _read_info(info: dict[str, Any]) -> Served:
    """The config comes as its repr."""
    config = text_of(info, "vllm_config") or ""
    target = re.match(r"model='([^']+)'", config)
    spec = re.search(r"SpeculativeConfig\(method='([^']+)', model=(?:'([^']+)')?", config)
    method, drafter = spec.groups() if spec else (None, None)
    return Served(method, drafter, target[1] if target else None)


SERVER = Server(
    owner="vllm",
    version_at=("/version", "version"),
    read_reply=_read_reply,
    token_counter="generation_tokens_total",
    request={"repetition_penalty": 1.0},
    how_to_enable="Start it with --speculative-config, and without --disable-log-stats.",
    count_flag="num_speculative_tokens",
    count_offset=0,
    likely_causes=(
        "in the speculators layout, sliding_window_non_causal: false makes all layers causal",
    ),
    logged_rate="Avg Draft acceptance rate: {:.1%}",
    how_to_count="Start it with --speculative-config, and without --disable-log-stats.",
    info_paths=("/server_info",),  # only with VLLM_SERVER_DEV_MODE=1
    read_info=_read_info,
)
