"""Serving with vLLM."""

from __future__ import annotations

import json

from dflash_forge.engines.faults import as_arguments
from dflash_forge.engines.serving import Deployment, Serving


def _command(deployment: Deployment) -> list[str]:
    settings = {
        "method": deployment.method or "dflash",
        "model": deployment.drafter,
        "num_speculative_tokens": deployment.drafts,
    }
    command = ["vllm", "serve", deployment.target]
    if deployment.target_revision:
        command += ["--revision", deployment.target_revision]
    if deployment.tensor_parallel > 1:
        command += ["--tensor-parallel-size", str(deployment.tensor_parallel)]
    command += as_arguments(deployment.flags)
    return [*command, "--speculative-config", json.dumps(settings, ensure_ascii=False)]


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.drafts,
    command=_command,
    shards=True,
)
