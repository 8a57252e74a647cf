"""One pass over a target of any size: all the text meets one layer, and then the next.

A family's own forward code does more than call its layers. It scales embeddings, builds masks and
rotations, and hands values from layer to layer. So that code is what runs here, once for each layer
and batch: the layers that are done return what was kept of the last one, and the call is left as
soon as the current layer has answered. A long text goes in pieces, with a cache of that layer, or
its masks and eager attention would grow with the square of its length.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import psutil
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from dflash_forge.core.progress import Progress, silent
from dflash_forge.targets.batches import Batch, batches_of
from dflash_forge.targets.cpu import spare_threads
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.machine import without_cudnn_attention
from dflash_forge.targets.model import TargetModel, is_finite, not_finite, states_of
from dflash_forge.targets.tensors import uncache
from dflash_forge.targets.weights import TargetWeights, overriding, quiet_transformers, slots

BATCH_POSITIONS = 2048
EAGER_POSITIONS = 256  # eager attention holds a score for each head, position and key
LOGIT_VALUES = 1 << 26  # computed at once

Take = Callable[[int, Sequence[Tensor]], None]  # a layer, and each text's states [tokens, hidden]


@dataclass
class Carry:
    """All that the next layer needs. It is kept on the CPU, by batch number."""

    done: int = 0  # layers
    outputs: dict[int, Any] = field(default_factory=dict)
    shared: dict[int, dict[str, Any]] = field(default_factory=dict)  # keys that later layers reuse
    after_layer: Callable[[Carry], None] = lambda carry: None


class _Answered(Exception):
    """Leaves the model's forward code."""


class _Decoded(BaseModelOutputWithPast):  # type: ignore[misc]
    """A decoder's output, for any family: what it would hold beside the states is None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class _LayerCache(DynamicCache):  # type: ignore[misc]
    """Only one layer fills it, so it is told the length that masks and positions ask for."""

    start = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.start

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        window = getattr(self.layers[layer_idx], "sliding_window", None)
        held = min(self.start, window - 1) if window else self.start
        return held + query_length, self.start - held


@dataclass
class _Joined(Sequence[Tensor]):
    """Each text's pieces, joined only when it is read: all at once would copy what they share."""

    pieces: list[list[Tensor]]

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, at: Any) -> Any:
        return _Joined(self.pieces[at]) if isinstance(at, slice) else torch.cat(self.pieces[at])


class StreamedTarget(TargetModel):
    def __init__(self, weights: TargetWeights, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(weights.empty_model(dtype), device)
        self.weights, self.dtype = weights, dtype
        self.findings += weights.findings

    @torch.inference_mode()
    def run(
        self,
        texts: Sequence[list[int]],
        layers: Collection[int],
        take: Take,
        carry: Carry | None = None,
        progress: Progress = silent,
    ) -> None:
        """Hand each of `layers` to `take`, NORMED last. Deeper layers are not run.

        The `carry` of an earlier run over the same texts continues that run.
        """
        carry = carry or Carry()
        depth = self.depth if NORMED in layers else max(layers) + 1
        is_eager = self.model.config.get_text_config(decoder=True)._attn_implementation == "eager"
        width = EAGER_POSITIONS if is_eager else BATCH_POSITIONS
        batches = batches_of(texts, BATCH_POSITIONS, width)
        tokens = [_padded(batch.rows) for batch in batches]

        def by_text(outputs: Sequence[Any]) -> Sequence[Tensor]:
            pieces: list[list[Tensor]] = [[] for _ in texts]
            for batch, output in zip(batches, outputs, strict=True):
                rows = states_of(output, self.hidden_size).expand(len(batch.texts), -1, -1)
                for index, states in zip(batch.texts, rows, strict=True):
                    pieces[index].append(states[: len(texts[index]) - batch.start])
            return _Joined(pieces)

        self.passes += carry.done < depth
        # Decoding a layer beforehand pays only if it is used more than once.
        lazy = len(batches) == 1
        with self.weights_in_files(), self._uncaching(lazy), spare_threads() as threads:
            for layer in range(carry.done, depth):
                module = self.layers[layer]
                with self.weights.loaded(self.model, module, self.device, lazy=lazy):
                    for number, cache in enumerate(self._caches(batches)):
                        done = layer * len(tokens) + number
                        progress("Running the target, layer by layer", done, depth * len(tokens))
                        threads.adjust()
                        with self._without_padding(module, [*map(len, batches[number].rows)]):
                            self._advance(tokens[number], carry, number, cache)
                carry.done += 1
                if layer in layers:
                    take(layer, by_text(list(carry.outputs.values())))
                carry.after_layer(carry)
            if NORMED in layers:
                outputs = carry.outputs.values()
                take(NORMED, by_text(list(map(self._normed, tokens, outputs))))

    def logits(self, normed: Tensor) -> Iterator[Tensor]:
        """For NORMED states [count, hidden], some rows at a time, scaled and capped as usual."""
        count = max(LOGIT_VALUES // self.model.get_output_embeddings().out_features, 1)
        return map(self._logits, normed.split(count))

    @property
    def has_final_norm(self) -> bool:
        """Whether that alone lies between the last layer's states and the head."""
        decoder: Any = self.decoder
        # As DeepSeek-V4 and Qwen3.8-Flash-Next do.
        mixes_streams = any(getattr(decoder.config, n, 1) > 1 for n in ("hc_mult", "hc_count"))
        return isinstance(getattr(decoder, "norm", None), nn.Module) and not mixes_streams

    @torch.inference_mode()
    def final_norm(self, states: Tensor) -> Tensor:
        """NORMED states from those of the last layer."""
        norm: Any = self.decoder.norm
        with self.weights.loaded(self.model, norm, self.device):
            normed: Tensor = norm(states.to(self.device, self.dtype)).cpu()
        return normed

    def _caches(self, batches: Sequence[Batch]) -> Iterator[_LayerCache | None]:
        """Each batch's, once those before it have run. A cache is copied where texts part."""
        last_to_follow = {batch.follows: number for number, batch in enumerate(batches)}
        held: dict[int, _LayerCache] = {}
        for number, (_, _, start, follows) in enumerate(batches):
            cache = None
            if follows is not None:
                is_last = last_to_follow[follows] == number
                cache = held.pop(follows) if is_last else deepcopy(held[follows])
                cache.start = start
            elif number in last_to_follow:
                cache = _LayerCache(config=self.model.config)
            if cache is not None and number in last_to_follow:
                held[number] = cache
            yield cache

    def _advance(
        self, tokens: Tensor, carry: Carry, number: int, cache: _LayerCache | None
    ) -> None:
        layer = self.layers[carry.done]
        forward, shared = layer.forward, carry.shared.setdefault(number, {})

        def answer(*args: Any, **kwargs: Any) -> None:
            stores = {k: v for k, v in kwargs.items() if isinstance(v, MutableMapping)}
            for name, store in stores.items():
                store.update(send_to_device(shared.get(name, {}), self.device))
            carry.outputs[number] = send_to_device(forward(*args, **kwargs), "cpu")
            shared.update({name: send_to_device(dict(v), "cpu") for name, v in stores.items()})
            raise _Answered

        with (
            self._skipping(carry.done, carry.outputs.get(number)),
            overriding(layer, forward=answer),
            without_cudnn_attention(),
            suppress(_Answered),
        ):
            caching = {"use_cache": cache is not None, self._cache_name: cache}
            self.decoder(input_ids=tokens.to(self._entry), **caching)
        if not is_finite(states_of(carry.outputs[number], self.hidden_size)):
            what = f"The states of the target's layer {carry.done} are not finite"
            raise not_finite(what, self.dtype)

    def _normed(self, tokens: Tensor, output: Any) -> Tensor:
        with self._skipping(self.depth, output):
            decoded = self.decoder(input_ids=tokens.to(self._entry), use_cache=False)
        normed: Tensor = decoded.last_hidden_state.cpu()
        return normed

    @torch.inference_mode()
    def _logits(self, normed: Tensor) -> Tensor:
        decoded = _Decoded(last_hidden_state=normed.to(self.device, self.dtype)[None])
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self.weights_in_files(), overriding(self.decoder, forward=lambda *_, **__: decoded):
            logits: Tensor = self.model(input_ids=token, use_cache=False).logits[0]
        return logits

    @contextmanager
    def _skipping(self, count: int, output: Any) -> Iterator[None]:
        """The first `count` layers return `output`, whatever they are given."""
        output = send_to_device(output, self.device)
        with ExitStack() as stack:
            for layer in self.layers[:count]:
                stack.enter_context(overriding(layer, forward=lambda *_, **__: output))
            yield

    @contextmanager
    def _without_padding(self, layer: nn.Module, lengths: list[int]) -> Iterator[None]:
        """Only positions that hold a token are multiplied, where that saves more than it costs."""
        is_token = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        pays = self.device.type == "cpu" and self.dtype == torch.float32 and not is_token.all()

        def product(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != 1 or args[0].shape[:-1] != is_token.shape:
                return forward(*args, **kwargs)
            return pad_sequence(forward(args[0][is_token]).split(lengths), batch_first=True)

        with ExitStack() as stack:
            for module in layer.modules() if pays else ():
                # A plain MLP goes as a whole, which spares padding its wide inner states.
                parts = {name.partition(".")[0] for name, _ in module.named_parameters()}
                if type(module) is nn.Linear or parts == {"gate_proj", "up_proj", "down_proj"}:
                    stack.enter_context(
                        overriding(module, forward=partial(product, module.forward))
                    )
            yield

    @contextmanager
    def _uncaching(self, is_read_once: bool) -> Iterator[None]:
        """Of a target too large to be cached, each matrix leaves its pages to the next one.

        A virtual machine can take seconds for each gigabyte of fresh pages.
        """
        with ExitStack() as hooks:
            if is_read_once and self.weights.nbytes > psutil.virtual_memory().total:
                for name, owner, _ in slots(self.model):
                    if type(owner) is nn.Linear and (weight := self.weights.by_name.get(name)):
                        hook = owner.register_forward_hook(lambda *_, w=weight: uncache(w.parts))
                        hooks.enter_context(hook)
            yield

    @contextmanager
    def weights_in_files(self) -> Iterator[None]:
        """Within it the model runs as usual, and reads each matrix anew whenever it is used."""
        with (
            quiet_transformers(),
            self.weights.loaded(self.model, self.model, self.device, lazy=True),
        ):
            yield


def _padded(texts: Sequence[list[int]]) -> Tensor:
    """On the right, where a causal model needs no mask to ignore it."""
    return pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
