"""Running a drafter with z-lab's `dflash` package."""

from __future__ import annotations

from collections.abc import Iterator

from dflash_forge.engines.serving import (
    Deployment,
    Requirement,
    Serving,
    cannot_express,
    own_vocabulary_ignored,
    will_ignore,
)
from dflash_forge.findings import Finding

_TITLE = "z-lab's loader"


def _command(deployment: Deployment) -> list[str]:
    return [
        *("dflash", "generate", "transformers", "--model", deployment.target),
        *("--draft", deployment.drafter, "--block-size", str(deployment.spec.block_size)),
        "Write a Python function that reverses a string.",
    ]


def _objections(deployment: Deployment) -> Iterator[Finding]:
    anatomy = deployment.anatomy
    if anatomy.draft_vocab_size:
        # The layout can hold the tensors, so the folder is still of use to vLLM and to convert.
        yield will_ignore(
            f"{_TITLE} has no reduced draft vocabulary, and drafts with the target's whole head.",
            "Serve the folder with vLLM, which reads d2t.",
        )
    if deployment.spec.sample_from_anchor:
        yield cannot_express(_TITLE, "sample_from_anchor")
    if deployment.mask_embedding:
        yield will_ignore(
            f"{_TITLE} does not read mask_embedding.pt, and uses the target's row for the mask.",
            "Export for vllm, sglang or llama.cpp.",
        )
    head = anatomy.has_lm_head and not anatomy.draft_vocab_size
    yield from own_vocabulary_ignored(_TITLE, embedding=anatomy.has_embedding, head=head)


SERVING = Serving(
    layout="z-lab",
    draft_tokens=lambda deployment: deployment.spec.block_size,
    command=_command,
    minimum=lambda deployment: Requirement("0.1.0", "the release whose loader was run"),
    objections=_objections,
    skips_unknown_tensors=True,
)
