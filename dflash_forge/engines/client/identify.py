"""Which engine answers at an address, and which model it serves."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.client.client import Client
from dflash_forge.engines.server import SERVERS, Server, text_of
from dflash_forge.engines.server import ServedModels as Served


@dataclass(frozen=True)
class Identity:
    engine: str
    version: str | None
    model: str | None
    served: Served = field(default_factory=Served)

    @property
    def server(self) -> Server:
        return SERVERS[self.engine]


def identify(client: Client, engine: str | None, model: str | None) -> Identity:
    listed = client.get_json("/v1/models").get("data")
    cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
    engine = engine or _by_owner(cards) or _by_metrics(client)
    if engine is None:
        raise ForgeError(
            "server-not-understood",
            f"Neither /v1/models nor /metrics at {client.url} names vLLM, SGLang or llama.cpp.",
            "Give the address of the engine itself, or name it with --engine.",
        )
    server = SERVERS[engine]
    info = next(filter(None, map(client.get_optional_json, server.info_paths)), {})
    path, key = server.version_at
    version = info.get(key) or client.get_optional_json(path).get(key)
    card = next((card for card in cards if isinstance(card.get("id"), str)), {})
    shown = client.redact(version)[:100] if isinstance(version, str) else None
    served = server.read_info(info)
    served = served._replace(target=served.target or text_of(card, "root"))
    return Identity(engine, shown, model or card.get("id"), served)


def _by_owner(cards: list[dict[str, object]]) -> str | None:
    owners = [card.get("owned_by") for card in cards]
    return next((name for name, server in SERVERS.items() if server.owner in owners), None)


def _by_metrics(client: Client) -> str | None:
    page = client.get_text("/metrics") or ""
    found = (name for name, s in SERVERS.items() if re.search(rf"(?m)^{s.owner}[:_]", page))
    return next(found, None)
