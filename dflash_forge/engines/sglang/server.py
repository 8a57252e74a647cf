"""How a running SGLang reports on itself."""

from __future__ import annotations

from typing import Any

from dflash_forge.engines.server import (
    Counts,
    RequestCounters,
    Served,
    Server,
    count_of,
    counts_from_histogram,
    text_of,
)


def _read_reply(reply: dict[str, Any]) -> Counts | None:
    """Its own spec_accept_length is not used: that counts the prefill's token too."""
    match reply:
        case (
            {"choices": [{"meta_info": {"spec_verify_ct": _} as stats}, *_]}
            | {"sglext": {"spec_tokens_details": dict(stats)}}
            | {"meta_info": dict(stats)}
        ):
            return _read_stats(stats)
    return None


def _read_stats(stats: Any) -> Counts | None:
    """The second name of each pair is that of the 0.5 releases."""
    drafted = count_of(stats, "spec_num_proposed_drafts", "spec_proposed_drafts")
    histogram = stats.get("spec_correct_drafts_histogram") or stats.get("spec_accept_histogram")
    if counts := counts_from_histogram(histogram, drafted):
        return counts
    steps = count_of(stats, "spec_verify_ct")
    accepted = count_of(stats, "spec_num_correct_drafts", "spec_accepted_drafts")
    if not steps or accepted is None:
        return None
    return Counts(steps, accepted, drafted or 0)


def _read_info(info: dict[str, Any]) -> Served:
    method = text_of(info, "speculative_algorithm")
    drafter = text_of(info, "speculative_draft_model_path")
    revision = text_of(info, "speculative_draft_model_revision")
    if drafter and revision not in (None, "main") and not drafter.startswith(("/", ".")):
        drafter += f"@{revision}"
    return Served(method and method.lower(), drafter, text_of(info, "model_path"))


SERVER = Server(
    owner="sglang",
    version_at=("/server_info", "version"),
    read_reply=_read_reply,
    token_counter=None,
    request={
        "repetition_penalty": 1.0,
        "return_meta_info": True,
        "return_spec_tokens_details": True,
    },
    how_to_enable="Start it with --speculative-algorithm DFLASH and a draft model.",
    count_flag="--speculative-num-draft-tokens",
    count_offset=1,
    likely_causes=(
        "without mask_token_id it adds a new <|MASK|> token and drafts with that",
        "it skips tensors that the config has no place for, an own embed_tokens or d2t too",
    ),
    native_path="/generate",
    logged_rate="accept rate: {:.2f}",
    how_to_count="Start it with --enable-metrics; older releases lack spec_verify_calls_total.",
    info_paths=("/server_info", "/get_server_info"),
    read_info=_read_info,
    request_counters=RequestCounters(
        steps="spec_verify_calls_total",
        tokens="generation_tokens_total",
        requests="num_requests_total",
        block_size="spec_num_draft_tokens",
    ),
)
