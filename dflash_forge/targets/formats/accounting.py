"""The check that a target's tensors and its model's weights account for each other."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning
from dflash_forge.targets.formats.numbers import Plain
from dflash_forge.targets.formats.weight import LayoutError, Weight

_ACTIVATION_SCALE = re.compile(
    r"[._]((input|output|activation)_(global_)?(scale|zero_point)|[qkv]_(scale|zero_point))$"
    r"|\.(kv_scale|prob_scale|[kv]_bias)$"
)
# Other towers and heads, and buffers that older releases of transformers saved.
_NOT_FOR_TEXT = re.compile(
    r"(^|\.)(mtp\w*|nextn|visual|(embed_)?(vision|audio)\w*|multi_modal_projector|mm_projector)\."
    r"|\.(inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias)$"
)
_LAYER = re.compile(r"(?:^|\.)layers\.([0-9]+)\.")


def account_for(
    weights: Mapping[str, Weight], needed: Mapping[str, Tensor], model: Any, name: str
) -> list[Finding]:
    """`needed` is what text passes through. Raises where the model would compute something else."""
    _require_all(weights, needed, name)
    others = sorted(weights.keys() - model.state_dict().keys() - dict(model.named_buffers()).keys())
    scales = {other for other in others if _ACTIVATION_SCALE.search(other)}
    unexplained = [other for other in others if other not in scales and not _unused(other, model)]
    for other in unexplained:
        module = other.rpartition(".")[0]
        if f"{module}.weight" in needed and not other.endswith(".bias"):
            raise LayoutError(f"{other} belongs to a weight, and what it means is not known here")
    findings = []
    if unexplained:
        findings.append(
            warning(
                "target-tensor-unused",
                f"{name} holds tensors that transformers' {type(model).__name__} has no place "
                f"for: {listed(unexplained, 3)}. It runs without them.",
                "If your server uses them, its acceptance may differ: check with "
                "`dflash-forge probe`. Otherwise check that config.json belongs to these weights.",
            )
        )
    if scales:
        message = (
            f"{name} also quantizes activations or its cache in a server; here they stay wide."
        )
        findings.append(info("target-activations-wide", message))
    return findings


def refuse_bare_codes(weights: Mapping[str, Weight], model: Any) -> None:
    """A loader that skips the scales of a format that it does not know computes garbage."""
    for name, weight in weights.items():
        is_matrix = len(weight.shape) > 1 and name.endswith(("weight", "_packed", "_proj"))
        if (
            is_matrix
            and isinstance(weight, Plain)
            and weight.quantized
            and not _unused(name, model)
        ):
            raise LayoutError(f"{name} is stored as {weight.stored.dtype} with no known scale")


def _require_all(weights: Mapping[str, Weight], needed: Mapping[str, Tensor], name: str) -> None:
    if missing := sorted(needed.keys() - weights.keys()):
        raise ForgeError(
            "tensor-missing",
            f"{name} lacks {len(missing)} tensor(s), such as {missing[0]}, "
            "which transformers would fill with random values.",
            "Download the target again in full.",
        )
    for key, expected in needed.items():
        if weights[key].shape != expected.shape:
            raise ForgeError(
                "target-unsupported",
                f"In {name}, {key} is {list(weights[key].shape)}, "
                f"but its config makes it {list(expected.shape)}.",
                "Download the config and the weights again, from one revision.",
            )


def _unused(name: str, model: Any) -> bool:
    """Some families store their multi-token prediction head as layers past the last."""
    config, layer = model.config.get_text_config(decoder=True), _LAYER.search(name)
    has_head = getattr(config, "num_nextn_predict_layers", 0)
    if has_head and layer and int(layer[1]) >= config.num_hidden_layers:
        return True
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    return any(re.search(pattern, name) for pattern in (_NOT_FOR_TEXT, *ignored))
