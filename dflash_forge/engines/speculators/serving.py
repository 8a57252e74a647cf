"""Loading a drafter with the speculators library, which trains drafters but does not serve."""

from __future__ import annotations

from collections.abc import Iterator

from dflash_forge.config.model import FULL
from dflash_forge.core.findings import Finding, warning
from dflash_forge.engines.serving import Deployment, Serving, cannot_express

_TITLE = "speculators"
# The target is given apart, since the config names none that lies on this machine.
_LOAD = (
    "import sys; from speculators import SpeculatorModel, SpeculatorModelConfig; "
    "config = SpeculatorModelConfig.from_pretrained(sys.argv[2]); "
    "config.speculators_config.verifier.name_or_path = sys.argv[1]; "
    "print(SpeculatorModel.from_pretrained(sys.argv[2], config=config))"
)


def _objections(deployment: Deployment) -> Iterator[Finding]:
    spec = deployment.spec
    if spec.is_causal and FULL in spec.layer_types:
        yield cannot_express(_TITLE, "a causal full-attention layer")
    if len(set(spec.causal)) > 1:
        yield warning(
            "layout-misread-by-vllm",
            "speculators reads this folder rightly, but vLLM would make its full layers causal.",
            "To serve this drafter, export it for vllm.",
        )


SERVING = Serving(
    layout="speculators",
    draft_tokens=lambda deployment: deployment.drafts,
    command=lambda deployment: ["python", "-c", _LOAD, deployment.target, deployment.drafter],
    objections=_objections,
    skips_unknown_tensors=True,
)
