"""What an export hands to an engine, worked out without writing anything."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.folders import STANDARD_NAMES
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core import files
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.drafters.drafter import ConfigFile, Drafter, mask_file
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import UNFAMILIAR, dissect, variant_named
from dflash_forge.engines.effective import VariantSupport
from dflash_forge.engines.engine import Engine, all_engines
from dflash_forge.engines.faults import KnownFault, Requirement, in_words
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch.mistakes import of_a_fork
from dflash_forge.engines.launch.switch import switched, with_flags
from dflash_forge.engines.release import Release
from dflash_forge.engines.serving import Deployment, Schedule, require_parallel_size
from dflash_forge.engines.setup import Launch, Setup, Weights
from dflash_forge.engines.versions import version_numbers
from dflash_forge.exports.config import as_exported, exported_config
from dflash_forge.exports.folder import GGUF_NAME
from dflash_forge.rules.case import Case
from dflash_forge.rules.cure_trials import Adviser
from dflash_forge.rules.engine_view import setup_of, view_of
from dflash_forge.rules.launch import unread_parts
from dflash_forge.rules.launch_file import arguments_arrive, container_sees
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import served_target

TARGET_PLACEHOLDER = "TARGET.gguf"


class Plan:
    """For the case's release and launch line. The other arguments win over that line."""

    def __init__(
        self,
        case: Case,
        reading: Reading,
        folder: Path,
        drafts: int | None = None,
        tensor_parallel: int | None = None,
        target_gguf: files.PathLike | None = None,
        schedule: Schedule = (),
    ) -> None:
        assert case.release
        self.release, self.engine = case.release, case.release.engine
        self.reading, self.target, self.line = reading, case.require_target(), case.launch
        self.is_gguf = self.engine.serving.layout == "gguf"
        of_line = (self.line and self.line.tensor_parallel) or 1
        gpus = of_line if tensor_parallel is None else tensor_parallel
        self._require_servable(gpus, schedule)
        self.anatomy = as_exported(dissect(reading.checkpoint), reading.checkpoint)
        served, revision = served_target(self.target)
        self.deployment = Deployment(
            drafter=str(folder / GGUF_NAME if self.is_gguf else folder),
            target=_target_gguf(target_gguf, self.target) if self.is_gguf else served,
            target_revision=revision,
            drafts=_draft_count(drafts, reading.config, self.line, schedule),
            method=self.engine.variants.get(self.anatomy.variant, VariantSupport()).method,
            tensor_parallel=gpus,
            schedule=schedule,
        )
        self.mask_file = _mask_file(reading.checkpoint)
        self.remarks: list[Finding] = []
        if self.line:
            has_new_gguf = self.is_gguf and target_gguf is not None
            self._switch(self.line, served, tensor_parallel, has_new_gguf=has_new_gguf)
        if self.target.adapter:
            message = f"The command serves {served}, without the adapter {self.target.name}."
            fix = (
                "Merge the adapter and pass the result as --target, or add the engine's LoRA flags."
            )
            self.remarks.append(warning("adapter-not-served", message, fix))

        # What the engine will find.
        layout, original = self.engine.serving.layout, case.config_used.raw
        raw = exported_config(layout, reading.config, original, self.target)
        file = ConfigFile("the exported config", raw)
        drafter = Drafter("", anatomy=replace(self.anatomy, ignored=()), config=file)
        self.case = Case(drafter, self.target, self.release)
        self.weights = self._exported_weights()
        self._work_around_faults()

    @property
    def config_json(self) -> dict[str, Any]:
        return self.case.drafter.require_config().raw

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.line.words if self.line else tuple(self.engine.serving.command(self.deployment))

    @property
    def minimum_version(self) -> Requirement:
        return self.engine.requirement(self._avoidable_faults)

    @property
    def findings(self) -> list[Finding]:
        """An error among them refuses the export."""
        objections = self.engine.objections(self.reading.config, self.anatomy)
        found = [*objections, *self.engine_findings(), *self.remarks]
        if TARGET_PLACEHOLDER in self.arguments:
            message = f"{TARGET_PLACEHOLDER} in the command stands for the target's own GGUF file."
            found.append(info("target-gguf-needed", message, "Replace it, or pass --target-gguf."))
        return found

    def engine_findings(self, on_disk: Weights | None = None) -> list[Finding]:
        """Read the export as the engine will, and report all that does not arrive."""
        diagnose = partial(self._read_by_engine, on_disk or self.weights)
        found = diagnose(self.case)
        return list(map(Adviser(self.case, found, diagnose).advised, found))

    def _read_by_engine(self, weights: Weights, case: Case) -> list[Finding]:
        assert case.release
        view = view_of(case.release, case, weights, self._launch)
        if self.is_gguf:
            # Its config rules are those of its own converter, which an export does not go through.
            codes = {fault.code for fault in case.release.faults_for(self._setup)}
            return [each for each in view.findings if each.code in codes or each is view.caveat]
        fix = "Measure the effect with `dflash-forge probe`, or export for another engine."
        return [replace(f, fix=fix) if f.code == "engine-differs" else f for f in view.findings]

    @property
    def _avoidable_faults(self) -> list[KnownFault]:
        """A mere risk that the newest release has too is no reason for an older one."""
        faults = self.engine.faults_for(self._setup)
        return [fault for fault in faults if fault.fixed or fault.effect != "risks"]

    @property
    def _launch(self) -> Launch:
        flags = {**(self.line.flags if self.line else {}), **self.deployment.flags}
        if self.deployment.schedule and not self.line:
            flag, words = self.engine.serving.schedule[0], self.arguments
            flags[flag] = words[words.index(flag) + 1]
        return Launch(self.deployment.drafts, flags, self.deployment.tensor_parallel)

    @property
    def _setup(self) -> Setup:
        return setup_of(self.engine, self.case, self.weights, self._launch)

    def _require_servable(self, gpus: int, schedule: Schedule) -> None:
        engine, target = self.engine, self.target
        if schedule and not engine.serving.schedule:
            message = f"{engine.title} cannot choose a DFlash drafter's count by the batch size."
            raise ForgeError("engine-cannot-express", message, "Leave out the schedule.")
        if engine.serving.shards:
            require_parallel_size(gpus, self.reading.config, target)
        elif gpus != 1:
            message = f"The launch command for {engine.name} has no tensor parallelism."
            raise ForgeError("tensor-parallel-invalid", message, "Leave out --tp.")
        if target.is_gguf and not self.is_gguf:
            raise ForgeError(
                "engine-layout",
                f"{target.name} is a GGUF file, which the command for {engine.title} cannot name "
                "as its target.",
                f"Pass {target.base_model or 'the hub id or folder of the model'} as --target.",
            )

    def _switch(
        self, former: LaunchLine, served: str, gpus: int | None, *, has_new_gguf: bool
    ) -> None:
        """Make the user's own line serve this drafter."""
        deployment, syntax, flags = self.deployment, former.syntax, {}
        line, changes = switched(former, Path(deployment.drafter), deployment.drafts, served)
        if syntax.tensor_parallel and gpus not in (None, former.tensor_parallel):
            flags[syntax.tensor_parallel] = str(deployment.tensor_parallel)
        if has_new_gguf:
            flags[syntax.target] = deployment.target
        if deployment.schedule:
            flag = (serving := self.engine.serving).schedule[0]
            flags[flag] = serving.scheduled(line.flags[flag] or "", deployment.schedule)
        self.line = with_flags(line, flags)
        if former.workload:
            message = f"The printed text replaces {former.path or 'your file'}, which is unchanged."
            changes.append(info("launch-line-changed", message, "Save it in the same folder."))
        self.remarks += [*changes, *self.line.speculation.faults, *unread_parts(former)]
        self.remarks += _faults_that_stay(former, self.line)

    def _exported_weights(self) -> Weights:
        """Under names that the engine reads, in one file."""
        checkpoint, file = self.reading.checkpoint, Path(STANDARD_NAMES[0])
        tensors = {
            name: replace(tensor, stored_name=name)
            for name, tensor in checkpoint.tensors.items()
            if name not in self.anatomy.ignored
        }
        planned = replace(
            checkpoint, metadata={}, tensors=tensors, files=(file,), index=None, is_state_dict=False
        )
        return Weights(planned, frozenset(path.name for path in (file, self.mask_file) if path))

    def _work_around_faults(self) -> None:
        """The release's. If none was named, older ones' too where that is harmless."""
        for fault in self.release.faults_for(self._setup):
            self._work_around(fault, self.release)
        if not self.release.is_named:
            faults = self._avoidable_faults
            oldest = self.engine.requirement([fault for fault in faults if not fault.portable])
            for fault in faults:
                if fault.fixed and version_numbers(oldest.version) < version_numbers(fault.fixed):
                    self._work_around(fault)
        if self.line:
            self.line = with_flags(self.line, self.deployment.flags)

    def _work_around(self, fault: KnownFault, release: Release | None = None) -> None:
        if not (fault.workaround and (cure := fault.cure(setup := self._setup))):
            return
        does, older = fault.describe(setup), f"{self.engine.title} before {fault.fixed}"
        cause = f"{release} {release.hedged(fault, does)}" if release else f"{older} {does}"
        report = warning if cure.cost else info
        message = f"{cause} ({fault.source}). The export has {in_words(cure)}."
        self.remarks.append(report(fault.code, message, cure.cost))
        self.case, present = self.case.cured(cure), self._launch.flags.items()
        self.deployment.flags.update(flag for flag in cure.flags.items() if flag not in present)


def _faults_that_stay(former: LaunchLine, line: LaunchLine) -> list[Finding]:
    """validate would name them in the printed line. Our own folder is not there to look at yet."""
    before = {each.message for each in arguments_arrive.check(former)}
    kept = [*of_a_fork(line), *(f for f in arguments_arrive.check(line) if f.message in before)]
    kept += [each for each in container_sees.check(line) if each.severity == "error"]
    return [replace(each, severity="warning", evidence=()) for each in kept]


def require_exportable(checkpoint: Checkpoint, anatomy: Anatomy, engine: Engine) -> None:
    serving = engine.serving
    if anatomy.variant not in engine.variants:
        others = [other.name for other in all_engines() if anatomy.variant in other.variants]
        fix = f"Export it for {' or '.join(others)}." if others else "Name a DFlash drafter."
        if anatomy.variant == UNFAMILIAR.name:
            fix = "Serve the folder as its trainer wrote it; `dflash-forge validate` checks that."
        raise ForgeError(
            "variant-unsupported",
            f"{checkpoint.source} is {variant_named(anatomy.variant).title}, "
            f"which cannot be exported for {engine.name}.",
            fix,
        )
    for finding in anatomy.findings:
        if finding.code == "tensor-unknown" and not serving.skips_unknown_tensors:
            raise ForgeError(
                "engine-cannot-express",
                f"{finding.message} {engine.name} would fail to load them.",
                "Save the drafter without them, or export for another engine.",
            )
    lacks_t2d = anatomy.draft_vocab_size and "t2d" not in checkpoint.tensors
    if lacks_t2d and serving.layout == "speculators":
        message = f"speculators needs t2d beside d2t, and {checkpoint.source} lacks it."
        raise ForgeError("tensor-missing", message, "Export the checkpoint that has both.")


def _draft_count(
    drafts: int | None, config: ResolvedConfig, line: LaunchLine | None, schedule: Schedule
) -> int:
    """A count that the line has for a DFlash drafter stays, if this one's block holds it."""
    most = config.drafts_per_step
    if schedule:
        largest, limit = max(count for *_, count in schedule), min(drafts or most, most)
        if not 1 <= largest <= limit:
            message = f"The largest count in the schedule must be 1 to {limit}, not {largest}."
            raise ForgeError("option-invalid", message, "Change it, or leave out the schedule.")
        drafts = largest if drafts is None else drafts
    if drafts is None:
        chosen = line.speculation.drafts if line and line.speculation.is_dflash else None
        return chosen if chosen and 0 < chosen <= most else most
    if not 1 <= drafts <= most:
        raise ForgeError(
            "option-invalid",
            f"A block of {config.block_size} holds 1 to {most} drafts, not {drafts}.",
            "Give `export --drafts` a number in that range, or leave it out.",
        )
    return int(drafts)


def _target_gguf(given: files.PathLike | None, target: TargetFacts) -> str:
    if given is not None:
        return str(files.as_path(given).absolute())
    if target.is_gguf and Path(target.name).is_absolute():
        return target.name
    found = list(Path(served_target(target)[0]).glob("*.gguf"))
    return str(found[0]) if len(found) == 1 else TARGET_PLACEHOLDER


def _mask_file(checkpoint: Checkpoint) -> Path | None:
    if path := mask_file(checkpoint):
        with files.open_binary(path) as stream:
            if problem := files.impostor(stream.read(512), str(path)):
                raise problem
    return path
