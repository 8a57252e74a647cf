"""Serving with vLLM. Each version bound was checked in the released wheels around it."""

from __future__ import annotations

import json
from typing import Any

from dflash_forge.engines.serving import (
    Counts,
    Deployment,
    Requirement,
    Server,
    Serving,
    count_of,
    counts_from_histogram,
    latest_of,
)
from dflash_forge.engines.vllm.config import VARIANTS


def _command(deployment: Deployment) -> list[str]:
    settings = {
        "method": "dflash",
        "model": deployment.drafter,
        "num_speculative_tokens": deployment.spec.drafts_per_step,
    }
    command = ["vllm", "serve", deployment.target]
    if deployment.target_revision:
        command += ["--revision", deployment.target_revision]
    if deployment.tensor_parallel > 1:
        command += ["--tensor-parallel-size", str(deployment.tensor_parallel)]
    return [*command, "--speculative-config", json.dumps(settings, ensure_ascii=False)]


def _minimum(deployment: Deployment) -> Requirement:
    spec, variant = deployment.spec, deployment.anatomy.variant
    needs = (
        (
            spec.attention_value_scale != 1,
            "0.35.0",
            "it reads attention_value_scale, and 0.30.0 does not",
        ),
        (
            spec.sample_from_anchor,
            "0.35.0",
            "earlier releases were not checked for sample_from_anchor",
        ),
        (
            True,
            VARIANTS[variant].since,
            f"earlier releases have no class for the {variant} variant",
        ),
        (spec.overrides_causality, "0.28.0", "earlier releases do not read is_causal"),
        (
            len(set(spec.layer_types)) > 1,
            "0.26.0",
            "earlier releases cannot mix sliding and full layers",
        ),
        (spec.slides, "0.25.0", "earlier releases run sliding layers as full attention"),
        (deployment.mask_embedding, "0.25.0", "earlier releases ignore mask_embedding.pt"),
        (True, "0.22.0", "DFlash came in 0.20.0, but read every tap one layer early"),
    )
    return latest_of(needs)


def _read_reply(reply: dict[str, Any]) -> Counts | None:
    """Replies carry counts only if the server was started with per-request metrics."""
    match reply:
        case {"metrics": {"speculative_decoding": {"acceptance_histogram": histogram} as stats}}:
            return counts_from_histogram(histogram, count_of(stats, "num_draft_tokens"))
    return None


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.spec.drafts_per_step,
    command=_command,
    minimum=_minimum,
    shards=True,
    server=Server(
        owner="vllm",
        version_at=("/version", "version"),
        read_reply=_read_reply,
        token_counter="generation_tokens_total",
        request={"repetition_penalty": 1.0},
        how_to_enable="Start it with --speculative-config, and without --disable-log-stats.",
        count_flag="num_speculative_tokens",
        count_offset=0,
        likely_causes=(
            "a release before 0.22.0 reads every tap one layer early",
            "a release before 0.26.0 mishandles sliding layers",
            "in the speculators layout, sliding_window_non_causal: false makes all layers causal",
        ),
    ),
)
