"""A target as transformers' own class, with no weights in it."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils import logging

from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.quantization import QUANTIZATION_KEYS


def model_config(stated: dict[str, Any], name: str) -> Any:
    """Without its quantization: weights are decoded before the model's code sees them."""
    with _explained(name), tempfile.TemporaryDirectory() as folder:
        if stated.get("model_type") not in CONFIG_MAPPING:
            raise ValueError(f"it does not know the model_type {stated.get('model_type')}")
        # Only a config that is read from a file gets transformers' fixes for older spellings.
        Path(folder, "config.json").write_text(json.dumps(_unquantized(stated)))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def empty_model(config: Any, name: str, dtype: torch.dtype, *, lazy_experts: bool = True) -> Any:
    """Weights are on the meta device. What the model computes itself, such as RoPE, is real."""
    is_text = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    auto = AutoModelForCausalLM if is_text else AutoModelForImageTextToText
    # The eager code looks up one expert at a time, and so never decodes those that are not picked.
    options = {"experts_implementation": "eager"} if lazy_experts else {}
    with _explained(name):
        with torch.device("meta"):
            model = auto.from_config(
                deepcopy(config), dtype=dtype, trust_remote_code=False, **options
            )
        for path, buffer in list(model.named_non_persistent_buffers()):
            owner, _, leaf = path.rpartition(".")
            setattr(model.get_submodule(owner), leaf, torch.empty_like(buffer, device="cpu"))
        model.initialize_weights()  # which fills those buffers
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for path, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), path):
                tensor.data = tensor.data.to(kept)
    return model.eval().requires_grad_(False)


def slots(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, str]]:
    """Each parameter and buffer: its full name, the module that owns it, and its name there."""
    for path, owner in module.named_modules(prefix=prefix):
        for leaf, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                yield f"{path}.{leaf}".lstrip("."), owner, leaf


def _unquantized(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in QUANTIZATION_KEYS
    }


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except Exception as failure:  # transformers has no one type for a model it cannot build
        cause = " ".join(str(failure).split())[:300].rstrip(".")
        raise ForgeError(
            "target-unsupported",
            f"transformers cannot load {name}: {cause}.",
            "Upgrade transformers, or install what it asks for. A repo's own code is never run.",
        ) from failure


def decoder_of(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    config = model.config.get_text_config(decoder=True)
    # LongCat's num_hidden_layers counts the two attention blocks of each layer.
    depth = getattr(config, "num_layers", None) or config.num_hidden_layers
    for module in model.get_decoder().modules():
        for child in module.children():
            if isinstance(child, nn.ModuleList) and len(child) == depth:
                return module, child
    raise ForgeError(
        "target-unsupported",
        f"The {depth} layers of {type(model).__name__} cannot be found, so none can be tapped.",
        "Measure this pair in its serving engine, with `dflash-forge probe`.",
    )


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Callers raise what matters in those logs as errors."""

    def bar(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return factory(*args, **{**kwargs, "disable": True})

    verbosity, hook = logging.get_verbosity(), logging.set_tqdm_hook(bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
