"""The launch command for a drafter, worked out without writing anything."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.open import STANDARD_NAMES
from dflash_forge.checkpoint.table import MASK_FILE, Checkpoint
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core import files, hub
from dflash_forge.core.findings import ForgeError, warning
from dflash_forge.drafters.registry import dissect
from dflash_forge.engines.effective import VariantSupport
from dflash_forge.engines.registry import Release
from dflash_forge.engines.serving import Deployment
from dflash_forge.engines.setup import Flags, Launch, Weights
from dflash_forge.export.config_file import exported_config
from dflash_forge.export.workarounds import Plan, as_exported, with_workarounds
from dflash_forge.targets.facts import TargetFacts

TARGET_PLACEHOLDER = "TARGET.gguf"


def plan_launch(
    release: Release,
    checkpoint: Checkpoint,
    spec: ResolvedConfig,
    target: TargetFacts,
    drafter: str,
    *,
    drafts: int | None = None,
    tensor_parallel: int = 1,
    target_gguf: files.PathLike | None = None,
    original: dict[str, Any] | None = None,
    flags: Flags | None = None,
) -> tuple[Deployment, Plan]:
    """`drafter` is the path that the engine is given, and `original` the config as it was read.

    `flags` are those that the user starts the engine with. The deployment holds only the ones
    that a workaround adds or changes.
    """
    layout, anatomy = release.engine.serving.layout, as_exported(dissect(checkpoint), checkpoint)
    served, revision = served_target(target)
    if target.is_gguf and layout != "gguf":
        raise ForgeError(
            "engine-layout",
            f"{target.name} is a GGUF file, which the command for {release.engine.title} cannot "
            "name as its target.",
            f"Pass {target.base_model or 'the hub id or folder of the model'} as --target.",
        )
    deployment = Deployment(
        spec,
        anatomy,
        drafter=drafter,
        target=_target_gguf(target_gguf, target) if layout == "gguf" else served,
        drafts=_draft_count(drafts, spec),
        method=release.engine.variants.get(anatomy.variant, VariantSupport()).method,
        target_revision=revision,
        tensor_parallel=tensor_parallel,
        mask_embedding=_mask_embedding(checkpoint),
    )
    launch = Launch(deployment.drafts, flags or {}, tensor_parallel)
    config = exported_config(layout, spec, original or {}, target)
    weights = _planned_weights(checkpoint, deployment)
    plan = with_workarounds(
        Plan(release, config, replace(anatomy, ignored=()), weights, target, launch)
    )
    if target.adapter:
        unserved = warning(
            "adapter-not-served",
            f"The command serves {served}, without the adapter {target.name}.",
            "Merge the adapter and pass the result as --target, or add the engine's LoRA flags.",
        )
        plan = replace(plan, findings=(*plan.findings, unserved))
    added = dict(item for item in plan.launch.flags.items() if item not in launch.flags.items())
    return replace(deployment, flags=added), plan


def served_target(target: TargetFacts) -> tuple[str, str | None]:
    """A hub id and its revision, or a folder."""
    where = hub.locate(target.adapter.base if target.adapter else target.name)
    if isinstance(where, hub.Repo):
        return where.id, where.revision
    return str(where if where.is_dir() else where.parent), None


def _draft_count(drafts: int | None, spec: ResolvedConfig) -> int:
    most = spec.drafts_per_step
    if drafts is not None and not 1 <= drafts <= most:
        raise ForgeError(
            "drafts-invalid",
            f"A block of {spec.block_size} holds 1 to {most} drafts, not {drafts}.",
            "Give `export --drafts` a number in that range, or leave it out.",
        )
    return most if drafts is None else int(drafts)


def _target_gguf(given: files.PathLike | None, target: TargetFacts) -> str:
    if given is not None:
        return str(files.as_path(given).absolute())
    if target.is_gguf and Path(target.name).is_absolute():
        return target.name
    found = list(Path(served_target(target)[0]).glob("*.gguf"))
    return str(found[0]) if len(found) == 1 else TARGET_PLACEHOLDER


def _mask_embedding(checkpoint: Checkpoint) -> Path | None:
    if checkpoint.format == "gguf" or checkpoint.folder is None:
        return None
    path = checkpoint.folder / MASK_FILE
    if not files.occupied(path):
        return None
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
