"""A transformers model that the caller has loaded: its facts, and its table of tensors."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.state import as_bytes, dtype_name
from dflash_forge.checkpoint.table import Checkpoint, Tensor, by_normal_name
from dflash_forge.core import hub
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.config import DRAFTER_NAME, identify, is_drafter, read_target_config
from dflash_forge.targets.facts import UNNAMED, TargetFacts
from dflash_forge.targets.folder import CONFIG, Folder
from dflash_forge.targets.quantization import stated_quantization
from dflash_forge.targets.tokens import with_tokens

_FLOATS = ("torch.float32", "torch.bfloat16", "torch.float16", "torch.float64")
_LOAD = "Pass the model as AutoModelForCausalLM loads it"


def facts_of(given: Any) -> TargetFacts:
    """`given` may be wrapped, as by torch.compile, DDP or PEFT."""
    model = _unwrapped(given)
    kind, config = type(model).__name__, config_of(model)
    name, folder, hub_id = UNNAMED, None, None
    with suppress(ForgeError):  # it was built from a config, or its folder is gone
        if isinstance(place := hub.locate(model.name_or_path), Path):
            name, folder = str(place.absolute()), place
            hub_id = identify(place / CONFIG, Folder(place).read_config(CONFIG) or {})
        else:
            name, hub_id = str(place), place.id
            revision = getattr(model.config, "_commit_hash", None)
            folder = hub.cached_snapshot(replace(place, revision=revision))
    facts = read_target_config(config, f"The config of {kind}", name, "loaded")
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    if not is_causal or model.get_output_embeddings() is None:
        raise _refusal(model, "is no causal model with an output head", _LOAD)
    facts = replace(facts, architectures=facts.architectures or (kind,), hub_id=hub_id)

    def read(file: str) -> bytes | None:
        if file == "generation_config.json":
            return str(model.generation_config.to_json_string()).encode()
        return Folder(folder).read(file) if folder else None

    facts = with_tokens(facts, read)
    return replace(stated_quantization(config, None).added_to(facts), model=model, folder=folder)


def config_of(model: Any) -> dict[str, Any]:
    return dict(json.loads(model.config.to_json_string(use_diff=False)))


def values_of(model: Any, name: str, tensor: Any) -> Any:
    owner, _, leaf = name.rpartition(".")
    if tensor.is_meta:
        return offloader(model.get_submodule(owner)).weights_map[leaf]
    return tensor.detach()


def offloader(module: Any) -> Any:
    """The hook of accelerate's that holds this module's weights, if there is one."""
    hook = getattr(module, "_hf_hook", None)
    return next((x for x in getattr(hook, "hooks", [hook]) if getattr(x, "offload", False)), None)


def checkpoint_of(facts: TargetFacts) -> Checkpoint:
    """Its plain floating-point tensors, and tied ones once, as they would be saved."""
    _require_values(facts.model)

    def gather(name: str, tensor: Any, span: slice) -> Any:
        return as_bytes(values_of(facts.model, name, tensor), span)

    tensors = {}
    for name, each in facts.model.state_dict(keep_vars=True).items():
        if is_plain(each) and id(each) not in tensors:
            dtype, read = dtype_name(each.dtype, name, facts.name), partial(gather, name, each)
            tensors[id(each)] = Tensor(name, dtype, tuple(each.shape), None, 0, each.nbytes, read)
    table = by_normal_name([*tensors.values()], facts.name)
    return Checkpoint(facts.name, "memory", table, sum(each.nbytes for each in table.values()))


def is_plain(tensor: Any) -> bool:
    """Quantizers hold codes in other types, or in subclasses that only pose as floats."""
    return type(tensor).__name__ in ("Parameter", "Tensor") and str(tensor.dtype) in _FLOATS


def _unwrapped(model: Any) -> Any:
    if DRAFTER_NAME.search(kind := type(model).__name__):
        raise is_drafter(f"{kind} is a drafter, not a target.")
    if hasattr(type(model), "can_generate"):  # on the class, as wrappers pass attributes on
        return model
    inside = list(model.children()) if hasattr(model, "children") else []
    if len(inside) != 1:
        raise _refusal(model, "is not a transformers model", _LOAD)
    return _unwrapped(inside[0])


def _require_values(model: Any) -> None:
    if hasattr(model, "ct_decompress_hook"):  # compressed-tensors'
        raise _refusal(model, "would be decompressed for good by its first pass", "Run it once")
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        marks = "_is_fsdp_managed_module", "device_mesh", "ds_id"  # FSDP, DTensor, ZeRO-3
        if any(hasattr(each, mark) for each in (module, *own) for mark in marks):
            raise _refusal(model, "is sharded over processes", "Load a whole copy in this one")
        if any(each.is_meta for each in own) and not offloader(module):
            raise _refusal(model, "has weights on the meta device", "Load them first")


def _refusal(model: Any, fault: str, fix: str) -> ForgeError:
    message = f"The target ({type(model).__name__}) {fault}."
    return ForgeError("target-unsupported", message, f"{fix}, or pass its path or hub id.")
