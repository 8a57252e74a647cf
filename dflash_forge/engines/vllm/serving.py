"""Serving with vLLM. Each version bound was checked in the released wheels around it."""

from __future__ import annotations

import json

from dflash_forge.engines.serving import (
    Deployment,
    Requirement,
    Serving,
    latest_of,
)
from dflash_forge.engines.vllm.config import VARIANTS
from dflash_forge.engines.vllm.server import SERVER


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


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.spec.drafts_per_step,
    command=_command,
    minimum=_minimum,
    shards=True,
    server=SERVER,
)
