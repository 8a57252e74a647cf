"""What an export hands to an engine, worked out without writing anything."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.folders import STANDARD_NAMES
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core import files
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.drafters.config_file import ConfigFile
from dflash_forge.drafters.drafter import Drafter, mask_file
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import dissect, variant_named
from dflash_forge.drafters.unfamiliar import UNFAMILIAR
from dflash_forge.engines.effective import VariantSupport
from dflash_forge.engines.engine import Engine, all_engines
from dflash_forge.engines.faults import KnownFault, Requirement, in_words, version_numbers
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch.switch import Switched, switched, with_flags
from dflash_forge.engines.parallel import require_parallel_size
from dflash_forge.engines.release import Release
from dflash_forge.engines.serving import Deployment
from dflash_forge.engines.setup import Launch, Setup, Weights
from dflash_forge.exports.config import as_exported, exported_config
from dflash_forge.exports.folder import GGUF_NAME
from dflash_forge.rules.case import Case
from dflash_forge.rules.engine_view import setup_of, view_of
from dflash_forge.rules.launch import unread_parts
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import served_target

TARGET_PLACEHOLDER = "TARGET.gguf"


@dataclass(frozen=True)
class Plan:
    release: Release
    reading: Reading
    case: Case  # as the engine will find it
    weights: Weights
    launch: Launch
    deployment: Deployment  # its flags are only those that work around a fault
    line: Switched | None  # the user's own, switched to this drafter
    remarks: tuple[Finding, ...]  # on the line, and one for each workaround

    @classmethod
    def of(
        cls,
        case: Case,
        reading: Reading,
        folder: Path,
        drafts: int | None = None,
        tensor_parallel: int = 1,
        target_gguf: files.PathLike | None = None,
    ) -> Plan:
        """For the case's release and launch line. The other arguments win over that line."""
        assert case.release
        release, line, target = case.release, case.launch, case.require_target()
        engine, checkpoint, spec = release.engine, reading.checkpoint, reading.config
        if line and tensor_parallel == 1:
            tensor_parallel = line.tensor_parallel or 1
        _require_servable(engine, spec, target, tensor_parallel)
        is_gguf = engine.serving.layout == "gguf"
        anatomy = as_exported(dissect(checkpoint), checkpoint)
        served, revision = served_target(target)
        deployment = Deployment(
            spec,
            anatomy,
            drafter=str(folder / GGUF_NAME if is_gguf else folder),
            target=_target_gguf(target_gguf, target) if is_gguf else served,
            drafts=_draft_count(drafts, spec, line),
            method=engine.variants.get(anatomy.variant, VariantSupport()).method,
            target_revision=revision,
            tensor_parallel=tensor_parallel,
            mask_embedding=_mask_embedding(checkpoint),
        )
        has_new_gguf = is_gguf and target_gguf is not None
        own = _switched(line, deployment, served, has_new_gguf) if line else None
        remarks = list(own.findings if own else ())
        if target.adapter:
            message = f"The command serves {served}, without the adapter {target.name}."
            fix = (
                "Merge the adapter and pass the result as --target, or add the engine's LoRA flags."
            )
            remarks.append(warning("adapter-not-served", message, fix))
        raw = exported_config(engine.serving.layout, spec, case.config_used.raw, target)
        config = ConfigFile("the exported config", raw)
        exported = Case(Drafter("", None, replace(anatomy, ignored=()), config), target, release)
        launch = Launch(deployment.drafts, own.line.flags if own else {}, tensor_parallel)
        weights = _planned_weights(checkpoint, deployment)
        plan = cls(release, reading, exported, weights, launch, deployment, own, tuple(remarks))
        plan = plan._with_workarounds()
        return replace(plan, line=with_flags(own, plan.deployment.flags)) if own else plan

    @property
    def config(self) -> dict[str, Any]:
        return self.case.drafter.require_config().raw

    @property
    def arguments(self) -> tuple[str, ...]:
        serving = self.release.engine.serving
        return self.line.line.words if self.line else tuple(serving.command(self.deployment))

    @property
    def minimum_version(self) -> Requirement:
        engine = self.release.engine
        return engine.oldest_release(engine.faults_for(self._setup))

    @property
    def findings(self) -> list[Finding]:
        """An error among them refuses the export."""
        objections = self.release.engine.serving.objections(self.deployment)
        found = [*objections, *self.engine_findings(), *self.remarks]
        if TARGET_PLACEHOLDER in self.arguments:
            message = f"{TARGET_PLACEHOLDER} in the command stands for the target's own GGUF file."
            found.append(info("target-gguf-needed", message, "Replace it, or pass --target-gguf."))
        return found

    def engine_findings(self) -> list[Finding]:
        """Read the export as the engine will, and report all that does not arrive."""
        found = view_of(self.release, self.case, self.weights, self.launch).findings
        if self.release.engine.serving.layout == "gguf":
            # Its config rules are those of its own converter, which an export does not go through.
            codes = {fault.code for fault in self.release.faults_for(self._setup)}
            return [each for each in found if each.code in codes]
        fix = "Measure the effect with `dflash-forge probe`, or export for another engine."
        return [replace(each, fix=fix) if each.code == "engine-differs" else each for each in found]

    @property
    def _setup(self) -> Setup:
        return setup_of(self.release.engine, self.case, self.weights, self.launch)

    def _with_workarounds(self) -> Plan:
        """Cure the release's faults. If none was named, older ones' too where that is harmless."""
        plan, engine = self, self.release.engine
        for fault in self.release.faults_for(self._setup):
            plan = plan._worked_around(fault, str(self.release))
        if self.release.is_named:
            return plan
        faults = engine.faults_for(plan._setup)
        oldest = engine.oldest_release([fault for fault in faults if not fault.portable]).version
        for fault in faults:
            if fault.fixed and version_numbers(oldest) < version_numbers(fault.fixed):
                plan = plan._worked_around(fault, f"{engine.title} before {fault.fixed}")
        return plan

    def _worked_around(self, fault: KnownFault, releases: str) -> Plan:
        if not (fault.workaround and (cure := fault.cure(setup := self._setup))):
            return self
        cause = f"{releases} {fault.describe(setup)} ({fault.source})."
        message = f"{cause} The export has {in_words(cure)}."
        remark = Finding(fault.code, "warning" if cure.cost else "info", message, cure.cost)
        added = dict(item for item in cure.flags.items() if item not in self.launch.flags.items())
        return replace(
            self,
            case=self.case.cured(cure),
            launch=replace(self.launch, flags={**self.launch.flags, **added}),
            deployment=replace(self.deployment, flags={**self.deployment.flags, **added}),
            remarks=(*self.remarks, remark),
        )


def launch_line(case: Case, folder: Path, drafts: int, tensor_parallel: int) -> str:
    """The command that serves the case's drafter, once it has been exported to `folder`."""
    return shlex.join(Plan.of(case, case.reading(), folder, drafts, tensor_parallel).arguments)


def require_exportable(checkpoint: Checkpoint, anatomy: Anatomy, engine: Engine) -> None:
    serving = engine.serving
    if not engine.exports(anatomy.variant):
        others = [other.name for other in all_engines() if other.exports(anatomy.variant)]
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


def _require_servable(engine: Engine, spec: ResolvedConfig, target: TargetFacts, gpus: int) -> None:
    if engine.serving.shards:
        require_parallel_size(gpus, spec, target)
    elif gpus != 1:
        message = f"The launch command for {engine.name} has no tensor parallelism."
        raise ForgeError("tensor-parallel-invalid", message, "Leave out --tp.")
    if target.is_gguf and engine.serving.layout != "gguf":
        raise ForgeError(
            "engine-layout",
            f"{target.name} is a GGUF file, which the command for {engine.title} cannot name as "
            "its target.",
            f"Pass {target.base_model or 'the hub id or folder of the model'} as --target.",
        )


def _draft_count(drafts: int | None, spec: ResolvedConfig, line: LaunchLine | None) -> int:
    """A count that the line has for a DFlash drafter stays, if this one's block holds it."""
    most = spec.drafts_per_step
    if drafts is None:
        chosen = line.speculation.drafts if line and line.speculation.is_dflash else None
        return chosen if chosen and 0 < chosen <= most else most
    if not 1 <= drafts <= most:
        raise ForgeError(
            "option-invalid",
            f"A block of {spec.block_size} holds 1 to {most} drafts, not {drafts}.",
            "Give `export --drafts` a number in that range, or leave it out.",
        )
    return int(drafts)


def _switched(line: LaunchLine, to: Deployment, target: str, has_new_gguf: bool) -> Switched:
    result = switched(line, Path(to.drafter), to.drafts, target)
    flags = {}
    if line.syntax.tensor_parallel and to.tensor_parallel != (line.tensor_parallel or 1):
        flags[line.syntax.tensor_parallel] = str(to.tensor_parallel)
    if has_new_gguf:
        flags[line.syntax.target] = to.target
    result = with_flags(result, flags)
    findings = (*result.findings, *result.line.speculation.faults, *unread_parts(line))
    return replace(result, findings=findings)


def _target_gguf(given: files.PathLike | None, target: TargetFacts) -> str:
    if given is not None:
        return str(files.as_path(given).absolute())
    if target.is_gguf and Path(target.name).is_absolute():
        return target.name
    found = list(Path(served_target(target)[0]).glob("*.gguf"))
    return str(found[0]) if len(found) == 1 else TARGET_PLACEHOLDER


def _mask_embedding(checkpoint: Checkpoint) -> Path | None:
    if path := mask_file(checkpoint):
        with files.open_binary(path) as stream:
            if problem := files.impostor(stream.read(512), str(path)):
                raise problem
    return path


def _planned_weights(checkpoint: Checkpoint, deployment: Deployment) -> Weights:
    """The weights as an export leaves them: under names that the engine reads, in one file."""
    tensors = {
        name: replace(tensor, stored_name=name)
        for name, tensor in checkpoint.tensors.items()
        if name not in deployment.anatomy.ignored
    }
    file = Path(STANDARD_NAMES[0])
    folder = {path.name for path in (file, deployment.mask_embedding) if path}
    planned = replace(checkpoint, metadata={}, tensors=tensors, files=(file,), index=None)
    return Weights(planned, frozenset(folder))
