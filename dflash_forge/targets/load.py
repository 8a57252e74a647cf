"""From a hub id, a folder or a config.json to the target's facts."""

from __future__ import annotations

import re
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.findings import ForgeError, info, warning
from dflash_forge.io import files, hub, jsontext, limits
from dflash_forge.targets.bundled import bundled_target, bundled_targets
from dflash_forge.targets.config import config_digest, read_target_config, token_ids
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.tokenizer import ReadFile, read_tokenizer

# How long the hub may take when there is a cached or bundled answer to fall back on.
PATIENCE_SECONDS = 1.5

_CACHE_FOLDER = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")


def load_target(source: files.PathLike) -> TargetFacts:
    """The live config wins; then the hub cache; then the bundled facts. `origin` says which."""
    place = hub.locate(source)
    return _load_repo(place) if isinstance(place, hub.Repo) else _load_path(place)


def _load_path(path: Path) -> TargetFacts:
    if path.suffix in (".safetensors", ".gguf", ".bin"):
        raise ForgeError(
            "target-config-invalid",
            f"{path} is a weights file, and the target is known by its config.",
            "Pass the target's hub id, its folder or its config.json as --target.",
        )
    file = path / "config.json" if path.is_dir() else path
    config = jsontext.read_json_object(file).value
    facts = read_target_config(config, str(file), str(path.absolute()), "local")
    return _with_tokens(replace(facts, hub_id=_identify(file, config)), _folder_reader(file.parent))


def _identify(file: Path, config: dict[str, Any]) -> str | None:
    """Sibling models share every fact, so only the whole config or a cache path names one."""
    if cached := _CACHE_FOLDER.search(file.absolute().as_posix()):
        return f"{cached[1]}/{cached[2]}"
    digest = config_digest(config)
    names = [target.facts.name for target in bundled_targets() if target.config_digest == digest]
    return names[0] if len(names) == 1 else None


def _load_repo(repo: hub.Repo) -> TargetFacts:
    bundled = bundled_target(repo.id)
    cached = hub.cached_file(repo, "config.json")
    try:
        config = _fetch_config(repo, PATIENCE_SECONDS if bundled or cached else None)
    except ForgeError as failure:
        reason = _brief(failure)
        if cached and reason:
            note = info("target-not-live", f"The hub cache's copy of {repo} was used: {reason}.")
            return replace(_load_path(cached), name=str(repo), origin="hub cache", findings=(note,))
        if bundled and reason:
            unchecked = f"Revision {repo.revision} was not checked. " if repo.revision else ""
            note = info(
                "target-not-live",
                f"Bundled facts about {bundled.facts.name} were used: {reason}. "
                f"{unchecked}{bundled.caveat or ''}".strip(),
            )
            return replace(bundled.facts, findings=(note,))
        raise
    facts = read_target_config(config, f"{repo}/config.json", str(repo), "hub")
    facts = replace(facts, hub_id=repo.id)
    # A tokenizer is tens of megabytes, so one that is already at hand is preferred.
    if cached and files.occupied(cached.parent / "tokenizer.json"):
        return _with_tokens(facts, _folder_reader(cached.parent))
    if bundled and bundled.facts.tokens and bundled.facts.vocab_size == facts.vocab_size:
        return replace(facts, tokens=bundled.facts.tokens)
    return _with_tokens(facts, lambda name: hub.read_file(repo, name, limits.LARGE_JSON_BYTES))


def _brief(failure: ForgeError) -> str | None:
    """Why the live config is not to be had; None where a fallback would hide the user's slip."""
    return {
        "hub-offline": "HF_HUB_OFFLINE is set",
        "hub-unreachable": "the hub cannot be reached",
        "hub-gated": "the repo is gated",
        "hub-rate-limited": "the hub's rate limit was hit",
        "hub-revision-not-found": None,
    }.get(failure.finding.code, "the hub did not serve its config")


def _fetch_config(repo: hub.Repo, patience: float | None) -> dict[str, Any]:
    """In a thread, because a name look-up obeys no timeout."""
    outcome: list[bytes | ForgeError | None] = []

    def fetch() -> None:
        try:
            outcome.append(hub.read_file(repo, "config.json", limits.CONFIG_BYTES))
        except ForgeError as failure:
            outcome.append(failure)

    worker = threading.Thread(target=fetch, daemon=True)
    worker.start()
    worker.join(patience)
    result = outcome[0] if outcome else hub.unreachable(repo, "it did not answer in time")
    if isinstance(result, ForgeError):
        raise result
    if result is None:
        raise ForgeError(
            "hub-not-found",
            f"No config.json was found for {repo}, as a path or on the hub.",
            "Check the spelling, and name the original model rather than a GGUF repo.",
        )
    file = f"{repo}/config.json"
    return dict(jsontext.decode_json_object(result, file).value)


def _folder_reader(folder: Path) -> ReadFile:
    def read_file(name: str) -> bytes | None:
        path = folder / name
        return files.read_bytes(path, limits.LARGE_JSON_BYTES) if files.occupied(path) else None

    return read_file


def _with_tokens(facts: TargetFacts, read_file: ReadFile) -> TargetFacts:
    """A damaged tokenizer costs the mask check, not the whole job."""
    try:
        facts = _with_stop_tokens(facts, read_file("generation_config.json"))
        tokens = read_tokenizer(read_file, facts.name)
    except ForgeError as failure:
        tokens = None
        note = warning("tokenizer-invalid", failure.finding.message, failure.finding.fix)
        facts = replace(facts, findings=(note,))
    if tokens is None and (bundled := bundled_target(facts.hub_id)):
        tokens = bundled.facts.tokens if bundled.facts.vocab_size == facts.vocab_size else None
    return replace(facts, tokens=tokens)


def _with_stop_tokens(facts: TargetFacts, data: bytes | None) -> TargetFacts:
    if data is None:
        return facts
    file = f"{facts.name}/generation_config.json"
    generation = jsontext.decode_json_object(data, file).value
    stated = {"eos_token_id": list(facts.eos_token_ids)}
    pad = token_ids("pad_token_id", file, {"pad_token_id": facts.pad_token_id}, generation)
    return replace(
        facts,
        eos_token_ids=token_ids("eos_token_id", file, stated, generation),
        pad_token_id=pad[0] if pad else None,
    )
