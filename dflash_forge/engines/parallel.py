"""Which tensor-parallel sizes a drafter and its target can be split into."""

from __future__ import annotations

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.facts import TargetFacts

_LARGEST = 128


def parallel_sizes(spec: ResolvedConfig, target: TargetFacts | None) -> tuple[int, ...]:
    return tuple(size for size in range(1, _LARGEST + 1) if not _obstacle(size, spec, target))


def require_parallel_size(size: int, spec: ResolvedConfig, target: TargetFacts | None) -> None:
    if obstacle := _obstacle(size, spec, target):
        raise ForgeError(
            "tensor-parallel-invalid",
            f"Tensor parallelism {size} {obstacle}.",
            f"Use one of {', '.join(map(str, parallel_sizes(spec, target)))}.",
        )


def _obstacle(size: int, spec: ResolvedConfig, target: TargetFacts | None) -> str | None:
    if size < 1:
        return "is not a number of GPUs"
    for owner, model in (("drafter", spec), ("target", target or spec)):
        heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
        if kv_heads and kv_heads % size and size % kv_heads:
            return f"neither divides the {owner}'s {kv_heads} KV heads nor is a multiple of them"
        if heads and heads % size:
            return f"does not divide the {owner}'s {heads} attention heads"
    if spec.intermediate_size % size:
        return f"does not divide the drafter's MLP size, {spec.intermediate_size}"
    return None
