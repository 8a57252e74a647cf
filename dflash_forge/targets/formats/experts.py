"""Experts that a quantizer saved as linear layers, stacked as transformers' model holds them.

transformers has rules only for the layout that a family was published in.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dflash_forge.targets.formats.weight import GateAndUp, LayoutError, Transposed, Weight
from dflash_forge.targets.tensors import Reader

_STACK = re.compile(r"(.+\.experts)\.(gate_up|up|down)_proj(_bias)?")


class _Stacked(Weight):
    def __init__(self, experts: list[Weight]) -> None:
        (shape,) = {expert.shape for expert in experts}
        super().__init__((len(experts), *shape), *experts)
        self.experts = experts

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        return torch.stack([self.experts[i].read(reader, torch.float32) for i in rows.tolist()])


def stack_experts(stored: Mapping[str, Weight], model: Any) -> dict[str, Weight]:
    weights = dict(stored)
    for name, expected in model.state_dict().items():
        if name in weights or not (found := _STACK.fullmatch(name)):
            continue
        path, projection, is_bias = found.groups()
        # Some of Gemma 4's are saved under vLLM's name for the module.
        places = (f"{path}.", f"{path.removesuffix('experts')}moe.experts.")
        keys = {key.rpartition(".experts.")[2]: key for key in weights if key.startswith(places)}
        if not keys:
            continue
        module, kind = model.get_submodule(path), "bias" if is_bias else "weight"
        # Llama 4's experts do not state their layout.
        transposed = getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts")
        interleaved = not getattr(module, "is_concatenated", True)
        try:
            if (whole := keys.get(f"{projection}_proj.{kind}")) and not (transposed or interleaved):
                weight = weights.pop(whole)  # llm-compressor can stack them again, packed
            else:
                rows, *columns = expected.shape[:0:-1] if transposed else expected.shape[1:]
                halves, shape = [], (rows // len(projection.split("_")), *columns)
                for half in projection.split("_"):
                    own = (keys[f"{i}.{half}_proj.{kind}"] for i in range(len(expected)))
                    halves.append(_Stacked([weights.pop(key).fitted(shape) for key in own]))
                weight = GateAndUp(*halves, interleaved=interleaved) if halves[1:] else halves[0]
                weight = Transposed(weight) if transposed and not is_bias else weight
            if weight.shape != expected.shape:
                raise ValueError(name)
        except (LookupError, ValueError):
            raise LayoutError(f"the parts of {name} do not fit together") from None
        weights[name] = weight
    return weights
