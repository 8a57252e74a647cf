"""Everything that the rules may look at."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config.bounds import rope_faults
from dflash_forge.config.compare import same
from dflash_forge.config.dialects import dialect_of, read_spec
from dflash_forge.config.model import ResolvedConfig, StatedConfig
from dflash_forge.config.provenance import Note, note_if_readable
from dflash_forge.config.resolve import resolve
from dflash_forge.config.speculators import LAYERS, verifier_name
from dflash_forge.core.advice import RECOVERED_NAME, NextSteps
from dflash_forge.core.findings import Finding, ForgeError, Severity, error
from dflash_forge.core.typed_json import jsonable
from dflash_forge.drafters.references.matching import matching, same_shape
from dflash_forge.drafters.references.records import Reference, all_references
from dflash_forge.drafters.registry import FIELDS, TABLE, variant_named
from dflash_forge.engines import config_class
from dflash_forge.engines.effective import Config, EffectiveConfig, NoValue, lookup
from dflash_forge.engines.registry import home_engine
from dflash_forge.rules.edits import Edit, apply_edits
from dflash_forge.rules.typed import ROPE_GROUPS, Typed, retype
from dflash_forge.targets.facts import TargetFacts

_DFLASH_MARKS = ("dflash_config", "target_layer_ids", "mask_token_id", "block_size")
_HEAD_SIZES = {"num_attention_heads", "num_key_value_heads", "head_dim"}


@dataclass(frozen=True)
class CheckInputs:
    origin: str
    typed: Typed
    spec: StatedConfig
    layout: str  # "z-lab", "speculators" or "gguf"
    anatomy: Anatomy | None = None
    target: TargetFacts | None = None
    path: Path | None = None  # the JSON file, if it is one on this machine
    engine: str | None = None  # the name of the engine in question
    use_references: bool = True  # False: the weights are home-trained, whatever the note says

    @property
    def config(self) -> Config:
        return self.typed.config

    @property
    def geometry(self) -> Geometry | None:
        return self.anatomy.geometry if self.anatomy else None

    @property
    def is_dflash(self) -> bool:
        marked = self.layout == "z-lab" and any(key in self.config for key in _DFLASH_MARKS)
        if self.layout == "speculators" and variant_named(self.spec.variant).is_last_resort:
            marked = "block_size" in self.config  # a block drafter of a kind that is new here
        return marked or variant_named(self.spec.variant).is_dflash

    @property
    def target_depth(self) -> int | None:
        """The target's; failing that the config's, unless that is just the number of taps."""
        if self.target:
            return self.target.num_hidden_layers
        is_count = self.spec.num_target_layers == len(self.spec.target_layer_ids or ())
        return None if is_count else self.spec.num_target_layers

    @property
    def claimed_anatomy(self) -> Anatomy:
        """The anatomy that weights would have if the config were right."""
        spec = self.spec
        sizes = {**spec.values, "num_taps": len(spec.target_layer_ids or ())}
        return Anatomy(
            spec.variant_keys.name,
            Geometry(*(sizes.get(part.name, 0) for part in fields(Geometry))),
            attention_bias=bool(spec.attention_bias),
            draft_vocab_size=spec.draft_vocab_size,
            variant_shapes={f.name: spec[f.name] for f in spec.variant_keys.fields if f.seen_in},
        )

    @cached_property
    def is_copied(self) -> bool:
        """One wrong size is a slip. With several, the config is another drafter's."""
        if self.geometry is None:
            return False
        claimed, found = asdict(self.claimed_anatomy)["geometry"], asdict(self.geometry)
        wrong = {name for name in found if claimed[name] not in (0, found[name])}
        return len(wrong - _HEAD_SIZES) + bool(wrong & _HEAD_SIZES) > 1

    @cached_property
    def note(self) -> Note:
        return note_if_readable(self.config)

    @property
    def recorded_target(self) -> str | None:
        return self.note.target or verifier_name(self.config)

    @property
    def is_recovered(self) -> bool:
        """Whether recover wrote the config. Release 0.1.0 marked that by the file's name alone."""
        is_named_so = self.path is not None and self.path.name == RECOVERED_NAME
        return self.note.measured is not None or is_named_so

    @property
    def next_steps(self) -> NextSteps:
        weights = self.anatomy.source if self.anatomy else None
        target = self.target.name if self.target else self.recorded_target
        return NextSteps(weights, target, self.path)

    def how_to_tell(self, name: str) -> str:
        """The advice for a value that no shape shows."""
        steps, is_edited = self.next_steps, name in (self.note.measured or {})
        if self.is_measured(name) or (self.is_recovered and not is_edited):
            return f"recover has been run. Check its result: `{steps.smoke()}`"
        if name == "target_layer_ids":
            return f"Read the taps from the weights: `{steps.recover_taps()}`"
        return f"Measure it: `{steps.recover()}`"

    def edits(self, name: str, value: Any, reason: str) -> Iterator[Edit]:
        """Set a field wherever the file has it, or else in its usual place."""
        field = FIELDS[name]
        places = [path for path in field.read if self.get(path) is not None] or field.written
        if self.layout == "speculators":
            places = [self.place(name) if field.in_layer_config else name]
        return (Edit(path, value, reason) for path in places)

    def place(self, key: str) -> str:
        """The path of a key of the transformer, which the speculators layout nests."""
        return f"{LAYERS}.{key}" if self.layout == "speculators" else key

    def get(self, path: str) -> Any:
        return lookup(self.config, path)

    def omits(self, name: str) -> bool:
        """Whether a field is left out, as opposed to being there but unusable."""
        unusable = {path.rpartition(".")[2] for path in self.typed.dropped}
        return self.spec.get(name) is None and name not in unusable

    @cached_property
    def loaded(self) -> EffectiveConfig:
        """The config after transformers has filled its gaps."""
        effective = EffectiveConfig(self.config)
        config_class.load_by_model_type(effective, self.place(""), fallback="qwen3")
        return effective

    @cached_property
    def resolved(self) -> ResolvedConfig:
        """What the config means to the engine whose layout it has. Every command uses this."""
        known = resolve(self.spec, self.anatomy, self.target)
        # Default taps and layer types follow from these two.
        depths = {
            self.place("num_hidden_layers"): "num_hidden_layers",
            "num_target_layers": "num_target_layers",
        }
        filled = [Edit(path, known[name], "") for path, name in depths.items() if known.get(name)]
        loaded = home_engine(self.layout).read(apply_edits(self.config, filled), self.target)
        return resolve(self.spec, self.anatomy, self.target, loaded.defaults())

    @cached_property
    def references(self) -> tuple[Reference, ...]:
        """The recorded drafters that these weights may be."""
        if self.note.home_trained or not self.use_references:
            return ()
        if self.is_measured("target_layer_ids"):
            taps = self.spec.target_layer_ids
            return tuple(r for r in self._lookalikes if r.values["target_layer_ids"] == taps)
        return self._lookalikes

    @cached_property
    def _lookalikes(self) -> tuple[Reference, ...]:
        """Those of this shape, for this target or one that looks like it."""
        anatomy = self.anatomy or self.claimed_anatomy
        if self.target:
            matches = matching(anatomy, self.target)
            return matches.exact or matches.lookalike
        return tuple(
            reference
            for reference in all_references()
            if reference.origin != "user-checkpoint"
            and same_shape(reference, anatomy)
            and reference.values.get("vocab_size") in (None, self.spec.vocab_size)
        )

    def is_as_published(self, name: str) -> bool:
        value = self.spec.get(name)
        return any(reference.values.get(name) == value for reference in self.references)

    def is_measured(self, name: str) -> bool:
        """Whether the value is still the one that recover measured."""
        measured = self.note.measured or {}
        value = jsonable(self.spec.get(name))
        return name in measured and same(value, measured[name])


# A rule follows a finding with an edit where the repair is certain.
Outcomes = Iterator[Finding | Edit]
Rule = Callable[[CheckInputs], Outcomes]


def examine(
    config: Config,
    origin: str,
    *,
    anatomy: Anatomy | None = None,
    target: TargetFacts | None = None,
    from_gguf: bool = False,
    engine: str | None = None,
) -> CheckInputs:
    """Read as much of a config as can be read. `typed.findings` says what could not."""
    typed = retype(config, origin)
    try:
        spec = read_spec(typed.config, origin, TABLE)
    except ForgeError as failure:  # only the open-ended RoPE objects can still be at fault
        typed = _without_rope_groups(typed, failure.finding)
        spec = read_spec(typed.config, origin, TABLE)
    for name, fault in rope_faults(spec):
        finding = error(
            "config-value-invalid", f"In {origin}, {fault}.", f"Correct or remove {name}."
        )
        typed = _without_rope_groups(typed, finding)
        spec = read_spec(typed.config, origin, TABLE)
    anatomy = _with_target_width(anatomy, spec)
    layout = "gguf" if from_gguf else dialect_of(config)
    return CheckInputs(origin, typed, spec, layout, anatomy, target, engine=engine)


def _with_target_width(anatomy: Anatomy | None, spec: StatedConfig) -> Anatomy | None:
    """Shapes alone count the taps in the drafter's own width; a wider target has fewer."""
    if not (anatomy and anatomy.geometry and spec.target_hidden_size):
        return anatomy
    geometry = anatomy.geometry
    taps, rest = divmod(geometry.num_taps * geometry.hidden_size, spec.target_hidden_size)
    return anatomy if rest else replace(anatomy, geometry=replace(geometry, num_taps=taps))


def error_if(contradiction: object) -> Severity:
    """A fault is an error only where the weights or the target contradict the config."""
    return "error" if contradiction else "warning"


def _without_rope_groups(typed: Typed, finding: Finding) -> Typed:
    keys = (*ROPE_GROUPS, "partial_rotary_factor")
    paths = [prefix + key for prefix in ("", f"{LAYERS}.") for key in keys]
    edits = [Edit(path, NoValue.ABSENT, "unusable") for path in paths if lookup(typed.config, path)]
    config = apply_edits(typed.config, edits)
    return Typed(config, typed.retyped, (*typed.dropped, "rope_theta"), (*typed.findings, finding))
