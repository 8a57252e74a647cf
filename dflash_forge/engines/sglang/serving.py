"""Serving with SGLang. Each reason names the released wheels that were looked at."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dflash_forge.engines.serving import (
    Counts,
    Deployment,
    Requirement,
    Server,
    Serving,
    cannot_express,
    count_of,
    counts_from_histogram,
    latest_of,
    own_vocabulary_ignored,
)
from dflash_forge.engines.sglang.config import VARIANTS
from dflash_forge.findings import Finding


def _command(deployment: Deployment) -> list[str]:
    command = ["python", "-m", "sglang.launch_server", "--model-path", deployment.target]
    if deployment.target_revision:
        command += ["--revision", deployment.target_revision]
    if deployment.tensor_parallel > 1:
        command += ["--tp-size", str(deployment.tensor_parallel)]
    return [
        *command,
        *("--speculative-algorithm", "DFLASH"),
        *("--speculative-draft-model-path", deployment.drafter),
        *("--speculative-num-draft-tokens", str(deployment.spec.block_size)),
    ]


def _minimum(deployment: Deployment) -> Requirement:
    spec, variant = deployment.spec, deployment.anatomy.variant
    needs = (
        (deployment.mask_embedding, "1.0.1", "it reads mask_embedding.pt, and 0.5.19 does not"),
        (True, VARIANTS[variant].since, f"no earlier release is known to serve {variant}"),
        (spec.overrides_causality, "0.5.17", "earlier releases do not read is_causal"),
        (spec.slides, "0.5.14", "earlier releases run sliding layers as full attention"),
        (True, "0.5.11", "earlier releases have no DFlash"),
    )
    return latest_of(needs)


def _objections(deployment: Deployment) -> Iterator[Finding]:
    spec, anatomy = deployment.spec, deployment.anatomy
    if anatomy.draft_vocab_size:
        yield cannot_express("SGLang", "a reduced draft vocabulary: it skips the d2t table")
    if spec.sample_from_anchor:
        yield cannot_express("SGLang", "sample_from_anchor under its DFLASH algorithm")
    head = anatomy.has_lm_head and not spec.has_own_lm_head
    yield from own_vocabulary_ignored("SGLang", embedding=anatomy.has_embedding, head=head)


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


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.spec.block_size,
    command=_command,
    minimum=_minimum,
    objections=_objections,
    shards=True,
    skips_unknown_tensors=True,
    tolerated_prefixes=frozenset({"model."}),
    server=Server(
        owner="sglang",
        version_at=("/get_server_info", "version"),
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
            "a release before 0.5.14 runs sliding layers as full attention",
        ),
        native_path="/generate",
    ),
)
