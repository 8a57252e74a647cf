"""The messages of vLLM whose meaning depends on what they name. See vllm_messages.toml."""

from __future__ import annotations

import re

from dflash_forge.core.findings import Cure
from dflash_forge.engines.engine import engine_named
from dflash_forge.engines.logs.log import Log
from dflash_forge.engines.messages import Groups, Meaning
from dflash_forge.engines.model_classes import CAPTURES

_VLLM = engine_named("vllm")
_UPGRADE = _VLLM.upgrade_to_newest
_RESOLVED = r"Resolved architecture: (\w+)"  # the target's class, and then the drafter's
# Under each of these methods vLLM puts a word before the name in the drafter's config.
_UNDER_OTHER_METHOD = re.compile(r"(?:Eagle3?|DFlash(?=\w*DSpark))(\w*(DFlash|DSpark)\w*)")


def unknown_class(found: Groups, log: Log) -> Meaning | None:
    name = found["name"]
    is_named_a_drafter = re.search("dflash|dspark", name, re.IGNORECASE)
    as_drafter, as_target = (_VLLM.releases_with(kind, name) for kind in ("drafters", "targets"))
    if found["config"] == "Model" and (is_named_a_drafter or as_drafter):
        return _drafter_as_model(name)
    if as_drafter:
        return _came_later("engine-too-old", "the drafter's class", as_drafter, log)
    if (other := _UNDER_OTHER_METHOD.fullmatch(name)) and _VLLM.releases_with("drafters", other[1]):
        means = f"The drafter is a {other[1]}, and the line gives it the method of another kind."
        fix = f"Set method to {other[2].lower()} in --speculative-config."
        return Meaning(
            "launch-no-drafter" if "Eagle" in name else "launch-flag-refused", means, fix
        )
    if found["config"] != "Speculative" and as_target:
        return _came_later("engine-target-unknown", "the target's class", as_target, log)
    drafts_by_dflash = log.launch and log.launch.speculation.is_dflash
    if is_named_a_drafter or (found["config"] == "Speculative" and drafts_by_dflash):
        return _foreign_drafter(name)
    if found["config"] == "Model":
        means = "$release has no class for the target, $name. The drafter is not at fault."
        return Meaning("not-the-drafter", means, "Use the vLLM that the target's model card names.")
    return None


def _came_later(code: str, whose: str, having: list[str], log: Log) -> Meaning | None:
    if _VLLM.version not in having or _runs_one_of(having, log):
        return None
    means = f"$release lacks {whose}, $name, which vLLM has from {having[0]} on."
    return Meaning(code, means, _UPGRADE.advice, _UPGRADE)


def _runs_one_of(releases: list[str], log: Log) -> bool:
    return bool(log.release and log.release.is_named and log.release.version in releases)


def _foreign_drafter(name: str) -> Meaning:
    means = f"No vLLM up to {_VLLM.version} has a drafter class $name."
    if _VLLM.releases_with("targets", stated := name.removeprefix("DFlash")):
        means += f" vLLM makes that name of {stated}, the class of a whole model."
    elif stated == "Qwen3Model":
        means += " vLLM makes that name where the config has no architectures."
    means += " DFlash's is DFlashDraftModel, and that of DFlash 2 is DFlash2DraftModel."
    fix = (
        "Set architectures in the drafter's config with `$repair`. If the drafter is a variant "
        "with code of its own, use the build that its model card names instead."
    )
    return Meaning("architectures-foreign", means, fix)


def untapped_target(found: Groups, log: Log) -> Meaning:
    name = next((each[1] for each in log.matches(_RESOLVED)), "class")
    if _VLLM.releases_with("drafters", name):
        return _drafter_as_model(name)
    means = f"$release cannot tap this target: its {name} hands out no hidden states to a drafter."
    fix, cure = "Use a release or an engine that can: `$validate` tells which.", None
    if _VLLM.releases_with("targets", name):
        able = _VLLM.releases_with("targets", name, CAPTURES)
        if _VLLM.version not in able:
            means += f" Nor does it in vLLM {_VLLM.version}, to a DFlash drafter."
            fix = "Another engine may be able to tap it."
        elif not _runs_one_of(able, log):
            means += f" It does from vLLM {able[0]} on."
            fix, cure = _UPGRADE.advice, _UPGRADE
    return Meaning("engine-target-unsupported", means, fix, cure)


def _drafter_as_model(name: str) -> Meaning:
    means = f"vLLM was given a {name} as its model. A drafter cannot run without its target."
    fix = "Serve the target, and name the drafter as model in --speculative-config."
    return Meaning("drafter-as-model", means, fix)


def other_width(found: Groups, log: Log) -> Meaning:
    means = "The drafter's fc takes $takes values a token, and the target's taps gave $given. "
    means += "The drafter is for a target of another width"
    if int(found["given"]) < int(found["takes"]):
        means += ", or a tap is repeated, or is no layer that this target hands out"
    fix = "Serve the target that the drafter was trained for. `$validate` tells if this is one."
    return Meaning("target-mismatch", f"{means}.", fix)


def cache_too_small(found: Groups, log: Log) -> Meaning:
    means = "One request of full length needs $needed GiB of KV cache, and $free GiB are left."
    fix = "Lower --max-model-len, or raise --gpu-memory-utilization."
    if not found["fits"]:
        return Meaning("engine-out-of-memory", means, fix)
    fix = "Use --max-model-len $fits, which vLLM estimates to fit, or give it more memory."
    cure = Cure(flags={"--max-model-len": found["fits"]})
    return Meaning("engine-out-of-memory", means, fix, cure)


def overflow(found: Groups, log: Log) -> Meaning | None:
    """Many servers cast so and work. It takes DFlash 2, and next to nothing accepted."""
    is_dflash2 = any(each[1] == "DFlash2DraftModel" for each in log.matches(_RESOLVED))
    if not (is_dflash2 and log.counts.accepted < log.counts.drafted / 100):
        return None
    means = "vLLM runs in float16, in which DFlash 2 overflows, and next to no draft is accepted."
    return Meaning(
        "engine-dtype", means, "Use --dtype bfloat16.", Cure(flags={"--dtype": "bfloat16"})
    )
