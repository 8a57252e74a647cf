"""The target's model in memory, run through transformers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import DynamicCache

from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.formats.weight import LazyWeight, Weight
from dflash_forge.targets.machine import without_cudnn_attention
from dflash_forge.targets.tensors import Reader
from dflash_forge.targets.weights import TargetWeights, decoder_of, slots

PREFILL_POSITIONS = 2048  # per pass, over the whole batch


class TargetModel:
    """Any of transformers' causal models, in evaluation mode. It is not changed."""

    def __init__(self, model: Any, device: torch.device | str = "cpu") -> None:
        self.model = model
        self.device = torch.device(device)  # where tokens come from, and logits and taps go
        self.hidden_size: int = model.config.get_text_config(decoder=True).hidden_size
        self.decoder, self.layers = decoder_of(model)
        self.depth = len(self.layers)
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        embedding = model.get_input_embeddings().weight
        self._entry = self.device if embedding.is_meta else embedding.device
        self.passes = 0
        self.findings: list[Finding] = []  # from the check after loading

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self.model.config)

    def forward(
        self,
        tokens: Tensor,
        cache: DynamicCache,
        start: int,
        keep: int = 1,
        padding: Tensor | None = None,
    ) -> Tensor:
        """Logits of the last `keep` of `tokens` [batch, count], which begin at `start`.

        `padding` [batch] counts the places on the left of each row that hold no token.
        """
        self.passes += 1
        places = torch.arange(start + tokens.shape[1], device=self._entry).expand(len(tokens), -1)
        inputs: dict[str, Any] = {self._cache_name: cache}
        if padding is not None:
            places = places - padding.to(self._entry)[:, None]
            inputs["attention_mask"], places = places >= 0, places.clamp(min=0)
        # Given a slice of several rows, torch would copy the head for each: 26 GB at 1.7B.
        head = self.model.get_output_embeddings()
        compacted = head.register_forward_pre_hook(lambda _, args: args[0].contiguous())
        with compacted, without_cudnn_attention():
            output = self.model(
                input_ids=tokens.to(self._entry),
                position_ids=places[:, start:],
                use_cache=True,
                logits_to_keep=keep,
                **inputs,
            )
        logits: Tensor = output.logits[:, -keep:].to(self.device)
        return logits

    def prefill(
        self, tokens: Tensor, cache: DynamicCache, start: int = 0, padding: Tensor | None = None
    ) -> Tensor:
        """Logits [batch, vocabulary] for what follows. In pieces, to bound the activations."""
        for piece in tokens.split(max(PREFILL_POSITIONS // len(tokens), 2), dim=1):
            logits = self.forward(piece, cache, start, padding=padding)
            start += piece.shape[1]
        if logits.amax().isnan():
            raise not_finite("The target's logits are NaN", self.model.dtype)
        return logits[:, 0]

    @contextmanager
    def capture(self, layers: Iterable[int], take: Callable[[int, Tensor], None]) -> Iterator[None]:
        """Pass these layers' outputs [batch, count, hidden] to `take`. No other one is kept."""

        def hook(layer: int, module: nn.Module, inputs: Any, output: Any) -> None:
            take(layer, states_of(output, self.hidden_size))

        def every_position(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            """Gemma 4 E2B would run its last layers only where logits are wanted."""
            return args, {name: value for name, value in kwargs.items() if name != "logits_to_keep"}

        with ExitStack() as hooks:
            hooks.enter_context(
                self.decoder.register_forward_pre_hook(every_position, with_kwargs=True)
            )
            for layer in set(layers):
                module = self.decoder if layer == NORMED else self.layers[layer]
                hooks.enter_context(module.register_forward_hook(partial(hook, layer)))
            yield

    def tables(self) -> tuple[Tensor, Tensor] | None:
        """The embedding and the output head, unless they are offloaded or quantized."""
        pair = self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight
        usable = all(isinstance(weight, Tensor) and not weight.is_meta for weight in pair)
        return pair if usable else None


def states_of(output: Any, hidden_size: int) -> Tensor:
    """[batch, count, hidden], from what a layer or the decoder returns."""
    states: Tensor = output if isinstance(output, Tensor) else output[0]
    if states.shape[2:] != (hidden_size,):
        raise ForgeError(
            "target-unsupported",
            "The target's layers pass on several states for each token, "
            "and its engine decides how a drafter sees them.",
            "Let vLLM compute the states, with `dflash-forge trace --states`, "
            "or measure the running pair with `dflash-forge probe`.",
        )
    return states


def is_finite(states: Tensor) -> bool:
    return not states.numel() or all(map(torch.isfinite, states.aminmax()))


def not_finite(what: str, dtype: torch.dtype) -> ForgeError:
    fix = "Try --dtype bfloat16 or float32; if that does not help, its weights are damaged."
    return ForgeError("target-not-finite", f"{what} in {str(dtype).removeprefix('torch.')}.", fix)


def load_model(
    weights: TargetWeights,
    dtype: torch.dtype,
    home: torch.device,
    device_map: Mapping[str, int | str],
    *,
    packed: bool = False,
    progress: Progress = silent,
) -> Any:
    """Offloaded modules compute on `home`; those on "disk" read the target's own files.

    With `packed`, quantized weights keep their stored size and are decoded at each use.
    """
    places = {path: _Place(where, home) for path, where in device_map.items()}
    offloads = any(place.offloaded for place in places.values())
    model = weights.empty_model(dtype, lazy_experts=offloads or (packed and weights.quantized))
    everything = list(slots(model))
    made: dict[tuple[Weight, torch.dtype, object], Tensor | LazyWeight] = {}  # tied ones, once
    for done, (name, owner, leaf) in enumerate(everything):
        progress("Loading the target", done, len(everything))
        inside = [path for path in places if not path or f"{name}.".startswith(f"{path}.")]
        place = places[max(inside, key=len)] if inside else _Place(home, home)
        empty, weight = getattr(owner, leaf), weights.by_name.get(name)
        if weight is None:
            _install(owner, leaf, empty if empty.is_meta else empty.to(place.computes_on))
            continue
        key = (weight, empty.dtype, (place.holds, place.computes_on))
        if key not in made:
            can_wait = weights.stays_lazy(name, lazy_matrices=True)
            if can_wait and name not in weights.for_text:
                made[key] = LazyWeight(weight, empty.dtype, place.computes_on)
            elif can_wait and (place.offloaded or (packed and weight.quantized)):
                made[key] = place.lazy(weight, empty.dtype)
            else:
                made[key] = weight.read(Reader(place.computes_on), empty.dtype)
        _install(owner, leaf, made[key])
    if len({place.computes_on for place in places.values()}) > 1:
        for path, module in model.named_modules():
            if path in places:
                move = partial(_move_inputs, device=places[path].computes_on)
                module.register_forward_pre_hook(move, with_kwargs=True)
    model.hf_device_map = dict(device_map)
    return model


class _Place:
    def __init__(self, where: int | str | torch.device, home: torch.device) -> None:
        self.holds = None  # "disk"
        if where != "disk":
            self.holds = torch.device(f"cuda:{where}" if isinstance(where, int) else where)
        self.offloaded = self.holds is None or self.holds.type != home.type
        self.computes_on = self.holds if self.holds and not self.offloaded else home
        self._held: dict[Any, Tensor] = {}

    def lazy(self, weight: Weight, dtype: torch.dtype) -> LazyWeight:
        if self.holds is None:
            return LazyWeight(weight, dtype, self.computes_on)
        for part in set(weight.parts) - self._held.keys():
            self._held[part] = Reader("cpu").in_place(part).to(self.holds, copy=True)
        held = {part: self._held[part] for part in weight.parts}
        return LazyWeight(weight, dtype, self.computes_on, held)


def _install(owner: nn.Module, leaf: str, value: Tensor | LazyWeight) -> None:
    if isinstance(value, LazyWeight):
        delattr(owner, leaf)
    elif leaf in owner._parameters:
        value = nn.Parameter(value, requires_grad=False)
    setattr(owner, leaf, value)


def _move_inputs(module: nn.Module, args: Any, kwargs: Any, device: torch.device) -> Any:
    """A cache is no tensor and stays as it is: each layer keeps its own part on its own device."""
    return send_to_device(args, device), send_to_device(kwargs, device)
