"""Serving with SGLang. Each reason names the released wheels that were looked at."""

from __future__ import annotations

from collections.abc import Iterator

from dflash_forge.engines.serving import (
    Deployment,
    Requirement,
    Serving,
    cannot_express,
    latest_of,
    own_vocabulary_ignored,
)
from dflash_forge.engines.sglang.config import VARIANTS
from dflash_forge.engines.sglang.server import SERVER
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


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.spec.block_size,
    command=_command,
    minimum=_minimum,
    objections=_objections,
    shards=True,
    skips_unknown_tensors=True,
    tolerated_prefixes=frozenset({"model."}),
    server=SERVER,
)
