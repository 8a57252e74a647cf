"""EAGLE-3: one layer that drafts a token at a time, in SpecForge's layout or speculators'."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.kinds import IDS
from dflash_forge.config.model import StatedConfig, resolve
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.drafters.drafter import ConfigFile
from dflash_forge.drafters.variant import USUAL_STEPS, Prepared
from dflash_forge.targets.facts import TargetFacts

_TAPS = "eagle_aux_hidden_state_layer_ids"
# What LlamaConfig gives a config that is silent.
_DEFAULTS = {"rope_theta": 10_000.0, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}


def prepare(checkpoint: Checkpoint, file: ConfigFile, target: TargetFacts) -> Prepared:
    tensors = {
        name.replace("midlayer.", "layers.0."): tensor
        for name, tensor in checkpoint.tensors.items()
        if not name.startswith("verifier_") and not name.endswith("inv_freq")
    }
    config, stated = file.raw, file.stated
    _require_plain(stated, file.origin, target)
    taps, findings = _taps(stated, file.origin, target)
    is_speculators = dialect_of(config) == "speculators"
    switches = {
        "norm_before_residual": bool(config.get("norm_before_residual", is_speculators)),
        "norm_output": bool(config.get("norm_output")),
        "norm_before_fc": "input_norm.weight" in tensors,
        "fc_norm": "fc_norm.0.weight" in tensors,
        "head_norms": "layers.0.self_attn.q_norm.weight" in tensors,
        "output_bias": "layers.0.self_attn.o_proj.bias" in tensors,
    }
    heads = stated.num_attention_heads or 1
    stated = stated.replace(
        variant="eagle3",
        head_dim=stated.head_dim or target.hidden_size // heads,
        num_key_value_heads=stated.num_key_value_heads or heads,
        attention_bias="layers.0.self_attn.q_proj.bias" in tensors,
        target_layer_ids=taps,
        block_size=_drafts(config) + 1,
        vocab_size=target.vocab_size,
        extras=switches,
    )
    resolved = resolve(stated, target=target, defaults=_DEFAULTS)
    return replace(checkpoint, tensors=tensors), resolved, findings


def _require_plain(stated: StatedConfig, origin: str, target: TargetFacts) -> None:
    if (stated.target_hidden_size or stated.hidden_size) != target.hidden_size:
        message = f"{origin} is not for the hidden size of {target.name}, {target.hidden_size}."
        fix = "Pass the model that it was trained for as --target."
        raise ForgeError("target-mismatch", message, fix)
    if stated.num_hidden_layers != 1 or stated.slides or stated.hidden_size != target.hidden_size:
        raise ForgeError(
            "variant-unsupported",
            f"{origin} is not one full-attention layer of its target's width.",
            "Serve it, and measure the server with `dflash-forge probe`.",
        )


def _taps(
    stated: StatedConfig, origin: str, target: TargetFacts
) -> tuple[tuple[int, ...], tuple[Finding, ...]]:
    depth = target.num_hidden_layers
    taps = stated.target_layer_ids
    findings: tuple[Finding, ...] = ()
    match stated.extras.get("eagle_config"):
        case {"eagle_aux_hidden_state_layer_ids": [_, *_] as nested} if taps is None:
            taps = IDS.read(nested, _TAPS, origin)  # SGLang's place, where layers count from zero
    if taps is None:
        taps = (1, depth // 2 - 1, depth - 4)
        message = f"{origin} names no taps, so those that vLLM and SGLang use were read"
        fix = f"State {_TAPS} if it was trained on others."
        findings = (warning("config-fallback", f"{message}: {list(taps)}.", fix),)
    if not all(0 <= tap < depth for tap in taps):
        message = f"{origin} taps {list(taps)}, and {target.name} has layers 0 to {depth - 1}."
        raise ForgeError("config-value-invalid", message, "Check --target.")
    return taps, findings


def _drafts(config: dict[str, Any]) -> int:
    match config:
        case {
            "speculators_config": {"proposal_methods": [{"speculative_tokens": int(count)}, *_]}
        } if 0 < count <= 64:
            return count
    return USUAL_STEPS
