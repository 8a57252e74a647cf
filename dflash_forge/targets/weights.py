"""A target's weights under transformers' own names, decoded from any format as they are needed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning
from dflash_forge.targets import skeleton
from dflash_forge.targets.formats.lora import apply_adapter
from dflash_forge.targets.formats.numbers import Plain
from dflash_forge.targets.formats.renaming import Naming
from dflash_forge.targets.formats.safetensors import gather_weights
from dflash_forge.targets.formats.weight import LayoutError, LazyWeight, Reader, Weight
from dflash_forge.targets.stored import StoredTarget, cannot_run
from dflash_forge.targets.tensors import FLOATS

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


class TargetWeights:
    """Built from headers alone, so a target that cannot be run is refused before its download."""

    def __init__(self, stored: StoredTarget) -> None:
        self.name = stored.facts.name
        self.config = skeleton.model_config(stored.config, self.name)
        self.skeleton = model = self.empty_model(torch.float32)
        paths = {module: path for path, module in model.named_modules()}
        if model.get_output_embeddings() is None:
            raise cannot_run(stored.facts, f"{type(model).__name__} names no output head")
        self.embedding = f"{paths[model.get_input_embeddings()]}.weight"
        self.head = f"{paths[model.get_output_embeddings()]}.weight"
        needed = _for_text(model, paths[model.get_decoder()], self.head)
        try:
            self.by_name = _named_weights(stored, model)
            self.findings = tuple(_account_for(self.by_name, needed, model, self.name))
        except LayoutError as cause:
            raise cannot_run(stored.facts, str(cause)) from None
        self.text_names = frozenset(needed)
        used = {self.by_name[name] for name in needed}
        self.quantized = any(weight.quantized for weight in used)
        self.nbytes = sum(part.nbytes for part in {part for each in used for part in each.parts})
        self.stored_dtype = FLOATS.get(self.by_name[self.embedding].parts[0].dtype, torch.bfloat16)
        if self.by_name[self.head] is self.by_name[self.embedding]:
            self.head = self.embedding

    def empty_model(self, dtype: torch.dtype, *, lazy_experts: bool = True) -> Any:
        return skeleton.empty_model(self.config, self.name, dtype, lazy_experts=lazy_experts)

    def sized_model(self, dtype: torch.dtype, *, packed: bool) -> Any:
        """An empty model for planning, whose every parameter has the bytes that it will hold."""
        model = self.empty_model(dtype)
        counted: set[Stored] = set()
        for name, owner, leaf in list(skeleton.slots(model)):
            weight = self.by_name.get(name)
            if name not in self.text_names and getattr(owner, leaf).is_meta:
                size = 0
            elif weight and packed and weight.quantized:
                size = sum(part.nbytes for part in set(weight.parts) - counted)
                counted |= set(weight.parts)
            else:
                continue
            sized = torch.empty(size, dtype=torch.uint8, device="meta")
            setattr(owner, leaf, nn.Parameter(sized, requires_grad=False))
        if self.head == self.embedding:
            model.get_output_embeddings().weight = model.get_input_embeddings().weight
        return model

    def read(self, name: str, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        return self.by_name[name].read(Reader("cpu"), dtype, rows)

    @contextmanager
    def loaded(
        self, model: Any, module: nn.Module, device: torch.device | str, *, lazy: bool = False
    ) -> Iterator[None]:
        """Gives one module of an `empty_model` its weights, for the length of the block.

        With `lazy`, its matrices stay in their files. Stacked experts always do.
        """
        device = torch.device(device)
        prefix = next(path for path, each in model.named_modules() if each is module)
        places = list(skeleton.slots(module, prefix))
        before = {owner: dict(vars(owner)) for _, owner, _ in places}
        try:
            for name, owner, leaf in places:
                empty, weight = getattr(owner, leaf), self.by_name.get(name)
                # An instance attribute hides the parameter, and needs to be no tensor.
                if weight is None:
                    vars(owner)[leaf] = empty if empty.is_meta else empty.to(device)
                elif self.stays_lazy(name, lazy_matrices=lazy):
                    vars(owner)[leaf] = LazyWeight(weight, empty.dtype, device)
                else:
                    vars(owner)[leaf] = weight.read_or_map(Reader(device), empty.dtype)
            yield
        finally:
            for _, owner, leaf in places:
                vars(owner).pop(leaf, None)
                if leaf in before[owner]:
                    vars(owner)[leaf] = before[owner][leaf]

    def stays_lazy(self, name: str, *, lazy_matrices: bool) -> bool:
        dimensions = len(self.by_name[name].shape)
        is_matrix = dimensions == 2 and name.endswith(".weight")
        is_experts = dimensions == 3 and "experts" in name
        is_other_tower = name not in self.text_names and dimensions > 1
        return is_experts or is_other_tower or (is_matrix and lazy_matrices)


def _for_text(model: Any, decoder: str, head: str) -> dict[str, Tensor]:
    """The weights that text passes through: all of them, but for a wrapper's other towers."""
    weights: dict[str, Tensor] = model.state_dict()
    if model.config.get_text_config(decoder=True) is model.config:
        return weights
    inside = (decoder, head.removesuffix("weight"))
    return {name: weight for name, weight in weights.items() if name.startswith(inside)}


def _named_weights(stored: StoredTarget, model: Any) -> dict[str, Weight]:
    naming, tensors = Naming(model), stored.checkpoint.tensors.values()
    if stored.checkpoint.format == "gguf":
        from dflash_forge.targets.formats.gguf import gguf_weights

        weights = gguf_weights(tensors, model.config)
    else:
        weights = naming.renamed(gather_weights(tensors, stored.quantization))
        _refuse_bare_codes(weights, model)
    for pair in model.all_tied_weights_keys.items():
        for copy, original in (pair, pair[::-1]):
            if original in weights:
                weights.setdefault(copy, weights[original])
    if stored.facts.adapter and stored.adapter:
        changes = stored.adapter.tensors.values()
        weights = apply_adapter(weights, stored.facts.adapter, changes, naming.rename)
    weights = naming.converted(weights)
    for name, expected in model.state_dict().items():
        if name in weights:
            weights[name] = weights[name].fitted(tuple(expected.shape))
    return weights


def _account_for(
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
        findings.append(info("target-quantized", message))
    return findings


def _refuse_bare_codes(weights: Mapping[str, Weight], model: Any) -> None:
    """A loader that skips the scales of a format that it does not know computes garbage."""
    for name, weight in weights.items():
        is_matrix = len(weight.shape) > 1 and name.endswith(("weight", "_packed", "_proj"))
        is_bare = isinstance(weight, Plain) and weight.quantized
        if is_matrix and is_bare and not _unused(name, model):
            raise LayoutError(f"{name} is stored as {weight.parts[0].dtype} with no known scale")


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
