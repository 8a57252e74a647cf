"""Serving with SGLang. Its count of draft tokens includes the anchor."""

from __future__ import annotations

from collections.abc import Iterator

from dflash_forge.core.findings import Finding
from dflash_forge.engines.faults import as_arguments
from dflash_forge.engines.serving import Deployment, Serving, cannot_express
from dflash_forge.engines.sglang.loader import reads_name


def _command(deployment: Deployment) -> list[str]:
    command = ["python", "-m", "sglang.launch_server", "--model-path", deployment.target]
    if deployment.target_revision:
        command += ["--revision", deployment.target_revision]
    if deployment.tensor_parallel > 1:
        command += ["--tp-size", str(deployment.tensor_parallel)]
    return [
        *command,
        *as_arguments(deployment.flags),
        *("--speculative-algorithm", deployment.method or "DFLASH"),
        *("--speculative-draft-model-path", deployment.drafter),
        *("--speculative-num-draft-tokens", str(deployment.drafts + 1)),
    ]


def _objections(deployment: Deployment) -> Iterator[Finding]:
    if deployment.spec.sample_from_anchor and not deployment.spec.variant_keys.anchor_keys:
        yield cannot_express("SGLang", "sample_from_anchor under its DFLASH algorithm")


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.drafts + 1,
    command=_command,
    objections=_objections,
    shards=True,
    skips_unknown_tensors=True,
    reads_name=reads_name,
)
