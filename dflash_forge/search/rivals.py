"""The readings that a drafter's weights could have: the one believed at first, and its rivals."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import log, log10, sqrt
from typing import Any

from dflash_forge.config.dialects import write_zlab
from dflash_forge.config.model import FULL, SLIDING, ResolvedConfig, resolve
from dflash_forge.config.provenance import NOTE_KEY, Sourced, note_if_readable
from dflash_forge.core.findings import Finding, ForgeError, listed, warning
from dflash_forge.drafters.drafter import defaults_used
from dflash_forge.drafters.inference import Inference, infer_fields
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import TABLE, require_supported
from dflash_forge.measure.intervals import PairedDifference
from dflash_forge.rules.case import Case
from dflash_forge.rules.provenance import given_field
from dflash_forge.targets.facts import NORMED, TargetFacts, scales_embeddings

TAPS, MASK, ANCHOR = "target_layer_ids", "mask_token_id", "sample_from_anchor"
SCALE = "input_embedding_scale"
LAYOUT = ("layer_types", "sliding_window", "is_causal")
# How much is drafted; acceptance has the last word on these.
DRAFT_FIELDS = ("block_size", "selector_top_k")
# A variant names the rivals of these, as the alternatives in its `conventions`.
NAMED_FIELDS = (
    ANCHOR,
    *(n for n in TABLE.fixed_by("training") if n in TABLE.variant_fields and n not in DRAFT_FIELDS),
)
_ROPE_FIELDS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "rope_is_neox_style")
# What the smooth score decides. The fields of one group make sense only together.
GROUPS = (
    *((name,) for name in (TAPS, MASK, SCALE, *NAMED_FIELDS, *_ROPE_FIELDS)),
    LAYOUT,
    ("rms_norm_eps",),
)
SEARCHED = (*(name for group in GROUPS for name in group), *DRAFT_FIELDS)

USUAL_THETAS = (1e4, 1e5, 5e5, 1e6, 1e7)
RARE_THETAS = (1e3, 4e3, 2.5e4, 5e4, 2.5e5, 2e6, 5e6, 2.5e7, 1e8)
ROUND_NUMBERS = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
BLOCKS = (16, 8, 12, 10, 7, 6, 5, 4)
USUAL_BLOCKS = (8, 16)
USUAL_WINDOW = 2048
PUBLISHED_WINDOWS = (4096, USUAL_WINDOW, 1024, 512)
SHORT_WINDOWS = (64, 16)  # that a short text reaches
_ORIGINAL = "original_max_position_embeddings"
_UNRUNNABLE = ("shape-mismatch", "config-key-missing", "config-value-invalid")


@dataclass(frozen=True)
class Rival:
    """Another value, and how far it scored behind the one found, on held-out prompts."""

    value: Any
    margin: float  # nats per token
    error: float | None  # one standard error
    beaten: bool


@dataclass(frozen=True)
class Correction:
    """Where the given config differs from the result. Coupled fields share one entry."""

    given: dict[str, Any]
    found: dict[str, Any]
    cost: PairedDifference  # acceptance length lost by these given values alone
    margin: float  # the same in nats per token
    wrong: bool  # False: the evidence is too thin to say


def stated(reading: Reading, name: str) -> Any:
    """A field's value as a config would state it: None for a feature that is off."""
    return None if reading.config.origins[name] == "off" else reading.config[name]


def meaning(reading: Reading) -> dict[str, Any]:
    """The searched values, such that two spellings of the same thing are equal."""
    config = reading.config
    plain = {TAPS: reading.layers, "rope_theta": float(config.rope_theta)}
    return {name: config.get(name) for name in SEARCHED} | plain | {"is_causal": config.causal}


def behaviour(reading: Reading, length: int) -> str:
    """Equal for readings that give the same logits on texts of up to `length` tokens."""
    values, reach = meaning(reading), length + reading.config.block_size
    kinds, window = values.pop("layer_types"), values.pop("sliding_window") or reach
    del values["selector_top_k"]
    return repr([values, [kind == SLIDING and window < reach and window for kind in kinds]])


def differences(first: Reading, second: Reading) -> list[str]:
    theirs = meaning(second)
    return [name for name, value in meaning(first).items() if value != theirs[name]]


def distinct(
    reading: Reading, rivals: Iterable[Reading], key: Callable[[Reading], str]
) -> list[Reading]:
    """The rivals that differ from the reading. Of those that are alike, the first."""
    found = {key(reading): reading}
    for rival in rivals:
        found.setdefault(key(rival), rival)
    return list(found.values())[1:]


def taking(reading: Reading, names: Collection[str], other: Reading) -> Reading:
    """With another's values for some fields."""
    raw = (other if TAPS in names else reading).raw_last_tap
    return reading.changed(raw_last_tap=raw, **{name: stated(other, name) for name in names})


def with_tap(reading: Reading, slot: int, layer: int) -> Reading:
    """With one slot moved to a trace's layer."""
    taps, last = list(reading.config.target_layer_ids), reading.config.num_target_layers - 1
    taps[slot] = last if layer == NORMED else layer
    raw = layer != NORMED if taps[slot] == last else reading.raw_last_tap
    return reading.changed(target_layer_ids=tuple(taps), raw_last_tap=raw)


def with_layout(reading: Reading, kinds: Sequence[str], window: int | None) -> Reading:
    window = window if SLIDING in kinds else None
    return reading.changed(layer_types=tuple(kinds), sliding_window=window)


@dataclass(frozen=True)
class Start:
    """What is believed before a search: the user's config, or else what can be inferred."""

    reading: Reading
    origin: str | None  # of the user's config; None if the reading is inferred
    fields: dict[str, Sourced]
    others: Sequence[Reading]  # the conventions, worth one try each
    masks: Sequence[int]  # the most usual first
    findings: Sequence[Finding]


def starting_point(case: Case) -> Start:
    """From the case's config, if it has one that can run."""
    from dflash_forge.drafters.loader import mask_file_token  # it loads torch

    drafter, target = case.drafter, case.require_target()
    (checkpoint, anatomy), file = drafter.require_weights(), drafter.config
    require_supported(anatomy, checkpoint.source)
    inference = _infer(case, home_trained=bool(file and note_if_readable(file.raw).home_trained))
    findings = [each for each in inference.findings if each.code == "quantization-config-needed"]
    fields, origin = dict(inference.fields), None
    config = inferred = resolve(inference.stated)
    try:
        if file:
            given, origin = case.reading().config, file.origin
            findings += [*file.findings, *defaults_used(given, origin)]
            carried = _carried(given)
            config = inferred.replace(extras=given.extras, **carried)
            for name, value in carried.items():
                if value is not None or name in fields:
                    is_in_doubt = name in SEARCHED and NOTE_KEY not in file.raw
                    guess = Sourced(value, "assumed", "as given")
                    fields[name] = guess if is_in_doubt else given_field(case, name, value)
    except ForgeError as failure:
        # A config too broken to run is what recover is for, so it is reported and set aside.
        if failure.finding.code not in _UNRUNNABLE:
            raise
        salvaged = _salvaged(case, inferred)
        config = inferred.replace(**salvaged)
        fields |= {name: Sourced(value, "assumed", "as given") for name, value in salvaged.items()}
        kept = f", but for its {listed([*salvaged], most=8)}" if salvaged else ""
        message = f"{failure.finding.message} The search starts from inferred values instead{kept}."
        fix = "`dflash-forge diff` compares it with the recovered config."
        findings.append(warning("given-config-unrunnable", message, fix))

    if (token := mask_file_token(checkpoint)) is not None:
        fields[MASK] = Sourced(token, "shape", "stated in mask_embedding.pt")
        config = config.replace(mask_token_id=token)
    if scales_embeddings(target) and config.origins[SCALE] == "off":
        # Engines differ where the key is absent, so whichever scale wins is written down.
        fields[SCALE] = Sourced(1.0, "assumed", "as most trainers and engines have it")
        config = config.replace(input_embedding_scale=1.0)

    reading, mask = Reading(checkpoint, config), inference.fields[MASK]
    usual = taking(reading, set(SEARCHED) - {MASK}, Reading(checkpoint, inferred))
    others = [
        reading.changed(target_layer_ids=each) for each in inference.fields[TAPS].alternatives
    ]
    tokens = [mask.value, *mask.alternatives, target.pad_token_id, *target.eos_token_ids, 0]
    masks = [row for row in tokens if row is not None and 0 <= row < target.vocab_size]
    return Start(reading, origin, fields, [usual, *others], [config[MASK], *masks], findings)


def _infer(case: Case, *, home_trained: bool) -> Inference:
    checkpoint, anatomy = case.drafter.require_weights()
    infer = partial(infer_fields, anatomy, case.require_target(), checkpoint.source)
    references = () if home_trained else None
    try:
        return infer(references=references)
    except ForgeError as failure:
        if failure.finding.code != "mask-undetermined":
            raise
    # The search tries every row, so any will do to begin with.
    inference = infer(references=references, overrides={MASK: 0})
    mask = Sourced(0, "assumed", "the first row; this target has no conventional mask token")
    return replace(inference, fields={**inference.fields, MASK: mask})


def _salvaged(case: Case, inferred: ResolvedConfig) -> dict[str, Any]:
    """Of a config that cannot run, each value from training that can."""
    kept: dict[str, Any] = {}
    with suppress(ForgeError):
        stated = case.require_config().stated
        singles = [(name,) for name in TABLE.fixed_by("training") if name not in LAYOUT]
        for names in () if case.is_copied else (*singles, LAYOUT):
            values = {
                n: stated.get(n) for n in names if stated.get(n) not in (None, inferred.get(n))
            }
            with suppress(ForgeError):
                if values:
                    trial = inferred.replace(**kept, **values)
                    case.with_config(write_zlab(trial.as_stated())).reading()
                kept |= values
    return kept


def _carried(given: ResolvedConfig) -> dict[str, Any]:
    """The user's values for all that neither the shapes nor the target fix."""
    written, names = given.as_stated(), (*TABLE.fixed_by("training"), *TABLE.fixed_by("saving"))
    values = {name: written[name] for name in names if name != "dtype"}
    values["sliding_window"] = given.sliding_window if given.slides else None
    unset = [name for name in ("hidden_act", "quantization_config") if values[name] is None]
    return {name: value for name, value in values.items() if name not in unset}


class Rivals:
    """Each method varies the reading in one respect, the more usual values first."""

    def __init__(
        self, reading: Reading, target: TargetFacts, length: int, start: Reading | None = None
    ) -> None:
        """`length` is that of the longest text. The values of a search's `start` stay rivals."""
        self.reading, self.config, self.target = reading, reading.config, target
        self.length, self.start = length, start or reading

    def nearest(self, masks: Iterable[int] = (), open_slots: Collection[int] = ()) -> list[Reading]:
        """All that the reading must beat, each once. An open slot's tap may be at any layer."""
        rivals = self.each(MASK, masks)
        for slot in range(len(self.config.target_layer_ids)):
            rivals += self.taps(slot, within=None if slot in open_slots else 1)
        rivals += self.named() + self.thetas() + self.near_thetas() + self.scalings()
        rivals += self.rotations() + self.embedding_scales() + self.epsilons()
        rivals += self.layouts() + self.windows() + self.near_windows()
        return distinct(self.reading, rivals, key=lambda each: repr(meaning(each)))

    def usual(self) -> list[Reading]:
        """The few that mend the usual mistakes, but for taps, the mask and too short a block."""
        config, rivals = self.config, self.thetas()
        rivals += self.each("is_causal", (None, True, False))
        patterns = self._usual_layer_types
        reached = (size for size in (*PUBLISHED_WINDOWS, *SHORT_WINDOWS) if size < self.length)
        windows = [self._long_window, *reached]
        if config.slides:
            rivals += self.each("sliding_window", windows)
            windows, patterns = [config["sliding_window"]], [*patterns, config.layer_types[::-1]]
        rivals += [with_layout(self.reading, *each) for each in product(patterns, windows)]
        rivals += self._known_scalings() + self.rotations() + self.epsilons() + self.named()
        if config.origins[SCALE] != "off" or scales_embeddings(self.target):
            rivals += self.embedding_scales()
        return rivals + self.each("block_size", (n for n in USUAL_BLOCKS if n < config.block_size))

    def indistinct(self) -> list[Reading]:
        """Those that always tie, and so keep their field from being measured.

        The usual epsilons, and a scaling that bends only the slowest rotations, move the score by
        under 0.0001 nats. YaRN and linear scaling are not among them: they show on any text.
        """
        own = self.config.rms_norm_eps
        rivals = self.each("rms_norm_eps", (eps for eps in self._usual_epsilons if eps != own))
        if not self.config.rope_scaling:
            mild = {"rope_type": "llama3", "low_freq_factor": 0.25, "high_freq_factor": 1.0}
            mild |= {"factor": 8.0, _ORIGINAL: self.config.max_position_embeddings - 1}
            rivals += self.each("rope_scaling", [mild])
        return rivals

    def each(self, name: str, values: Iterable[Any]) -> list[Reading]:
        return [self.reading.changed(**{name: value}) for value in values]

    def taps(self, slot: int, *, within: int | None = None) -> list[Reading]:
        """The slot at each layer that no other reads, the last one raw and normed."""
        others, depth = list(self.config.target_layer_ids), self.config.num_target_layers
        own = others.pop(slot)
        layers = [n for n in range(depth) if n not in others and abs(n - own) <= (within or depth)]
        if depth - 1 in layers:
            layers.append(NORMED)
        return [with_tap(self.reading, slot, layer) for layer in layers]

    def last_tap(self) -> list[Reading]:
        """The other side of the final norm. It is no rival unless the last layer is tapped."""
        return self.each("raw_last_tap", [not self.reading.raw_last_tap])

    def named(self) -> list[Reading]:
        """What the variant names. The anchor's slot may draft in any: no tensor shows it."""
        conventions, rivals = self.reading.variant.conventions, []
        usual = conventions(self.config.num_hidden_layers) if conventions else {}
        for name in NAMED_FIELDS:
            if field := usual.get(name):
                values = stated(self.start, name), field.value, *field.alternatives
                rivals += self.each(name, values)
        if ANCHOR not in usual:
            rivals += self.each(ANCHOR, [None if self.config.sample_from_anchor else True])
        return rivals

    def embedding_scales(self) -> list[Reading]:
        """Gemma multiplies its embeddings by the root of their size. Trainers differ on that."""
        return self.each(SCALE, (stated(self.start, SCALE), sqrt(self.target.hidden_size), 1.0))

    def thetas(self) -> list[Reading]:
        return self._with_thetas(self._usual_thetas)

    def near_thetas(self, *, rare: bool = True) -> list[Reading]:
        """The next usual value on each side; with `rare`, also the next of all."""
        own, near = self.config.rope_theta, []
        for others, side in product(((), RARE_THETAS) if rare else [()], (-1, 1)):
            beyond = [each for each in (*self._usual_thetas, *others) if side * (each - own) > 0]
            near += sorted(beyond, key=lambda each: abs(log(each / own)))[:1]
        return self._with_thetas(near)

    def round_thetas(self) -> list[Reading]:
        """Those within a factor of two that a person might type."""
        own = self.config.rope_theta
        decade = 10 ** int(log10(own))
        values = (digits * decade * step for step in (0.1, 1, 10) for digits in ROUND_NUMBERS)
        return self._with_thetas(round(each) for each in values if own / 2 <= each <= own * 2)

    def scalings(self) -> list[Reading]:
        own, longest = self.config.rope_scaling or {}, self.config.max_position_embeddings
        values: list[dict[str, Any]] = []
        for factor in (4.0, 32.0):
            original = max(int(longest / factor), 1)
            values.append({"rope_type": "yarn", "factor": factor, _ORIGINAL: original})
        values.append({"rope_type": "linear", "factor": 2.0})
        for key in ("factor", _ORIGINAL):
            if isinstance(value := own.get(key), int | float) and value >= 2:
                values += [{**own, key: type(value)(value * step)} for step in (0.5, 2)]
        return self._known_scalings() + self.each("rope_scaling", values)

    def _known_scalings(self) -> list[Reading]:
        values = [None, self.start.config.rope_scaling]
        # Other kinds of scaling hold a factor for each dimension of the target's own heads.
        if (self.target.rope_scaling or {}).get("rope_type") in ("yarn", "llama3", "linear"):
            values.append(self.target.rope_scaling)
        return self.each("rope_scaling", values)

    def rotations(self) -> list[Reading]:
        """The other RoPE style; and RoPE on all dimensions, or on as many as the target's."""
        style = self.each("rope_is_neox_style", [False if self.config.rope_is_neox_style else None])
        return style + self.each("partial_rotary_factor", (None, self.target.partial_rotary_factor))

    def epsilons(self) -> list[Reading]:
        """Only an epsilon above all the usual ones can show."""
        usual = self._usual_epsilons
        return self.each("rms_norm_eps", usual if self.config.rms_norm_eps > max(usual) else ())

    def blocks(self) -> list[Reading]:
        return self.each("block_size", dict.fromkeys((self.start.config.block_size, *BLOCKS)))

    def layouts(self) -> list[Reading]:
        """Which layers slide and which are causal, at a few windows."""
        own, count = self.config.layer_types, self.config.num_hidden_layers
        other = {FULL: SLIDING, SLIDING: FULL}
        patterns = [*self._usual_layer_types, own]
        patterns += [(*own[:at], other[own[at]], *own[at + 1 :]) for at in range(count)]
        short = [self.config.sliding_window] if self.config.slides else SHORT_WINDOWS
        grid = product((None, False, True), (self._long_window, *short), dict.fromkeys(patterns))
        return [
            with_layout(self.reading, kinds, window).changed(is_causal=causal)
            for causal, window, kinds in grid
        ]

    def windows(self) -> list[Reading]:
        sizes = [self._long_window, *(1 << n for n in range(2, self.length.bit_length()))]
        return self.each("sliding_window", sizes if self.config.sliding_window else ())

    def near_windows(self) -> list[Reading]:
        if not (own := self.config.sliding_window):
            return []
        steps = (2,) if own >= self.length else (0.625, 0.75, 0.875, 1.125, 1.25, 1.5)
        return self.each("sliding_window", (max(1, round(own * step)) for step in steps))

    @property
    def _long_window(self) -> int:
        """One that the texts do not reach."""
        given = self.start.config.sliding_window or 0
        return given if given > self.length else max(USUAL_WINDOW, 2 << self.length.bit_length())

    @property
    def _usual_layer_types(self) -> list[tuple[str, ...]]:
        count = self.config.num_hidden_layers
        return [(FULL,) * count, (SLIDING,) * (count - 1) + (FULL,), (SLIDING,) * count]

    @property
    def _usual_epsilons(self) -> list[float]:
        return [eps for eps in dict.fromkeys((self.target.rms_norm_eps, 1e-6, 1e-5)) if eps]

    @property
    def _usual_thetas(self) -> list[float]:
        values = self.start.config.rope_theta, self.target.rope_theta, *USUAL_THETAS
        return [value for value in values if value]

    def _with_thetas(self, values: Iterable[float]) -> list[Reading]:
        return self.each("rope_theta", dict.fromkeys(v if v % 1 else int(v) for v in values))
