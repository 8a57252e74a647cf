"""Which model a quantized or adapted target was made from, as far as anything says."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from dflash_forge.core import hub, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.bundled import bundled_targets
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.folder import Folder


def cannot_run(facts: TargetFacts, cause: str) -> ForgeError:
    kind = f" ({facts.quantization})" if facts.quantization else ""
    return ForgeError(
        "target-format-unsupported",
        f"{facts.name}{kind} cannot be run here: {cause}.",
        use_the_base(facts),
    )


def use_the_base(facts: TargetFacts) -> str:
    """The user's server can run any format, and the base gives nearly the same hidden states."""
    advice = "Give `smoke` or `recover` your running server's URL as --server, and pass "
    if stated := facts.base_model or _base_in_model_card(facts.name):
        return advice + f"--target {stated}, the model that it says it was made from."
    advice += "as --target the unquantized model that it was made from"
    alike = [each.facts.name for each in bundled_targets() if _same_shape(each.facts, facts)]
    return f"{advice}; it has the shape of {' and '.join(alike)}." if alike else f"{advice}."


def _base_in_model_card(name: str) -> str | None:
    from huggingface_hub import ModelCard

    with suppress(Exception):  # a hint must not hide the refusal, whatever the card or the hub does
        place = hub.locate(name)
        folder = Folder(place.parent if isinstance(place, Path) and place.is_file() else place)
        text = (folder.read("README.md", limits.CONFIG_BYTES) or b"").decode()
        stated: Any = text.startswith("---") and ModelCard(text).data.get("base_model")
        (base,) = stated if isinstance(stated, list) else [stated]
        return str(base) if isinstance(hub.locate(base), hub.Repo) else None
    return None


def _same_shape(known: TargetFacts, facts: TargetFacts) -> bool:
    sizes = ("hidden_size", "num_hidden_layers", "vocab_size")
    return known.name != facts.name and all(getattr(known, x) == getattr(facts, x) for x in sizes)
