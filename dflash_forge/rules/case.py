"""All that is known of one situation, and the one way to open it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.checkpoint.memory import CONFIG, Source
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import ResolvedConfig, resolve
from dflash_forge.config.provenance import read_note
from dflash_forge.config.rope import rope_faults
from dflash_forge.core import files, hub
from dflash_forge.core.advice import NextSteps
from dflash_forge.core.findings import Cure, Finding, ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.drafter import (
    CONFIG_NAME,
    OWN_HEAD,
    ConfigFile,
    Drafter,
    defaults_used,
    drafter_in,
    open_drafter,
    open_drafters,
    require_config,
)
from dflash_forge.drafters.inference import require_fit
from dflash_forge.drafters.new_config import inferred_config
from dflash_forge.drafters.overrides import impossibility
from dflash_forge.drafters.own_tables import with_tables_compared
from dflash_forge.drafters.reading import Reading, reading_as_given
from dflash_forge.drafters.reference import Reference, all_references, matching, same_shape
from dflash_forge.drafters.registry import TABLE
from dflash_forge.engines.engine import home_engine
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch.named import line_target, release_of, served_drafter
from dflash_forge.engines.launch.read import read_launch_line
from dflash_forge.engines.release import Release
from dflash_forge.engines.server import ServedModels
from dflash_forge.engines.setup import Flags
from dflash_forge.rules.typed_config import TypedConfig
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import TargetLike, load_target

if TYPE_CHECKING:
    from dflash_forge.engines.client import Client, Identity
    from dflash_forge.engines.logs.log import Log
    from dflash_forge.measure.prober import Probed
    from dflash_forge.measure.reports import AnyReport

LARGEST_BLOCK = 256


@dataclass(frozen=True)
class Case:
    """Any part may be absent. What the user named must be usable; what was only found may fail."""

    drafter: Drafter = field(default_factory=lambda: Drafter(""))
    target: TargetFacts | None = None
    release: Release | None = None
    launch: LaunchLine | None = None
    server: Identity | None = None
    log: Log | None = None
    probed: Probed | None = None  # the server's acceptance, as it was asked or as it logged it
    reports: tuple[tuple[str, AnyReport], ...] = ()  # each with the name of its file
    added_flags: Flags = field(default_factory=dict)  # that cures have put on the launch line
    notices: tuple[Finding, ...] = ()  # about how the parts were found
    target_error: ForgeError | None = None  # why the target that the config records is absent
    use_references: bool = True  # False: the weights are home-trained, whatever the note says
    rerun: Sequence[str] = ()  # the user's command up to its config, for advice that repeats it
    progress: Progress = field(default=silent, compare=False, repr=False)

    @classmethod
    def open(
        cls,
        drafter: Source | Drafter | None,
        target: TargetLike | None = None,
        *,
        config: Source | None = None,
        weights: Source | None = None,
        engine: str | None = None,
        command: str | LaunchLine | None = None,
    ) -> Case:
        """A launch line names the engine, the target and the drafter, unless they are given."""
        line = command
        if not isinstance(line, LaunchLine | None):
            line = read_launch_line(files.path_text(line))
        release = None if engine is None else Release.parse(engine)
        of_release: list[Finding] = []
        if drafter is not None and not isinstance(drafter, Drafter):
            drafter = drafter_in(drafter)
        if line:
            release, of_release = release_of(line, release)
            drafter = served_drafter(line) if drafter is None else drafter
        if drafter is not None and not isinstance(drafter, Drafter):
            drafter = open_drafter(drafter, config=config, weights=weights)
        facts, notices = line_target(line, target) if line else (None, [])
        if facts is None and target is not None:
            facts = load_target(target)
        case = cls(drafter or Drafter(""), facts, release, line, notices=(*of_release, *notices))
        try:
            if facts is None and (name := case.drafter.target_name):
                return replace(case, target=load_target(name))
        except ForgeError as failure:
            return replace(case, target_error=failure)
        return case

    @classmethod
    def open_each(
        cls,
        drafters: Sequence[Source],
        target: TargetLike | None = None,
        *,
        config: Source | None = None,
        engine: str | None = None,
        server: Client | None = None,
        download: bool = False,
        progress: Progress = silent,
    ) -> list[Case]:
        """Drafters to measure on one target, which any may record. `config` is the first's.

        `download` fetches their weights, once the target and the server have been found.
        """
        opened = open_drafters(drafters, config=config)
        recording = (d for d in opened if target is None and d.target_name)
        case = cls.open(next(recording, opened[0]), target, engine=engine)
        case.require_target()
        if server:
            case = case._with_server(server)
        ready = [drafter.downloaded(progress) for drafter in opened] if download else opened
        return [replace(case, drafter=drafter, progress=progress) for drafter in ready]

    def _with_server(self, client: Client) -> Case:
        """The server gives the release, unless the user named one, or another engine."""
        name = self.require_target().name
        client.connect(name)
        try:
            server = client.identify(target=name)
        except ForgeError:
            return self  # it answers, and can write replies, but no rule is about it
        named = self.release
        is_overruled = named and (named.is_named or named.engine is not server.release.engine)
        return replace(self, server=server, release=named if is_overruled else server.release)

    def with_config(self, config: ConfigFile | dict[str, Any]) -> Case:
        """The same case under another config, or under other keys in place of its file's."""
        if isinstance(config, dict):
            config = replace(self.drafter.config or ConfigFile("config", {}), raw=config)
        return replace(self, drafter=replace(self.drafter, config=config))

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
        anatomy, width = self.drafter.anatomy, self.config and self.config.stated.target_hidden_size
        if not (anatomy and (geometry := anatomy.geometry) and width):
            return anatomy
        taps, rest = divmod(geometry.num_taps * geometry.hidden_size, width)
        return anatomy if rest else replace(anatomy, geometry=replace(geometry, num_taps=taps))

    @property
    def geometry(self) -> Geometry | None:
        return self.anatomy.geometry if self.anatomy else None

    @property
    def lacking(self) -> tuple[str, ...]:
        """Which of the two things that a config is checked against are absent."""
        parts = {"weights": self.geometry, "target": self.target}
        return tuple(name for name, part in parts.items() if not part)

    @property
    def engine_name(self) -> str | None:
        return self.release.engine.name if self.release else None

    @cached_property
    def resolved(self) -> ResolvedConfig:
        """What the config means to the engine whose layout it has. Every command uses this."""
        config = self.require_config()
        known = resolve(config.stated, self.anatomy, self.target)
        # Default taps and layer types follow from these two.
        depths = {
            config.place("num_hidden_layers"): known.get("num_hidden_layers"),
            "num_target_layers": known.get("num_target_layers"),
        }
        filled = Cure(keys={path: depth for path, depth in depths.items() if depth})
        loaded = home_engine(config.layout).read(filled.applied_to(config.keys), self.target)
        return resolve(config.stated, self.anatomy, self.target, loaded.defaults())

    @cached_property
    def references(self) -> tuple[Reference, ...]:
        """The recorded drafters that these weights may be: of this shape, for such a target."""
        config = self.require_config()
        if config.note.home_trained or not self.use_references:
            return ()
        stated, anatomy = config.stated, self.anatomy or config.claimed_anatomy
        if self.target:
            matches = matching(anatomy, self.target)
            alike = matches.exact or matches.lookalike
        else:
            alike = tuple(
                reference
                for reference in all_references()
                if reference.origin != "user-checkpoint"
                and same_shape(reference, anatomy)
                and reference.values.get("vocab_size") in (None, stated.vocab_size)
            )
        if config.is_measured("target_layer_ids"):
            return tuple(r for r in alike if r.values["target_layer_ids"] == config.taps)
        return alike

    @property
    def is_copied(self) -> bool:
        """One wrong size is a slip. With several, the config is another drafter's."""
        if self.geometry is None:
            return False
        claimed, true = vars(self.require_config().claimed_anatomy.geometry), vars(self.geometry)
        wrong = {name for name, size in true.items() if claimed[name] not in (0, size)}
        of_heads = {"num_attention_heads", "num_key_value_heads", "head_dim"}  # one slip
        return len(wrong - of_heads) + bool(wrong & of_heads) > 1

    @cached_property
    def starting_afresh(self) -> str:
        """The advice for a config that is past repair. The target that it records may be, too."""
        steps, geometry = self.next_steps, self.geometry
        if geometry and not (self.target and self.target.hidden_size == geometry.hidden_size):
            steps = replace(steps, target=None)
        return f"Write a config for these weights: `{steps.infer_config()}`"

    @cached_property
    def served(self) -> ServedModels:
        """What the server says that it runs, or else its line or its log. It may not be here."""
        said = [self.server.served] if self.server else []
        for line in filter(None, [self.launch, self.log.launch if self.log else None]):
            method, names = line.speculation.method, (line.speculation.drafter, line.target)
            if line.has_drafter_for_target:
                names = line.target, None
            method = "dflash" if line.speculation.is_dflash else method and method.lower()
            drafter = names[0] and line.on_this_machine(names[0], line.speculation.drafter_revision)
            said.append(ServedModels(method, drafter, names[1] and line.on_this_machine(names[1])))
        if self.log:
            said.append(ServedModels(None, self.log.drafter, self.log.target))
        return ServedModels(*(next(filter(None, each), None) for each in zip(*said, strict=True)))

    @property
    def may_serve_dflash(self) -> bool:
        return self.served.may_be_dflash and (not self.launch or any(self.served[:2]))

    @property
    def next_steps(self) -> NextSteps:
        if not self.drafter.name:  # for the machine that has the files
            _, drafter, target = self.served
            is_folder = drafter and not (hub.is_hub_id(drafter) or drafter.endswith(".gguf"))
            path = f"{drafter}/{CONFIG_NAME}" if is_folder else None
            return NextSteps(drafter, self.target.name if self.target else target, path)
        config = self.config
        recorded = config.recorded_target if config else None
        target = self.target.name if self.target else recorded or self.served.target
        weights = self.anatomy.source if self.anatomy else None
        given = (CONFIG if config.origin == CONFIG else config.path) if config else None
        return NextSteps(weights, target, given)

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
        require_fit(anatomy, target, checkpoint.source)
        case = self.with_config(file := self.config_used)
        case.require_config().require_usable()
        read_note(file.raw, file.origin)
        config = case.resolved.replace(variant=anatomy.variant, vocab_size=target.vocab_size)
        _require_runnable(config, case)
        findings = defaults_used(config, file.origin) if self.config else file.findings
        return Reading(checkpoint, config), tuple(findings)


def _require_runnable(config: ResolvedConfig, case: Case) -> None:
    """The rules judge what a file states. This judges what would run, its defaults included."""
    anatomy, target = case.drafter.require_weights()[1], case.require_target()
    origin, steps = case.require_config().origin, case.next_steps

    def refuse(name: str, fault: str) -> NoReturn:
        is_stated = config.origins[name] == "stated"
        said = f"sets {name} to {config.get(name)}, which" if is_stated else f"has no {name}, which"
        if config.origins[name] == "default":
            said = f"has no {name}, and its default, {config.get(name)},"
        raise ForgeError(
            "config-value-invalid" if is_stated else "config-key-missing",
            f"{origin} {said} {fault}.",
            f"Correct it, or write a new config: `{steps.infer_config()}`",
        )

    for name in TABLE.fixed_by("shape"):
        if (shown := anatomy.config_values.get(name)) not in (None, config.get(name)):
            message = f"{origin} says {name} is {config.get(name)}, but the weights show {shown}."
            if case.is_copied or not steps.config:
                raise ForgeError("shape-mismatch", message, case.starting_afresh)
            fix = f"Correct what the shapes prove: `{steps.repair()}`"
            raise ForgeError("shape-mismatch", message, fix)
    for name in config.missing:
        refuse(name, "is needed, and has no default")
    assert anatomy.geometry
    for name in ("target_layer_ids", "mask_token_id", "block_size", "layer_types"):
        if fault := impossibility(name, config[name], anatomy.geometry, target):
            refuse(name, fault)
    if config.block_size > LARGEST_BLOCK:
        refuse("block_size", f"is over {LARGEST_BLOCK}, the largest that is run here")
    for name, fault in rope_faults(config):
        refuse(name, f"does not fit the weights: {fault}")
