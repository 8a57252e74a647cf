"""Facts about well-known targets, so that their hub ids work offline."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from dflash_forge.core.files import bundled_records
from dflash_forge.targets.facts import CacheShape, TargetFacts, TokenFacts


@dataclass(frozen=True)
class BundledTarget:
    facts: TargetFacts
    config_digest: str | None  # of the whole published config, where one was seen
    caveat: str | None


@cache
def bundled_targets() -> tuple[BundledTarget, ...]:
    tokenizers = {record["name"]: _tokens(record) for record in bundled_records("tokenizers")}
    return tuple(
        BundledTarget(
            TargetFacts(
                name=record["name"],
                origin="bundled",
                hub_id=record["name"],
                tokens=tokenizers.get(record.get("tokenizer")),
                cache=CacheShape(**record["cache"]) if "cache" in record else None,
                **{key: _frozen(value) for key, value in record["facts"].items()},
            ),
            record.get("config_digest"),
            record.get("caveat"),
        )
        for record in bundled_records("targets")
    )


def bundled_target(hub_id: str | None) -> BundledTarget | None:
    wanted = (hub_id or "").lower()
    return next((t for t in bundled_targets() if t.facts.name.lower() == wanted), None)


def fitting_targets(hidden_size: int, vocab_size: int | None = None) -> list[str]:
    """The bundled targets that a drafter of this width could belong to."""
    return [
        facts.name
        for facts in (target.facts for target in bundled_targets())
        if facts.hidden_size == hidden_size and vocab_size in (None, facts.vocab_size)
    ]


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _tokens(record: dict[str, Any]) -> TokenFacts:
    """A record lists the added tokens in order, from its first added id."""
    added = dict(enumerate(record["added"], record["first_added_id"]))
    return TokenFacts(length=max(added) + 1, added=added)
