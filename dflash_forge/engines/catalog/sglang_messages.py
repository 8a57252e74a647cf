"""The messages of SGLang whose meaning depends on the names and numbers in them."""

from __future__ import annotations

import re

from dflash_forge.core.findings import Cure
from dflash_forge.engines.engine import engine_named
from dflash_forge.engines.logs.log import Log
from dflash_forge.engines.messages import Groups, Meaning
from dflash_forge.engines.model_classes import CAPTURES
from dflash_forge.engines.versions import version_numbers

_SGLANG = engine_named("sglang")
_LEFT_TO_TRANSFORMERS = r"(\w+) has no SGLang implementation, falling back"


def _upgrade(having: list[str], log: Log, code: str, means: str) -> Meaning | None:
    """To the first of some releases, unless the server must be that new already."""
    if not having or having[0] == _SGLANG.releases[0]:
        return None
    running = log.release.version if log.release and log.release.is_exact else "0"
    if version_numbers(running) >= version_numbers(having[0]):
        return None
    fix = f"Upgrade to SGLang {having[0]} or later."
    return Meaning(code, means, fix, Cure(release=f"sglang@{having[0]}"))


def _tapping(name: str) -> list[str]:
    return _SGLANG.releases_with("targets", name, CAPTURES)


def missing_class(found: Groups, log: Log) -> Meaning | None:
    name, means = found["name"], "$release has no class $name."
    if having := _SGLANG.releases_with("drafters", name):
        return _upgrade(having, log, "engine-too-old", means)
    if re.search("(?i)dflash|dspark|domino", name):
        means = "The drafter's config names the class $name, which no known release of SGLang has."
        fix = "Mend the config with `$repair`. A vendor's own class needs the vendor's fork."
        return Meaning("architectures-foreign", means, fix)
    is_new = _SGLANG.releases[0] not in _SGLANG.releases_with("targets", name)
    return _upgrade(_tapping(name), log, "engine-target-unknown", means) if is_new else None


def untapped_target(found: Groups, log: Log) -> Meaning:
    """For a class that it lacks, SGLang builds transformers' and names only its wrapper here."""
    name = next((each[1] for each in log.matches(_LEFT_TO_TRANSFORMERS)), found["name"])
    code = "engine-target-unsupported"
    means = "$release cannot tap this target, because its $name hands out no hidden states."
    upgrade = _upgrade(_tapping(name), log, code, means)
    return upgrade or Meaning(code, means, "Another engine may be able to tap it.")


def qwen4_untapped(found: Groups, log: Log) -> Meaning | None:
    """The error is Python's own, so the frames or the launch must name the target."""
    if not (found["named"] or re.search("(?i)qwen4|Flash-Next", log.target or "")):
        return None
    means = "Before 1.0.1, SGLang's class for Qwen3.8-Flash-Next gives a drafter no hidden states."
    able = _tapping("Qwen4ExpForConditionalGeneration")
    return _upgrade(able, log, "engine-target-unsupported", means)


def fc_shape(found: Groups, log: Log) -> Meaning:
    if not found["width"]:  # the paste was cut
        means = "The drafter's fc does not fit the taps and the hidden_size that its config gives."
        return Meaning("shape-mismatch", means, "Tell which is at odds with `$validate`.")
    hidden, built, width = (int(found[name]) for name in ("hidden", "built", "width"))
    if found["rows"] != found["hidden"]:
        means = "The drafter's config has a hidden_size of $hidden, and its weights have $rows."
        return Meaning("shape-mismatch", means, "Mend the config with `$repair`.")
    if width % hidden:
        means = (
            "The drafter's fc takes $width values, which is no multiple of its hidden_size. It is "
            "quantized, or made for a target of another width, and SGLang can load neither."
        )
        return Meaning("engine-cannot-express", means, "Tell which with `$validate`.")
    taps, stated = width // hidden, built // hidden
    means = f"The drafter's fc is as wide as {taps} taps, and its config gives {stated}."
    return Meaning("tap-count-mismatch", means, "Find the taps with `$recover`.")


def captured_width(found: Groups, log: Log) -> Meaning:
    fix = "Check the pair and the launch line with `$validate`."
    if not found["width"]:  # the paste was cut
        means = "The target gave more or fewer hidden values than the drafter reads."
        return Meaning("tap-count-mismatch", means, fix)
    taps, hidden, width = (int(found[name]) for name in ("taps", "hidden", "width"))
    means = "The drafter reads $taps states of $hidden values, and the target gave $width in all."
    other = f"its hidden size is {width // taps}, and the drafter is for another target"
    fewer = (
        f"it gave {width // hidden} states: SGLang captures a layer only once, in some "
        "targets never the last, and none that it runs under --enable-two-batch-overlap"
    )
    if width % hidden and not width % taps:
        return Meaning("target-mismatch", f"{means} So {other}.", fix)
    if width % taps and not width % hidden:
        return Meaning("tap-count-mismatch", f"{means} So {fewer}.", fix)
    either = "" if width % taps else f" Either {other}; or {fewer}."
    return Meaning("tap-count-mismatch", means + either, fix)


def block_past_trained(found: Groups, log: Log) -> Meaning | None:
    if int(found["served"]) <= int(found["trained"]):
        return None
    means = (
        "The server's block is $served, and the drafter was trained with $trained. Drafts past "
        "that cost time, and are seldom accepted."
    )
    fix = "Remove the flag that sets the block; SGLang then takes it from the drafter's config."
    return Meaning("launch-draft-count", means, fix)
