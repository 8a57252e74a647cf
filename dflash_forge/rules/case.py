"""All that is known of one situation, and the one way to open it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import FULL, SLIDING, ResolvedConfig, resolve
from dflash_forge.config.provenance import read_note
from dflash_forge.core import files
from dflash_forge.core.advice import NextSteps
from dflash_forge.core.cure import Cure
from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.config_file import ConfigFile, defaults_used, require_config
from dflash_forge.drafters.drafter import OWN_HEAD, Drafter, open_drafter, open_drafters
from dflash_forge.drafters.inference import require_fit
from dflash_forge.drafters.new_config import inferred_config
from dflash_forge.drafters.own_tables import with_tables_compared
from dflash_forge.drafters.reading import Reading, reading_as_given
from dflash_forge.drafters.reference import Reference, all_references, matching, same_shape
from dflash_forge.drafters.registry import TABLE
from dflash_forge.engines.engine import home_engine
from dflash_forge.engines.launch.line import LaunchLine, read_launch_line
from dflash_forge.engines.launch.models import line_target, release_of, served_drafter
from dflash_forge.engines.release import Release
from dflash_forge.engines.setup import Flags
from dflash_forge.rules.typed_config import TypedConfig
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target

if TYPE_CHECKING:
    from dflash_forge.engines.client import Client, Identity

LARGEST_BLOCK = 256
_HEAD_SIZES = {"num_attention_heads", "num_key_value_heads", "head_dim"}


@dataclass(frozen=True)
class Case:
    """Any part may be absent. What the user named must be usable; what was only found may fail."""

    drafter: Drafter = field(default_factory=lambda: Drafter(""))
    target: TargetFacts | None = None
    release: Release | None = None
    launch: LaunchLine | None = None
    server: Identity | None = None
    added_flags: Flags = field(default_factory=dict)  # that cures have put on the launch line
    notices: tuple[Finding, ...] = ()  # about how the parts were found
    target_error: ForgeError | None = None  # why the target that the config records is absent
    use_references: bool = True  # False: the weights are home-trained, whatever the note says
    rerun: Sequence[str] = ()  # the user's command up to its config, for advice that repeats it
    progress: Progress = field(default=silent, compare=False, repr=False)

    @classmethod
    def open(
        cls,
        drafter: files.PathLike | Drafter | None,
        target: files.PathLike | None = None,
        *,
        config: files.PathLike | None = None,
        weights: files.PathLike | None = None,
        engine: str | None = None,
        command: str | None = None,
        server: Client | None = None,
        download: bool = False,
        progress: Progress = silent,
    ) -> Case:
        """A launch line names the engine, the target and the drafter, unless they are given.

        `download` fetches the drafter's weights, once the target and the server have been found.
        """
        line = None if command is None else read_launch_line(command)
        release = None if engine is None else Release.parse(engine)
        if line:
            release = release_of(line, release)
            drafter = served_drafter(line) if drafter is None else drafter
        if drafter is not None and not isinstance(drafter, Drafter):
            drafter = open_drafter(drafter, config=config, weights=weights)
        case = cls(drafter or Drafter(""), None, release, line, progress=progress)
        if download and not case.drafter.is_own_head:
            case.drafter.require_weights()
        case = case._with_target(target)
        if download:
            case.require_target()
        if server:
            case = case._with_server(server)
        return replace(case, drafter=case.drafter.downloaded(progress)) if download else case

    @classmethod
    def open_each(
        cls,
        drafters: Sequence[files.PathLike],
        target: files.PathLike | None = None,
        *,
        config: files.PathLike | None = None,
        engine: str | None = None,
        server: Client | None = None,
        download: bool = False,
        progress: Progress = silent,
    ) -> list[Case]:
        """Drafters to measure on one target, which any may record. `config` is the first's."""
        opened = open_drafters(drafters, config=config)
        recording = (d for d in opened if not target and d.config and d.config.recorded_target)
        leader = next(recording, opened[0])
        first = cls.open(leader, target, engine=engine, server=server, progress=progress)
        first.require_target()
        return [replace(first, drafter=d.downloaded(progress) if download else d) for d in opened]

    def _with_target(self, given: files.PathLike | None) -> Case:
        facts, notices = line_target(self.launch, given) if self.launch else (None, [])
        case, file = replace(self, notices=tuple(notices)), self.drafter.config
        if facts or given is not None:
            return replace(case, target=facts or load_target(given or ""))
        try:
            recorded = file.recorded_target if file else None
            return case if recorded is None else replace(case, target=load_target(recorded))
        except ForgeError as failure:
            return replace(case, target_error=failure)

    def _with_server(self, client: Client) -> Case:
        """The server gives the release, unless the user named one, or another engine."""
        name = self.target.name if self.target else None
        client.connect(name)
        try:
            server = client.identify(target=name)
        except ForgeError:
            return self  # it answers, and can write replies, but no rule is about it
        named = self.release
        is_overruled = named and (named.is_named or named.engine is not server.release.engine)
        return replace(self, server=server, release=named if is_overruled else server.release)

    def with_config(self, raw: dict[str, Any], origin: str | None = None) -> Case:
        """The same case under other keys. They replace the file's, unless they have an `origin`."""
        file = self.drafter.config
        file = (
            replace(file, raw=raw) if file and not origin else ConfigFile(origin or "config", raw)
        )
        return replace(self, drafter=replace(self.drafter, config=file))

    def with_tables_compared(self) -> Case:
        """Knowing which of the drafter's tables are copies of the target's. This reads values."""
        if not (self.drafter.anatomy and self.target):
            return self
        weights = self.drafter.require_weights()
        anatomy, found = with_tables_compared(*weights, self.target, self.progress)
        drafter = replace(self.drafter, anatomy=anatomy)
        return replace(self, drafter=drafter, notices=(*self.notices, *found))

    def cured(self, *cures: Cure) -> Case:
        """The case as it would be afterwards, to be checked again. No command is run."""
        case = self
        for cure in cures:
            if cure.keys:
                case = case.with_config(cure.applied_to(case.drafter.require_config().raw))
            release = Release.parse(cure.release) if cure.release else case.release
            case = replace(case, release=release, added_flags={**case.added_flags, **cure.flags})
        return case

    def require_target(self) -> TargetFacts:
        if self.target:
            return self.target
        file = self.drafter.config
        raise self.target_error or ForgeError(
            "target-not-given",
            f"No target was given{f', and {file.origin} records none' if file else ''}.",
            "Pass --target with the hub id or folder of the model that the drafter serves.",
        )

    def require_config(self) -> TypedConfig:
        return self.config or TypedConfig(self.drafter.require_config())

    @cached_property
    def config(self) -> TypedConfig | None:
        return TypedConfig(self.drafter.config) if self.drafter.config else None

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The drafter's tensors, unless they are amiss."""
        return self.drafter.checkpoint if self.drafter.anatomy else None

    @cached_property
    def anatomy(self) -> Anatomy | None:
        """Shapes alone count the taps in the drafter's own width; a wider target has fewer."""
        anatomy, width = self.drafter.anatomy, self.config and self.config.spec.target_hidden_size
        if not (anatomy and (geometry := anatomy.geometry) and width):
            return anatomy
        taps, rest = divmod(geometry.num_taps * geometry.hidden_size, width)
        return anatomy if rest else replace(anatomy, geometry=replace(geometry, num_taps=taps))

    @property
    def geometry(self) -> Geometry | None:
        return self.anatomy.geometry if self.anatomy else None

    @property
    def engine_name(self) -> str | None:
        return self.release.engine.name if self.release else None

    @property
    def is_strictly_typed(self) -> bool:
        """Whether a refusal by transformers' config class stops the engine, as it does most."""
        return self.release is None or self.release.engine.strictly_typed

    @property
    def target_depth(self) -> int | None:
        """The target's; failing that the config's, unless that is just the number of taps."""
        if self.target:
            return self.target.num_hidden_layers
        config = self.require_config()
        spec = config.spec
        if config.layout == "gguf":  # it has no key for that, but the records of its shape have
            depths = {reference.values.get("num_target_layers") for reference in self.references}
            return depths.pop() if len(depths) == 1 else None
        is_count = spec.num_target_layers == len(spec.target_layer_ids or ())
        return None if is_count else spec.num_target_layers

    @cached_property
    def is_copied(self) -> bool:
        """One wrong size is a slip. With several, the config is another drafter's."""
        if self.geometry is None:
            return False
        claimed = asdict(self.require_config().claimed_anatomy)["geometry"]
        wrong = {
            name for name, size in asdict(self.geometry).items() if claimed[name] not in (0, size)
        }
        return len(wrong - _HEAD_SIZES) + bool(wrong & _HEAD_SIZES) > 1

    @cached_property
    def resolved(self) -> ResolvedConfig:
        """What the config means to the engine whose layout it has. Every command uses this."""
        config = self.require_config()
        known = resolve(config.spec, self.anatomy, self.target)
        # Default taps and layer types follow from these two.
        depths = {
            config.place("num_hidden_layers"): known.get("num_hidden_layers"),
            "num_target_layers": known.get("num_target_layers"),
        }
        filled = Cure(keys={path: depth for path, depth in depths.items() if depth})
        loaded = home_engine(config.layout).read(filled.applied_to(config.keys), self.target)
        return resolve(config.spec, self.anatomy, self.target, loaded.defaults())

    @cached_property
    def references(self) -> tuple[Reference, ...]:
        """The recorded drafters that these weights may be: of this shape, for such a target."""
        config = self.require_config()
        if config.note.home_trained or not self.use_references:
            return ()
        spec, anatomy = config.spec, self.anatomy or config.claimed_anatomy
        if self.target:
            matches = matching(anatomy, self.target)
            alike = matches.exact or matches.lookalike
        else:
            alike = tuple(
                reference
                for reference in all_references()
                if reference.origin != "user-checkpoint"
                and same_shape(reference, anatomy)
                and reference.values.get("vocab_size") in (None, spec.vocab_size)
            )
        if config.is_measured("target_layer_ids"):
            return tuple(r for r in alike if r.values["target_layer_ids"] == spec.target_layer_ids)
        return alike

    @property
    def next_steps(self) -> NextSteps:
        config = self.config
        recorded = config.recorded_target if config else None
        target = self.target.name if self.target else recorded
        weights = self.anatomy.source if self.anatomy else None
        return NextSteps(weights, target, config.path if config else None)

    def how_to_tell(self, name: str) -> str:
        """The advice for a value that no shape shows."""
        config, steps = self.require_config(), self.next_steps
        is_edited = name in (config.note.measured or {})
        if config.is_measured(name) or (config.is_recovered and not is_edited):
            return f"recover has been run. Check its result: `{steps.smoke()}`"
        if name == "target_layer_ids":
            return f"Read the taps from the weights: `{steps.recover_taps()}`"
        return f"Measure it: `{steps.recover()}`"

    @cached_property
    def config_used(self) -> ConfigFile:
        """The drafter's config. Bare weights get an inferred one, and an MTP head its target's."""
        if self.drafter.variant.name == OWN_HEAD:
            return require_config(self.require_target().name)
        weights = self.drafter.require_weights()
        return self.drafter.config or inferred_config(*weights, self.require_target())

    @property
    def config_source(self) -> str:
        is_inferred = self.drafter.config is None and self.drafter.variant.name != OWN_HEAD
        return "inferred" if is_inferred else self.config_used.origin

    def reading(self, raw_last_tap: bool = False) -> Reading:
        """The config as written, complete. Refuses what cannot run on these weights and target."""
        return replace(self._as_written[0], raw_last_tap=raw_last_tap)

    @property
    def reading_findings(self) -> tuple[Finding, ...]:
        """What had to be inferred, or left to a default, to make the reading."""
        return self._as_written[1]

    @cached_property
    def _as_written(self) -> tuple[Reading, tuple[Finding, ...]]:
        target = self.require_target()
        if self.drafter.variant.runs_as_given:
            return reading_as_given(self.drafter, target, self.progress)
        checkpoint, anatomy = self.drafter.require_weights()
        geometry, file = require_fit(anatomy, target, checkpoint.source), self.config_used
        case = replace(self, drafter=replace(self.drafter, config=file))
        case.require_config().require_usable()
        read_note(file.raw, file.origin)
        _require_shapes(case.resolved, file.origin, anatomy)
        spec = case.resolved.replace(variant=anatomy.variant, vocab_size=target.vocab_size)
        _require_values(spec, file.origin, geometry, target)
        findings = defaults_used(spec, file.origin) if self.config else file.findings
        return Reading(checkpoint, spec), tuple(findings)


def _require_shapes(spec: ResolvedConfig, origin: str, anatomy: Anatomy) -> None:
    for name in TABLE.fixed_by("shape"):
        shown = anatomy.config_values.get(name)
        if shown is not None and spec.get(name) != shown:
            raise ForgeError(
                "shape-mismatch",
                f"{origin} says {name} is {spec.get(name)}, but the weights show {shown}.",
                "`dflash-forge validate --fix` corrects what the shapes prove.",
            )


def _require_values(
    spec: ResolvedConfig, origin: str, geometry: Geometry, target: TargetFacts
) -> None:
    def check(name: str, holds: bool, wanted: str) -> None:
        if not holds:
            is_stated = spec.origins[name] == "stated"
            stated = f"sets {name} to {spec.get(name)}" if is_stated else f"has no {name}"
            raise ForgeError(
                "config-value-invalid" if is_stated else "config-key-missing",
                f"{origin} {stated}; to run, it needs {wanted}.",
                "Correct it, or write a new config with `dflash-forge infer-config`.",
            )

    for name in spec.missing:
        check(name, False, "the value from training")
    taps, depth, kinds = spec.target_layer_ids, target.num_hidden_layers, spec.layer_types
    fitting = len(taps) == geometry.num_taps and all(0 <= tap < depth for tap in taps)
    check("target_layer_ids", fitting, f"{geometry.num_taps} layers from 0 to {depth - 1}")
    rows = range(target.vocab_size)
    check("mask_token_id", spec.mask_token_id in rows, f"a token id below {len(rows)}")
    check("block_size", 2 <= spec.block_size <= LARGEST_BLOCK, f"a size from 2 to {LARGEST_BLOCK}")
    layers = geometry.num_hidden_layers
    listed = len(kinds) == layers and set(kinds) <= {FULL, SLIDING}
    check("layer_types", listed, f"{FULL} or {SLIDING} for each of {layers} layers")
    rotary = int(geometry.head_dim * spec.partial_rotary_factor)
    wanted = f"a factor that rotates an even number of the {geometry.head_dim} dimensions of a head"
    check("partial_rotary_factor", rotary in range(2, geometry.head_dim + 1, 2), wanted)
