# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.export.plan import TARGET_PLACEHOLDER as TARGET_PLACEHOLDER
from dflash_forge.export.plan import served_target as served_target
from dflash_forge.export.plan import _draft_count as _draft_count
from dflash_forge.export.plan import _target_gguf as _target_gguf
from dflash_forge.export.plan import _mask_embedding as _mask_embedding
from dflash_forge.export.plan import _planned_weights as _planned_weights

__all__ = [
    "TARGET_PLACEHOLDER",
    "served_target",
    "_draft_count",
    "_target_gguf",
    "_mask_embedding",
    "_planned_weights",
]


def plan_launch(release, checkpoint, spec, target, drafter, *, drafts, tensor_parallel, original):
    from pathlib import Path
    from dflash_forge.export.plan import Case, Drafter, ConfigFile, Plan, Reading

    case = Case(Drafter.of(checkpoint, ConfigFile("config", original)), target, release)
    folder = Path(drafter.removesuffix("/drafter.gguf"))
    return Plan.of(
        case, Reading(checkpoint, spec), folder, drafts, tensor_parallel
    ).deployment, None
