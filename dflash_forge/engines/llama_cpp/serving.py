"""Serving with llama.cpp, as src/models/dflash.cpp and tools/server read a drafter."""

from __future__ import annotations

from collections.abc import Iterator

from dflash_forge.core.findings import Finding
from dflash_forge.engines.serving import Deployment, Serving, cannot_express, will_ignore

_TITLE = "llama.cpp"
_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "swigluoai")
_SCALING_READ = ("rope_type", "factor", "original_max_position_embeddings")
# A GGUF file may hold these, but a drafter's are never read, and it runs with the values here.
_SCALING_FIXED = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def _command(deployment: Deployment) -> list[str]:
    return [
        *("llama-server", "-m", deployment.target, "-md", deployment.drafter),
        *("--spec-type", deployment.method or "draft-dflash"),
        *("--spec-draft-n-max", str(deployment.drafts)),
        "--metrics",
    ]


def _objections(deployment: Deployment) -> Iterator[Finding]:
    spec, anatomy = deployment.spec, deployment.anatomy
    scaling = spec.rope_scaling or {}
    if anatomy.quantization:
        yield cannot_express(_TITLE, f"{anatomy.quantization} weights (use the unquantized ones)")
    if spec.sample_from_anchor and not spec.variant_keys.anchor_keys:
        yield cannot_express(_TITLE, "sample_from_anchor without a Markov head")
    if spec.hidden_act not in _ACTIVATIONS:
        yield cannot_express(_TITLE, f"the activation {spec.hidden_act}")
    if scaling.get("rope_type") not in (None, "linear", "yarn"):
        yield cannot_express(_TITLE, f"{scaling['rope_type']} RoPE scaling in a drafter")
    if (top_k := spec.get("selector_top_k")) and top_k * (top_k + 1) > spec.hidden_size:
        yield cannot_express(_TITLE, f"selector_top_k {top_k} at hidden size {spec.hidden_size}")
    unread = [
        name
        for name, value in scaling.items()
        if name not in _SCALING_READ and value != _SCALING_FIXED.get(name)
    ]
    if unread:
        yield will_ignore(
            f"llama.cpp does not read these RoPE settings of a drafter: {', '.join(unread)}.",
            "Measure the effect with `dflash-forge probe`.",
        )
    if len(set(spec.causal)) > 1:
        yield will_ignore(
            "This drafter's sliding layers are causal and its full layers are not, but llama.cpp "
            "has one causality for all layers. Every layer will run as not causal.",
            "Measure the cost with `dflash-forge probe`, or serve with vllm or sglang.",
        )


SERVING = Serving(
    layout="gguf",
    draft_tokens=lambda deployment: deployment.drafts,
    command=_command,
    objections=_objections,
)
