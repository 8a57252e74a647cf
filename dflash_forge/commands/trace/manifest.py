"""What vLLM's files of hidden states do not say: their layers, and where each reply begins."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_forge.core import jsontext, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.writing import FileKind, Output
from dflash_forge.measure.rollouts import Rollout
from dflash_forge.measure.trace import TraceInfo, read_info, write_info

NAME = "manifest.json"
FORMAT, VERSION = "dflash-forge-states", 1


@dataclass(frozen=True)
class Manifest:
    info: TraceInfo  # its layers are raw, in the order of the files
    texts: list[Rollout]  # a prompt alone, until its reply is known

    def write(self, folder: Path) -> None:
        document = {
            "format": FORMAT,
            "version": VERSION,
            **write_info(self.info),
            "texts": [
                {"tokens": text.tokens, "prompt_length": text.prompt_length, "limit": text.limit}
                for text in self.texts
            ],
        }
        kind = FileKind("a manifest of states", _is_manifest)
        Output(folder / NAME, kind, force=True).write_text(jsontext.dump_json(document))


def read_manifest(folder: Path) -> Manifest:
    path = folder / NAME
    document = jsontext.read_json(path, limit=limits.LARGE_JSON_BYTES).value
    match document:
        case {"format": name, "version": int(version)} if name == FORMAT and version > VERSION:
            message = f"{path} is of version {version}; this release reads up to {VERSION}."
            raise ForgeError("format-too-new", message, "Upgrade dflash-forge.")
        case {"format": name, "texts": list(entries)} if name == FORMAT:
            info, texts = read_info(document), list(filter(None, map(_read_text, entries)))
            if info and info.layers and 0 < len(texts) == len(entries) == len(info.prompts):
                return Manifest(info, texts)
    message = f"{path} is damaged, or is not a manifest that `dflash-forge trace` wrote."
    raise ForgeError("states-invalid", message, "Name another folder with --states.")


def _read_text(entry: Any) -> Rollout | None:
    match entry:
        case {"tokens": list(tokens), "prompt_length": int(start), "limit": int(limit)}:
            are_ids = all(type(token) is int and token >= 0 for token in tokens)
            if are_ids and 0 < start <= len(tokens) <= limit < 2**31 and start < limit:
                return Rollout(tokens, start, limit)
    return None


def _is_manifest(path: Path) -> bool:
    try:
        return bool(read_manifest(path.parent))
    except ForgeError:
        return False
