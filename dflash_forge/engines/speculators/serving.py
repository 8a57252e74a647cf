"""Loading a drafter with the speculators library, which trains drafters but does not serve."""

from __future__ import annotations

from collections.abc import Iterator

from dflash_forge.config.model import FULL
from dflash_forge.engines.serving import (
    Deployment,
    Requirement,
    Serving,
    cannot_express,
    own_vocabulary_ignored,
    will_ignore,
)
from dflash_forge.findings import Finding, warning

_TITLE = "speculators"
_LOAD = (
    "import sys; from speculators import SpeculatorModel; "
    "print(SpeculatorModel.from_pretrained(sys.argv[1]))"
)


def _objections(deployment: Deployment) -> Iterator[Finding]:
    spec, anatomy = deployment.spec, deployment.anatomy
    if spec.is_causal and FULL in spec.layer_types:
        yield cannot_express(_TITLE, "a causal full-attention layer")
    if len(set(spec.causal)) > 1:
        yield warning(
            "layout-misread-by-vllm",
            "speculators reads this folder rightly, but vLLM would make its full layers causal.",
            "To serve this drafter, export it for vllm.",
        )
    if deployment.mask_embedding:
        yield will_ignore(
            f"{_TITLE} does not read mask_embedding.pt, and uses the target's row for the mask.",
            "Export for vllm, sglang or llama.cpp.",
        )
    head = anatomy.has_lm_head and not anatomy.draft_vocab_size
    yield from own_vocabulary_ignored(_TITLE, embedding=anatomy.has_embedding, head=head)


SERVING = Serving(
    layout="speculators",
    draft_tokens=lambda deployment: deployment.spec.drafts_per_step,
    command=lambda deployment: ["python", "-c", _LOAD, deployment.drafter],
    minimum=lambda deployment: Requirement("0.9.0", "the release whose loader was run"),
    objections=_objections,
    skips_unknown_tensors=True,
)
