"""The messages of llama.cpp whose meaning depends on the rest of the log. See the TOML file."""

from __future__ import annotations

import re

from dflash_forge.core.findings import Cure
from dflash_forge.engines.engine import engine_named
from dflash_forge.engines.logs.log import Log
from dflash_forge.engines.messages import Groups, Meaning

_ENGINE = engine_named("llama.cpp")
_UPGRADE = _ENGINE.upgrade_to_newest
_BESIDE_ITS_TARGET = "Give llama-server the target with -m, and the drafter with -md."
_PUBLISHERS_BUILD = "Use the build that the file's publisher names, or a newer one."
_CONVERT = "Convert the drafter anew from its safetensors"
_DRAFTER_FAILED = r"(failed to load|loading) draft model|failed to measure .*: failed to load"
# As llama-server, Ollama and llama-cpp-python say it.
_MODEL_FAILED = r"failed to load model,? '|unable to load model|Failed to load model from file"
_APP_FAILED = "Failed to load the model|model_load_failed"  # LM Studio's, beside one of the errors
_DRAFTERS_NAME = r"(?i)(dflash|dspark)[^/\\]*$"
_DRAFTERS_OWN = r"fc\.|enc\.|dflash|selector_|markov_|conf_proj|blk\.\d+\.(attn|ffn)_conv"
# A plain drafter's tensors, and those that DFlash 2 adds: for each layer, and beside the layers.
_PLAIN, _DFLASH2 = (11, 3), (4, 3)
_MOST_IN_A_HEAD = 4  # DSpark's
_MOST_LAYERS = 8  # whole models have more


def _failed_as_the_model(log: Log) -> bool:
    return bool(log.matches(_MODEL_FAILED)) and not log.matches(_DRAFTER_FAILED)


def _may_lack(log: Log, variant: str) -> bool:
    fault = next(each for each in _ENGINE.known_faults if each.id.endswith(f"/no-{variant}"))
    return not (log.release and log.release.is_named) or log.release.may_have(fault)


def drafter_alone(found: Groups, log: Log) -> Meaning | None:
    if log.matches("failed to measure|error loading model|out of memory"):
        return None
    is_example = any("speculative-simple" in each.before for each in log.failures)
    has_crashed = log.matches("SIGSEGV|Segmentation fault")
    if has_crashed and (is_example or log.matches("speculative-simple")):
        means = "This build's llama-speculative-simple does not link the drafter to its target."
        return Meaning("engine-bug", means, "Use llama-server, or upgrade llama.cpp.")
    is_sure = log.matches(r"create.context with model|Failed to create llama_context")
    is_likely = log.matches(_APP_FAILED) or re.search(_DRAFTERS_NAME, log.target or "")
    if log.matches("loading draft model") or not (is_sure or is_likely):
        return None
    means = (
        f"{'A' if is_sure else 'Most likely a'} drafter was loaded as the model. "
        "It cannot run alone: it reads its target's states."
    )
    return Meaning("drafter-as-model", means, _BESIDE_ITS_TARGET)


def run_as_another_kind(found: Groups, log: Log) -> Meaning | None:
    """Each block drafter's driver announces itself between these two lines."""
    loaded = (entry for entry in log.entries if entry.text.endswith(": model loaded"))
    if not any(re.search("initializing.*n_slots", entry.before) for entry in loaded):
        return None
    if log.matches("implementation '.*(dflash|dspark|lili)|failed to initialize speculative"):
        return None
    means = "The server loaded a DFlash drafter, but started no DFlash drafting with it."
    cure = Cure(flags={"--spec-type": "draft-dflash"})
    return Meaning("speculation-off", means, "Use --spec-type draft-dflash.", cure)


def unknown_architecture(found: Groups, log: Log) -> Meaning:
    if not found["name"]:
        means = (
            "This build does not know a GGUF file's architecture. If that is the drafter's, the "
            "build is most likely too old for DFlash, or the file was made for a fork."
        )
        return Meaning("engine-too-old", means, f"{_UPGRADE.advice} Or use the file's own fork.")
    if not re.search(_DRAFTERS_NAME, found["name"]):
        means = "This build has no architecture $name. That is no DFlash drafter's."
        return Meaning("not-the-drafter", means, "Use the build that the file's publisher names.")
    if _failed_as_the_model(log):
        means = (
            "A drafter was loaded as the model, and it cannot run alone. "
            "Nor does this build know its architecture, $name."
        )
        return Meaning("drafter-as-model", means, f"{_BESIDE_ITS_TARGET} Use a recent build.")
    if found["name"] == "dflash":
        means = (
            "This build of llama.cpp is too old for DFlash, or is a fork that has its own format. "
            "Ollama, LM Studio and llama-cpp-python each bring their own build."
        )
        return Meaning("engine-too-old", means, f"{_UPGRADE.advice} {_BESIDE_ITS_TARGET}", _UPGRADE)
    means = "The drafter's GGUF file was made for a fork of llama.cpp, which calls it $name."
    return Meaning("engine-layout", means, "Use that fork, or convert the file: `$export`.")


def tensors_left_over(found: Groups, log: Log) -> Meaning:
    """It counts the file's tensors, and those that the build asked for."""
    if not found["taken"]:
        means = (
            "A GGUF file holds tensors that this build has no place for. Most likely it is a "
            "drafter of a newer kind, such as DFlash 2, or one that was made for a fork."
        )
        return Meaning("engine-tensor-names", means, _PUBLISHERS_BUILD)
    taken, left = int(found["taken"]), int(found["stored"]) - int(found["taken"])
    layers, tables = divmod(taken - _PLAIN[1], _PLAIN[0])
    is_plain = 0 < layers <= _MOST_LAYERS and tables <= 2
    if not (is_plain or log.matches(_DRAFTER_FAILED)):
        code = "not-the-drafter" if _failed_as_the_model(log) else "engine-tensor-names"
        means = "A GGUF file holds $stored tensors, and this build has a place for only $taken."
        return Meaning(code, means, _PUBLISHERS_BUILD)
    means = "The drafter's GGUF file holds $stored tensors, and this build knows only $taken."
    if is_plain and _may_lack(log, "dflash2") and left == _DFLASH2[0] * layers + _DFLASH2[1]:
        means += " The rest are as many as DFlash 2 adds, so the build is too old for DFlash 2."
        return Meaning("engine-too-old", means, _UPGRADE.advice, _UPGRADE)
    if is_plain and _may_lack(log, "dspark") and left % layers and left <= _MOST_IN_A_HEAD:
        means += " Most likely the rest are a DSpark head, which older builds lack."
        return Meaning("engine-too-old", means, _UPGRADE.advice, _UPGRADE)
    means += " The file was made for a fork, or for a newer build."
    fix = f"{_PUBLISHERS_BUILD} To see which tensors: `$validate`."
    return Meaning("engine-tensor-names", means, fix)


def misfit_tensor(found: Groups, log: Log) -> Meaning | None:
    if not (re.match(_DRAFTERS_OWN, found["tensor"]) or log.matches(_DRAFTER_FAILED)):
        return None
    if found["shape"]:
        means = "The drafter's $tensor does not have the shape that its file's metadata gives."
        return Meaning("shape-mismatch", means, f"{_CONVERT}. To see what is at odds: `$validate`.")
    means = "The drafter's file lacks $tensor. It is incomplete, or was made for another build."
    return Meaning("tensor-missing", means, f"{_CONVERT}, or use the build that it was made for.")


def not_gguf(found: Groups, log: Log) -> Meaning:
    if log.matches(_DRAFTER_FAILED):
        means = "What -md names is no GGUF file, and llama.cpp reads no other kind."
        return Meaning("engine-files", means, "Write one from the drafter's weights: `$export`.")
    means = "A model's path leads to no GGUF file, but to a folder, a pointer or another format."
    return Meaning("checkpoint-unrecognised", means, "Give the path of the .gguf file itself.")
