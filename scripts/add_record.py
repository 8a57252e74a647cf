"""Record a published drafter or target in reference_configs/, from its config.json.

python -m scripts.add_record drafter config.json org/name --target org/model --source "..."
python -m scripts.add_record target config.json org/model --source "..."

A drafter's `trained_with_thinking` and `cards` are not in its config: add them by hand, as
drafters/reference.py describes them, and only from a source that can be named.
"""

from __future__ import annotations

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from dflash_forge.config.dialects import dialect_of, read_stated
from dflash_forge.core import jsontext
from dflash_forge.core.files import data_folder
from dflash_forge.core.writing import FileKind, Output
from dflash_forge.drafters.registry import FIELDS, TABLE
from dflash_forge.targets.config import config_digest, read_target_config

app = typer.Typer(add_completion=False)

RECORD_VERSION = 1


def known_values(config: dict[str, Any], origin: str, whole: bool) -> dict[str, Any]:
    """The stated values, and None for those that are known to be unset."""
    spec = read_stated(config, origin, TABLE)
    layers = config.get("transformer_layer_config", config)
    unset = set()
    if whole:
        unset |= {"is_causal", "final_logit_softcapping", "output_multiplier"}
    if whole or "rope_scaling" in layers or "rope_parameters" in layers:
        unset.add("rope_scaling")
    if spec.layer_types and not spec.slides:
        unset.add("sliding_window")
    stated = spec.values
    return {name: stated.get(name) for name in FIELDS if name in stated or name in unset}


@app.command()
def drafter(
    config: Path,
    name: str,
    source: str = typer.Option(..., help="Where the config was found."),
    target: str | None = None,
    revision: str | None = None,
    origin: str = "published",
    whole: bool = True,
    note: str = "",
) -> None:
    raw = jsontext.read_json_object(config).value
    record = {
        "variant": read_stated(raw, str(config), TABLE).variant or "dflash",
        "origin": origin,
        "target": target,
        "revision": revision,
        "layout": dialect_of(raw),
        "whole": whole,
        "source": source,
        "note": note or None,
        "values": known_values(raw, str(config), whole),
    }
    _write("drafters", name, {k: v for k, v in record.items() if v is not None or k != "note"})


@app.command()
def target(
    config: Path,
    name: str,
    source: str = typer.Option(..., help="Where the config was found."),
    tokenizer: str | None = typer.Option(None, help="A record in reference_configs/tokenizers."),
    caveat: str | None = typer.Option(None, help="What the config is, if not the published one."),
) -> None:
    raw = jsontext.read_json_object(config).value
    facts = asdict(read_target_config(raw, str(config), name, "bundled"))
    record = {
        "source": source,
        "caveat": caveat,
        "config_digest": None if caveat else config_digest(raw),
        "tokenizer": tokenizer,
        "facts": {
            key: value
            for key, value in facts.items()
            if value not in (None, ()) and key not in ("name", "origin")
        },
    }
    _write("targets", name, {key: value for key, value in record.items() if value is not None})


def _write(kind: str, name: str, record: dict[str, Any]) -> None:
    text = jsontext.dump_json({"version": RECORD_VERSION, "name": name, **record})
    text = re.sub(r"\[\n[^][{}]*\]", lambda flat: json.dumps(json.loads(flat[0])), text)
    path = data_folder("reference_configs") / kind / f"{name.replace('/', '--')}.json"
    Output(path, FileKind("a record", lambda _: True)).write_text(text)


if __name__ == "__main__":
    app()
