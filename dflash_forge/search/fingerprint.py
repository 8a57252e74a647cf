"""Reading the taps from `fc` alone, with one pass of the target and none of the drafter.

`fc` has a slot of columns for each tap, and training moves a slot's rows along the states that it
is fed. So the rows' energy is uneven along the principal directions of the tapped layer, and more
so than along any other layer's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt
from pathlib import Path
from typing import Literal, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_forge.checkpoint.anatomy import Linear, find_linear
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.registry import dissect, variant_named
from dflash_forge.measure.chat import Chat
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.texts import Text
from dflash_forge.measure.trace import Trace, every_layer
from dflash_forge.measure.tracer import Tracer
from dflash_forge.search.taps import EMBEDDING_TAP, TIMES_THE_NULL, Peak
from dflash_forge.targets.facts import NORMED, TargetFacts
from dflash_forge.targets.formats.gguf import gguf_numbers
from dflash_forge.targets.formats.safetensors import gather_weights
from dflash_forge.targets.formats.weight import LayoutError, unpack
from dflash_forge.targets.quantization import IntegerGroup, Quantization
from dflash_forge.targets.target import Target
from dflash_forge.targets.tensors import Reader

EMBEDDING = -2  # as a layer: what the first one is fed
TOKENS, FEWEST_IN_A_HALF = 1024, 4
PASSAGE_TOKENS = 128
DIRECTIONS = 128
FLIPS, SIGN_TRIALS = 8, 32
NULL_ERRORS = 8  # by which a peak must clear the null, which is noisy for a narrow target
RUNNERS_UP = 4
LEAST_LEAD = 0.05  # of the score: expected even over a layer that is all but equal
SAMPLED_COLUMNS = 1024
CLEAR_EXCESS = 0.1  # of the mean squared correlation; quantizing can add a little
_TINY = 1e-12


@dataclass(frozen=True)
class Fingerprint:
    peaks: tuple[Peak, ...]  # one for each slot
    tokens: int  # that they were read on
    longest_text: int
    dtype: str  # of the states


def read_taps(checkpoint: Checkpoint, tracer: Tracer, trace: Trace | None = None) -> Fingerprint:
    """Without a trace, from one pass of the target. An unreadable `fc` is refused before that."""
    slots = read_slots(checkpoint, tracer.target.facts)
    directions = Directions.of(tracer, trace)
    peaks, states = directions.peaks(slots, tracer.progress), directions.latest
    dtype = str(states.dtype).removeprefix("torch.")
    return Fingerprint(peaks, len(states), directions.longest_text, dtype)


def _passages(chat: Chat) -> list[Text]:
    """The text for a user who brings none, each passage as the reply to its own first token.

    Every second passage makes one half, so each half holds advice, code, maths and prose.
    """
    passages = Path(__file__).with_name("passages.txt").read_text("utf-8").split("---\n")
    facts = chat.facts
    length = min(PASSAGE_TOKENS, facts.max_position_embeddings or PASSAGE_TOKENS)
    texts = [chat.tokens_of(passage)[:length] for passage in passages]
    for tokens in texts:
        chat.require_usable(tokens)
    return [Text(Prompt.from_text(""), tokens, 1, len(tokens)) for tokens in texts]


class Directions:
    """Each layer's leading directions [hidden, count]. They serve any drafter for the target."""

    def __init__(self, target: Target) -> None:
        self.target, self.longest_text = target, 0
        self.whole: dict[int, Tensor] = {}
        self.halves: tuple[dict[int, Tensor], ...] = ({}, {})  # they have no token in common
        self.norm_signs = torch.ones(target.facts.hidden_size)  # -1 where the final norm negates
        self.latest = torch.empty(0)  # one layer's states, to compare with the normed ones

    @classmethod
    def of(cls, tracer: Tracer, trace: Trace | None = None) -> Directions:
        """From a trace of every layer, or else from one pass of the target."""
        directions, options = cls(tracer.target), tracer.options
        layers = every_layer(tracer.target.facts.num_hidden_layers)
        if trace:
            texts = trace.texts.items
            used = range(len(_enough(texts)))
            for done, layer in enumerate(layers):
                tracer.progress("Reading each layer's directions", done, len(layers))
                directions._take(layer, texts, [trace.hidden(index, layer) for index in used])
        else:
            has_text = options.source != "target" or options.has_own_prompts
            tracer.stream(layers, directions._take, None if has_text else _passages(tracer.chat))
        return directions

    def peaks(self, slots: Sequence[Tensor], progress: Progress = silent) -> tuple[Peak, ...]:
        peaks = []
        for done, weight in enumerate(slots):
            progress("Reading the taps from fc", done, len(slots))
            peaks.append(_SlotWeights(weight).peak(self))
        # A relative of the true target shares its directions, and now and then a sharp peak too.
        among_blunt = 2 * sum(peak.is_blunt for peak in peaks) > len(peaks)
        return tuple(replace(peak, among_blunt=among_blunt) for peak in peaks)

    def likeliest_taps(self, slots: Sequence[Tensor]) -> list[int | None]:
        """A fraction of the work of `peaks`. None for a slot that random numbers would explain."""
        best = (next(iter(_SlotWeights(weight).scores(self.whole).items())) for weight in slots)
        chance = self.whole[EMBEDDING].shape[1] / 2
        return [self.tap_of(at) if score > TIMES_THE_NULL * chance else None for at, score in best]

    def tap_of(self, layer: int) -> int:
        last = self.target.facts.num_hidden_layers - 1
        return {NORMED: last, EMBEDDING: EMBEDDING_TAP}.get(layer, layer)

    def _take(self, layer: int, texts: Sequence[Text], states: Sequence[Tensor]) -> None:
        self.longest_text = max(len(text.tokens) for text in texts)
        texts = _enough(texts)
        if not self.whole:
            # A trainer that forgot the offset into transformers' hidden states may have read this.
            weights, tokens = self.target.weights, [torch.tensor(text.tokens) for text in texts]
            embedded = [weights.read(weights.embedding, torch.float32, rows=ids) for ids in tokens]
            self._add(EMBEDDING, _halves(texts, embedded))
        self._add(layer, _halves(texts, states))

    def _add(self, layer: int, halves: list[Tensor]) -> None:
        states = torch.cat(halves)
        # With more than this, the directions that are left would be too few to compare with.
        count = max(1, min(DIRECTIONS, states.shape[1] // 4, min(map(len, halves)) // 2))
        for bases, rows in zip((self.whole, *self.halves), (states, *halves), strict=True):
            bases[layer] = _directions(rows, count)
        if layer == NORMED:
            normed = states.float()
            together = ((normed - normed.mean(0)) * F.normalize(self.latest.float())).sum(0)
            self.norm_signs = torch.where(together < 0, -1.0, 1.0)
        self.latest = states


def _enough(texts: Sequence[Text]) -> Sequence[Text]:
    """The first texts, until each half has its share of tokens."""
    counts = [0, 0]
    for index, text in enumerate(texts):
        counts[index % 2] += len(text.reply) - 1
        if 2 * min(counts) >= TOKENS:
            return texts[: index + 1]
    return texts


def _halves(texts: Sequence[Text], states: Sequence[Tensor]) -> list[Tensor]:
    """Of the replies. A first position is an outlier, and prompts repeat their system message."""
    pairs = zip(texts, states, strict=False)
    parts = [rows[text.prompt_length : len(text.tokens) - 1] for text, rows in pairs]
    if len(parts) == 1:
        parts = list(parts[0].tensor_split(2))
    halves = [torch.cat(parts[first::2]) for first in (0, 1)]
    if min(map(len, halves)) < FEWEST_IN_A_HALF:
        raise ForgeError(
            "trace-too-small",
            f"The replies hold {sum(map(len, halves))} tokens. Reading the taps takes two halves "
            f"of at least {FEWEST_IN_A_HALF}, and does best with {TOKENS} in all.",
            "Give more text, or none: recover has its own.",
        )
    return [rows[:: max(1, len(rows) // TOKENS)] for rows in halves]


def _directions(states: Tensor, count: int) -> Tensor:
    """Channels are scaled alike, as Adam scales their updates."""
    scaled = F.normalize(F.normalize(states.float(), dim=1), dim=0)
    if len(scaled) >= scaled.shape[1]:
        vectors: Tensor = torch.linalg.eigh(scaled.T @ scaled).eigenvectors
        return vectors[:, -count:].clone()
    left = torch.linalg.eigh(scaled @ scaled.T).eigenvectors[:, -count:]
    return cast(Tensor, torch.linalg.qr(scaled.T @ left.flip(1)).Q)


class _SlotWeights:
    """One slot [rows, hidden]. Columns get one length, which undoes any scale folded into them."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = F.normalize(weight.float(), dim=0)
        self.rows, self.width = weight.shape
        self._total = self.weight.square().sum()

    def peak(self, bases: Directions) -> Peak:
        whole, tap_of, last = bases.whole, bases.tap_of, bases.tap_of(NORMED)
        scores = self.scores(whole)
        best, *others = scores
        tap, count, null = tap_of(best), whole[best].shape[1], self._null(whole[best])
        # Random numbers score half a chi-square with `count` degrees of freedom.
        bar = max(null, count / 2) * max(TIMES_THE_NULL, 1 + NULL_ERRORS * sqrt(2 / count))
        runners_up = [whole[layer] for layer in others if tap_of(layer) != tap][:RUNNERS_UP]
        first, second = (tap_of(self.best(half)) for half in bases.halves)
        is_last = tap == last and scores[best] > bar
        return Peak(
            tap=tap,
            last=self._raw_or_normed(whole[last], bases.norm_signs) if is_last else None,
            score=scores[best],
            scores=(*(scores[layer] for layer in range(last)), max(scores[last], scores[NORMED])),
            null=null,
            bar=bar,
            sharpness=min(self._lead(whole[best], other) for other in runners_up),
            halves=(first, second),
            trained=self._is_trained(),
        )

    def best(self, bases: dict[int, Tensor]) -> int:
        return next(iter(self.scores(bases)))

    def scores(self, bases: dict[int, Tensor]) -> dict[int, float]:
        """By layer, the best first."""
        scores = {layer: self._score(directions) for layer, directions in bases.items()}
        return dict(sorted(scores.items(), key=lambda pair: -pair[1]))

    def _score(self, directions: Tensor) -> float:
        return self._score_of(self._energies(directions))

    def _null(self, directions: Tensor) -> float:
        """The mean score with the channels' signs flipped at random, which keeps the spectrum."""
        generator = torch.Generator().manual_seed(0)
        flips = 2 * torch.randint(2, (FLIPS, self.width, 1), generator=generator) - 1
        return sum(self._score(directions * signs.to(directions)) for signs in flips) / FLIPS

    def _lead(self, best: Tensor, other: Tensor) -> float:
        """As a share of the lead that `best` would have, if it explained all there is to the slot.

        Neighbours are more alike in a deep target, so a lead alone says little.
        """
        energies = self._energies(best)
        top, rest = self._score_of(energies), self._rest(energies)
        if top <= 0:
            return 0.0
        expected = self._score_of((energies - rest) @ (best.T @ other).square() + rest)
        return (top - self._score(other)) / max(top - expected, LEAST_LEAD * top)

    def _raw_or_normed(self, raw: Tensor, signs: Tensor) -> Literal["raw", "normed"] | None:
        """A basis ignores scale, so the final norm shows only in the channels that it negates.

        Negating as many other channels shows how much a wrong sign can gain by chance.
        """
        score, generator = self._score(raw), torch.Generator().manual_seed(0)
        gain = self._score(raw * signs[:, None]) - score
        orders = (torch.randperm(len(signs), generator=generator) for _ in range(SIGN_TRIALS))
        by_chance = max(self._score(raw * signs[order, None]) - score for order in orders)
        if abs(gain) <= max(by_chance, 1.0):
            return None
        return "normed" if gain > 0 else "raw"

    def _is_trained(self) -> bool | None:
        """Whether the columns are more alike than independent ones; None where it is close."""
        columns = self.weight[:, :: 1 + (self.width - 1) // SAMPLED_COLUMNS]
        pairs = max(columns.shape[1] * (columns.shape[1] - 1) / 2, 1)
        excess = float((columns.T @ columns).triu(1).square().sum()) * self.rows / pairs - 1
        error = sqrt(2 / pairs)
        if excess < 4 * error:
            return False
        return True if excess > max(CLEAR_EXCESS, 6 * error) else None

    def _energies(self, directions: Tensor) -> Tensor:
        return (self.weight @ directions).square().sum(0)

    def _rest(self, energies: Tensor) -> Tensor:
        return (self._total - energies.sum()) / (self.width - len(energies))

    def _score_of(self, energies: Tensor) -> float:
        """The log-likelihood of the rows under these energies, less that under even ones."""
        even = self._total / self.width
        shares = (torch.cat([energies, self._rest(energies)[None]]) + _TINY) / (even + _TINY)
        logs = shares.clamp(min=_TINY).double().log()
        return -self.rows / 2 * float(logs[:-1].sum() + (self.width - len(energies)) * logs[-1])


def read_slots(
    checkpoint: Checkpoint, target: TargetFacts, rows: int | None = None
) -> tuple[Tensor, ...]:
    """`fc` as one matrix for each tap, however it is stored: [drafter's width, target's].

    With `rows`, only so many are kept, which are quicker to score and tell a little less.
    """
    module, linear = _find_fc(checkpoint)
    try:
        weight = _decoded(checkpoint, module, linear)
    except LayoutError as cause:
        raise ForgeError(
            "dtype-unsupported",
            f"fc in {checkpoint.source} cannot be decoded: {cause}.",
            "Use the unquantized weights; their taps hold for these too.",
        ) from None
    if not weight.numel() or weight.shape[1] % target.hidden_size:
        raise ForgeError(
            "target-mismatch",
            f"fc in {checkpoint.source} takes {weight.shape[1]} values, which is no whole number "
            f"of the {target.hidden_size} in a hidden state of {target.name}.",
            "Pass the model that this drafter was trained for as --target.",
        )
    if not all(map(torch.isfinite, weight.aminmax())):
        raise ForgeError(
            "drafter-not-finite",
            f"fc in {checkpoint.source} holds NaN or infinite values.",
            "Use a checkpoint from before the training diverged.",
        )
    kept = weight[:rows].clone() if rows else weight
    return kept.chunk(weight.shape[1] // target.hidden_size, dim=1)


def _find_fc(checkpoint: Checkpoint) -> tuple[str, Linear]:
    for module in ("fc", "encoder.fc"):
        if linear := find_linear(checkpoint.tensors, module):
            return module, linear
    title = variant_named(dissect(checkpoint).variant).title
    raise ForgeError(
        "variant-unsupported",
        f"{checkpoint.source} is {title}, and has no fc from which taps could be read.",
        "Give a drafter's weights here, and the model that it serves as --target.",
    )


def _decoded(checkpoint: Checkpoint, module: str, linear: Linear) -> Tensor:
    reader = Reader("cpu")
    if checkpoint.format == "gguf":
        return gguf_numbers(linear.tensor).read(reader, torch.float32)
    parts = {
        name.removeprefix(f"{module}."): tensor
        for name, tensor in checkpoint.tensors.items()
        if name.startswith(f"{module}.")
    }
    integers = []
    if linear.scheme in ("packed-int", "mlx"):
        shape = parts.get("weight_shape")
        inputs = int(reader.whole(shape)[-1]) if shape else _inputs_by_shapes(checkpoint)
        if not (bits := linear.bits_for(inputs)):
            raise LayoutError("nothing shows how many bits its integers have")
        integers.append(IntegerGroup(bits, None, ()))
        if linear.scheme == "mlx" and "biases" in parts:
            codes = unpack(reader.whole(linear.tensor).view(torch.int32), bits)
            scales, biases = (reader.whole(parts[name]).float() for name in ("scales", "biases"))
            groups = codes.view(*scales.shape, -1)
            return (groups * scales[..., None] + biases[..., None]).flatten(1)
    quantization = Quantization(linear.scheme or "", "", integers=tuple(integers))
    owner = linear.tensor.stored_name.rpartition(".")[0]
    weight = gather_weights(parts.values(), quantization)[f"{owner}.weight"]
    return weight.read(reader, torch.float32)


def _inputs_by_shapes(checkpoint: Checkpoint) -> int:
    geometry = dissect(checkpoint).geometry
    return geometry.num_taps * geometry.hidden_size if geometry else 0
