"""A target's weights under transformers' own names, decoded from any format as they are needed."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.utils import logging

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning
from dflash_forge.targets.formats.experts import stack_experts
from dflash_forge.targets.formats.lora import apply_adapter
from dflash_forge.targets.formats.renaming import Naming
from dflash_forge.targets.formats.safetensors import gather_weights
from dflash_forge.targets.formats.weight import LayoutError, LazyWeight, Plain, Weight
from dflash_forge.targets.quantization import QUANTIZATION_KEYS
from dflash_forge.targets.stored import StoredTarget, cannot_run
from dflash_forge.targets.tensors import FLOATS, Reader

_ACTIVATION_SCALE = re.compile(
    r"[._]((input|output|activation)_(global_)?(scale|zero_point)|[qkv]_(scale|zero_point))$"
    r"|\.(kv_scale|prob_scale|[kv]_bias)$"
)
# Other towers and heads, and buffers that older releases of transformers saved.
_NOT_FOR_TEXT = re.compile(
    r"(^|\.)(mtp\w*|nextn|visual|(embed_)?(vision|audio)\w*|multi_modal_projector|mm_projector)\."
    r"|\.(inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias)$"
)
_SAMPLED = 1024  # values of a weight. Stored traces hold digests of these, so it cannot change.
_OF_EXPERTS = re.compile(r"(?<=\.experts)\.([0-9]+\.|\w+_proj).*")
_LAYER = re.compile(r"(?:^|\.)layers\.([0-9]+)\.")


class TargetWeights:
    """Built from headers alone, so a target that cannot be run is refused before its download."""

    embedding: str
    head: str

    def __init__(self, stored: StoredTarget) -> None:
        self.name = stored.facts.name
        self.config = _model_config(stored.config, self.name)
        self.skeleton = model = self.empty_model(torch.float32)
        if model.get_output_embeddings() is None:
            raise cannot_run(stored.facts, f"{type(model).__name__} names no output head")
        self._find_names()
        try:
            self.by_name = _named_weights(stored, model)
            self.findings = tuple(_account_for(self.by_name, self.for_text, model, self.name))
        except LayoutError as cause:
            raise cannot_run(stored.facts, str(cause)) from None
        except re.error as cause:
            raise cannot_run(stored.facts, f"its config has an invalid pattern ({cause})") from None
        used = {self.by_name[name] for name in self.for_text}
        self.adapted = stored.adapter is not None
        self.quantized = any(weight.quantized for weight in used)
        self.nbytes = sum(part.nbytes for part in {part for each in used for part in each.parts})
        self.stored_dtype = FLOATS.get(self.by_name[self.embedding].parts[0].dtype, torch.bfloat16)
        if self.by_name[self.head] is self.by_name[self.embedding]:
            self.head = self.embedding

    def _find_names(self) -> None:
        """Text passes through all the weights, but for a wrapper's other towers."""
        model = self.skeleton
        paths = {module: path for path, module in model.named_modules()}
        self.embedding = f"{paths[model.get_input_embeddings()]}.weight"
        self.head = f"{paths[model.get_output_embeddings()]}.weight"
        is_text = model.config.get_text_config(decoder=True) is model.config
        inside = "" if is_text else (paths[model.get_decoder()], self.head.removesuffix("weight"))
        named = model.state_dict(keep_vars=True).items()
        self.for_text: dict[str, Tensor] = {name: x for name, x in named if name.startswith(inside)}

    @cached_property
    def sampled(self) -> list[Tensor]:
        """The start of each vector, and of the middle row or expert of any other weight."""
        rows = {
            name: torch.tensor([len(each) // 2]) if each.ndim > 1 else None
            for name, each in self.for_text.items()
            if each.ndim
        }
        return [self.read(x, torch.float32, rows[x]).flatten()[:_SAMPLED].clone() for x in rows]

    def empty_model(self, dtype: torch.dtype, *, lazy_experts: bool = True) -> Any:
        """Weights are on the meta device. What the model computes itself, such as RoPE, is real."""
        is_text = type(self.config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
        auto: Any = hf.AutoModelForCausalLM if is_text else hf.AutoModelForImageTextToText
        # The eager code looks up one expert at a time, and so decodes only those that are picked.
        options = {"experts_implementation": "eager"} if lazy_experts else {}
        with _explained(self.name):
            with torch.device("meta"):
                config = deepcopy(self.config)
                model = auto.from_config(config, dtype=dtype, trust_remote_code=False, **options)
            for path, buffer in list(model.named_non_persistent_buffers()):
                owner, _, leaf = path.rpartition(".")
                setattr(model.get_submodule(owner), leaf, torch.empty_like(buffer, device="cpu"))
            model.initialize_weights()  # which fills those buffers
        for pattern, kept in model._get_dtype_plan(dtype).items():
            for path, tensor in model.state_dict(keep_vars=True).items():
                if re.search(pattern.replace("*", ".*"), path):
                    tensor.data = tensor.data.to(kept)
        return model.eval().requires_grad_(False)

    def sized_model(self, dtype: torch.dtype, *, packed: bool) -> Any:
        """An empty model for planning, whose every parameter has the bytes that it will hold."""
        model = self.empty_model(dtype)
        counted: set[Stored] = set()
        for name, owner, leaf in list(slots(model)):
            weight = self.by_name.get(name)
            if name not in self.for_text and getattr(owner, leaf).is_meta:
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
        with ExitStack() as stack:
            for name, owner, leaf in list(slots(module, prefix)):
                empty, weight = getattr(owner, leaf), self.by_name.get(name)
                if weight is None:
                    value = empty if empty.is_meta else empty.to(device)
                elif self.stays_lazy(name, lazy_matrices=lazy):
                    value = LazyWeight(weight, empty.dtype, device)
                else:
                    value = weight.read_or_map(Reader(device), empty.dtype)
                stack.enter_context(overriding(owner, **{leaf: value}))
            yield

    def stays_lazy(self, name: str, *, lazy_matrices: bool) -> bool:
        dimensions = len(self.by_name[name].shape)
        is_matrix = dimensions == 2 and name.endswith(".weight")
        is_experts = dimensions == 3 and "experts" in name
        is_other_tower = name not in self.for_text and dimensions > 1
        return is_experts or is_other_tower or (is_matrix and lazy_matrices)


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
    weights = stack_experts(naming.converted(weights), model)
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
        owners = {other.rpartition(".")[0] + ".weight", _OF_EXPERTS.sub(".down_proj", other)}
        if owners & needed.keys() and not other.endswith(".bias"):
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


def _model_config(stated: dict[str, Any], name: str) -> Any:
    """Without its quantization: weights are decoded before the model's code sees them."""
    if stated.get("model_type") == "kimi_k2":  # as engines do, and transformers inside Kimi K2.5
        stated = stated | {"model_type": "deepseek_v3"}
    with _explained(name), tempfile.TemporaryDirectory() as folder:
        if stated.get("model_type") not in hf.CONFIG_MAPPING:
            raise ValueError(f"it does not know the model_type {stated.get('model_type')}")
        # Only a config that is read from a file gets transformers' fixes for older spellings.
        Path(folder, "config.json").write_text(json.dumps(_unquantized(stated)))
        return hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def slots(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, str]]:
    """Each parameter and buffer: its full name, the module that owns it, and its name there."""
    for path, owner in module.named_modules(prefix=prefix):
        for leaf, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                yield f"{path}.{leaf}".lstrip("."), owner, leaf


@contextmanager
def overriding(owner: object, /, **values: Any) -> Iterator[None]:
    """Instance attributes for the length of the block. They hide a method or a parameter."""
    held = vars(owner)
    before = {key: held[key] for key in values if key in held}
    held.update(values)
    try:
        yield
    finally:
        for key in values.keys() - before.keys():
            held.pop(key, None)
        held.update(before)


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
