"""From a hub id, a folder, a config.json, a GGUF file or an adapter to the target's facts."""

from __future__ import annotations

import re
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.open import STANDARD_NAMES
from dflash_forge.core import files, hub, jsontext
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.targets.adapter import ADAPTER_CONFIG, base_not_found, read_adapter
from dflash_forge.targets.bundled import bundled_target, bundled_targets
from dflash_forge.targets.config import config_digest, read_target_config
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.folder import CONFIG, Folder, file_url
from dflash_forge.targets.gguf import gguf_facts
from dflash_forge.targets.gguf_files import (
    cached_parts,
    choose_gguf,
    is_gguf,
    read_target_gguf,
    repo_files,
)
from dflash_forge.targets.quantization import stated_quantization
from dflash_forge.targets.tokenizer import with_tokens

# How long the hub may take when there is a cached or bundled answer to fall back on.
PATIENCE_SECONDS = 1.5

_CACHE_FOLDER = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")
_REPO_AND_TYPE = re.compile(r"([\w.-]+/[\w.-]+):(\w[\w.-]*)")  # as llama.cpp's -hf takes it


def load_target(source: files.PathLike) -> TargetFacts:
    """The live config wins; then the hub cache; then the bundled facts. `origin` says which."""
    facts = _load(source)
    return replace(facts, findings=(*facts.findings, *_form_notes(facts)))


def _load(source: files.PathLike, *, adapters: bool = True) -> TargetFacts:
    typed = isinstance(source, str) and _REPO_AND_TYPE.fullmatch(source.strip())
    if typed and not files.occupied(files.as_path(source)):
        return _load_gguf_repo(hub.Repo(typed[1]), typed[2])
    place = hub.locate(source)
    if is_gguf(place):
        return _load_gguf(place)
    return (
        _load_repo(place, adapters) if isinstance(place, hub.Repo) else _load_path(place, adapters)
    )


def _form_notes(facts: TargetFacts) -> list[Finding]:
    measure = "`dflash-forge smoke` measures what that costs in acceptance."
    notes = []
    if facts.adapter:
        message = (
            f"{facts.name} is an adapter, so its base {facts.adapter.base} was read. "
            "It changes the hidden states that a drafter for the base was trained on."
        )
        notes.append(info("target-adapter", message, measure))
    if facts.quantization:
        message = f"{facts.name} is quantized: {facts.quantization}."
        notes.append(info("target-quantized", message))
    return notes


def _load_path(path: Path, adapters: bool) -> TargetFacts:
    if path.suffix in (".safetensors", ".bin"):
        raise ForgeError(
            "target-config-invalid",
            f"{path} is a weights file, and the target is known by its config.",
            "Pass the target's hub id, its folder or its config.json as the target.",
        )
    file = _defining_file(path) if path.is_dir() else path
    if is_gguf(file):
        return _load_gguf(file)
    config, folder = jsontext.read_json_object(file).value, Folder(file.parent)
    if file.name == ADAPTER_CONFIG and adapters:
        return _load_adapter(config, folder, str(file.parent.absolute()))
    facts = read_target_config(config, str(file), str(path.absolute()), "local")
    facts = replace(facts, hub_id=_identify(file, config))
    return with_tokens(_with_quantization(facts, config, folder), folder)


def _defining_file(folder: Path) -> Path:
    """Whole weights come first, since engines load those. Adapters and GGUFs may have a config."""
    if not any(files.occupied(folder / name) for name in STANDARD_NAMES):
        if files.occupied(folder / ADAPTER_CONFIG):
            return folder / ADAPTER_CONFIG
        names = [path.name for path in folder.glob("*.[gG][gG][uU][fF]")]
        if name := choose_gguf(names, str(folder)):
            return folder / name
    return folder / CONFIG


def _load_gguf(place: Path | hub.Repo) -> TargetFacts:
    if isinstance(place, Path):
        checkpoint = read_target_gguf(place)
        return gguf_facts(checkpoint, str(checkpoint.files[0].absolute()), "local")
    cached = cached_parts(place)
    name, origin = file_url(place, place.path), "hub cache" if cached else "hub"
    return gguf_facts(read_target_gguf(cached or place), name, origin)


def _load_gguf_repo(repo: hub.Repo, quantization: str = "") -> TargetFacts:
    if name := choose_gguf(repo_files(repo), str(repo), quantization):
        return _load_gguf(replace(repo, path=name))
    wanted = f"{quantization} GGUF file" if quantization else "config.json, adapter or GGUF file"
    raise ForgeError(
        "hub-not-found",
        f"No {wanted} was found for {repo}, as a path or on the hub.",
        "Check the spelling, or give a GGUF file's URL.",
    )


def _load_adapter(config: dict[str, Any], folder: Folder, name: str) -> TargetFacts:
    file = folder.name_of(ADAPTER_CONFIG)
    adapter = read_adapter(config, file, folder.place if isinstance(folder.place, Path) else None)
    try:
        base = _load(adapter.base, adapters=False)
    except ForgeError as failure:
        raise base_not_found(file, failure.finding.message) from None
    adapter = replace(adapter, base=base.name)
    origin = "local" if isinstance(folder.place, Path) else "hub"
    return replace(base, name=name, origin=origin, adapter=adapter, base_model=base.name)


def _identify(file: Path, config: dict[str, Any]) -> str | None:
    """Sibling models share every fact, so only the whole config or a cache path names one."""
    if cached := _CACHE_FOLDER.search(file.absolute().as_posix()):
        return f"{cached[1]}/{cached[2]}"
    digest = config_digest(config)
    names = [target.facts.name for target in bundled_targets() if target.config_digest == digest]
    return names[0] if len(names) == 1 else None


def _load_repo(repo: hub.Repo, adapters: bool) -> TargetFacts:
    bundled = bundled_target(repo.id)
    cached = hub.cached_file(repo, CONFIG) or hub.cached_file(repo, ADAPTER_CONFIG)
    try:
        config = _fetch_config(repo, PATIENCE_SECONDS if bundled or cached else None)
    except ForgeError as failure:
        reason = _brief(failure)
        if cached and reason:
            note = info("target-not-live", f"The hub cache's copy of {repo} was used: {reason}.")
            facts = _load_path(cached, adapters)
            return replace(facts, name=str(repo), origin="hub cache", findings=(note,))
        if bundled and reason:
            unchecked = f"Revision {repo.revision} was not checked. " if repo.revision else ""
            note = info(
                "target-not-live",
                f"Bundled facts about {bundled.facts.name} were used: {reason}. "
                f"{unchecked}{bundled.caveat or ''}".strip(),
            )
            return replace(bundled.facts, findings=(note,))
        raise
    folder = Folder(repo)
    if not bundled and adapters and (adapter := _hub_adapter(repo, has_config=config is not None)):
        return _load_adapter(adapter, folder, str(repo))
    if config is None:
        return _load_gguf_repo(repo)
    facts = read_target_config(config, folder.name_of(CONFIG), str(repo), "hub")
    facts = _with_quantization(replace(facts, hub_id=repo.id), config, None if bundled else folder)
    # A tokenizer is tens of megabytes, so one that is already at hand is preferred.
    if cached and files.occupied(cached.parent / "tokenizer.json"):
        return with_tokens(facts, Folder(cached.parent))
    if bundled and bundled.facts.tokens and bundled.facts.vocab_size == facts.vocab_size:
        known = bundled.facts
        return replace(facts, tokens=known.tokens, remote_tokenizer=known.remote_tokenizer)
    return with_tokens(facts, folder)


def _hub_adapter(repo: hub.Repo, *, has_config: bool) -> dict[str, Any] | None:
    adapter = Folder(repo).read_config(ADAPTER_CONFIG)
    if adapter and has_config and any(hub.read_start(repo, name, 1) for name in STANDARD_NAMES):
        return None
    return adapter


def _brief(failure: ForgeError) -> str | None:
    """Why the live config is not to be had; None where a fallback would hide the user's slip."""
    return {
        "hub-offline": "HF_HUB_OFFLINE is set",
        "hub-unreachable": "the hub cannot be reached",
        "hub-gated": "the repo is gated",
        "hub-rate-limited": "the hub's rate limit was hit",
        "hub-egress-limit": "the hub's download limit was hit",
        "hub-disabled": "the repo is disabled",
        "hub-revision-not-found": None,
    }.get(failure.finding.code, "the hub did not serve its config")


def _fetch_config(repo: hub.Repo, patience: float | None) -> dict[str, Any] | None:
    """In a thread, because a name look-up obeys no timeout."""
    outcome: list[dict[str, Any] | ForgeError | None] = []

    def fetch() -> None:
        try:
            outcome.append(Folder(repo).read_config(CONFIG))
        except ForgeError as failure:
            outcome.append(failure)

    worker = threading.Thread(target=fetch, daemon=True)
    worker.start()
    worker.join(patience)
    result = outcome[0] if outcome else hub.unreachable(repo, "it did not answer in time")
    if isinstance(result, ForgeError):
        raise result
    return result


def _with_quantization(
    facts: TargetFacts, config: dict[str, Any], folder: Folder | None
) -> TargetFacts:
    found = stated_quantization(config, folder)
    if not found:
        return facts
    return replace(
        facts, quant_method=found.method, quantization=found.label, quantized_head=found.head
    )
