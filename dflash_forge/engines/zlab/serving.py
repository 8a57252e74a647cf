"""Running a drafter with z-lab's `dflash` package."""

from __future__ import annotations

from collections.abc import Iterator

from dflash_forge.core.findings import Finding
from dflash_forge.engines.serving import Deployment, Serving, cannot_express

_TITLE = "z-lab's loader"


def _command(deployment: Deployment) -> list[str]:
    return [
        *("dflash", "generate", "transformers", "--model", deployment.target),
        *("--draft", deployment.drafter, "--block-size", str(deployment.drafts + 1)),
        "Write a Python function that reverses a string.",
    ]


def _objections(deployment: Deployment) -> Iterator[Finding]:
    if deployment.spec.sample_from_anchor:
        yield cannot_express(_TITLE, "sample_from_anchor")


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.drafts + 1,
    command=_command,
    objections=_objections,
    skips_unknown_tensors=True,
)
