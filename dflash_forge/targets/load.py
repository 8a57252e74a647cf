"""From a hub id, a folder, a config.json, a GGUF file or an adapter to the target's facts."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.naming import choose_gguf
from dflash_forge.checkpoint.open import is_weights_file
from dflash_forge.config.kinds import FLAG, NUMBER, OBJECT, TEXT, Kind
from dflash_forge.core import files, hub, jsontext
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.limits import within
from dflash_forge.targets.config import DRAFTER_NAME, identify, read_target_config
from dflash_forge.targets.facts import Adapter, TargetFacts, bundled_target
from dflash_forge.targets.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    Folder,
    Place,
    cached_parts,
    gguf_models,
    is_gguf,
)
from dflash_forge.targets.gguf import GgufHeader, read_target_gguf
from dflash_forge.targets.quantization import stated_quantization
from dflash_forge.targets.tokens import with_tokenizer, with_tokens

# A path, a hub id, a transformers model, such a model and its tokenizer, or a target's facts.
TargetLike = Any

# How long the hub may take when there is a cached or bundled answer to fall back on.
PATIENCE_SECONDS = 1.5

_REPO_AND_TYPE = re.compile(r"([\w.-]+/[\w.-]+):(\w[\w.-]*)")  # as llama.cpp's -hf takes it
_NOT_LIVE = {
    "hub-offline": "HF_HUB_OFFLINE is set",
    "hub-unreachable": "the hub cannot be reached",
    "hub-gated": "the repo is gated",
    "hub-rate-limited": "the hub's rate limit was hit",
    "hub-egress-limit": "the hub's download limit was hit",
    "hub-disabled": "the repo is disabled",
}

# These ways to start training change the base's weights too, and the adapter does not hold that.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_NOT_A_SUM = ("alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config")


def load_target(source: TargetLike, tokenizer: Any = None) -> TargetFacts:
    """The live config wins; then the hub cache; then the bundled facts. `origin` says which."""
    if isinstance(source, TargetFacts):
        return source
    if isinstance(source, tuple | list) and len(source) == 2:
        return load_target(*source)
    if isinstance(source, files.PATHS):
        facts = _load(source)
    else:
        from dflash_forge.targets.in_memory import facts_of  # it loads numpy

        facts = facts_of(source)
    if tokenizer is not None:
        facts = with_tokenizer(facts, tokenizer)
    notes = []
    if facts.adapter:
        message = (
            f"{facts.name} is an adapter, so its base {facts.adapter.base} was read. "
            "It changes the hidden states that a drafter for the base was trained on."
        )
        fix = "`dflash-forge smoke` measures what that costs in acceptance."
        notes.append(info("target-adapter", message, fix))
    if facts.quantization:
        notes.append(info("target-quantized", f"{facts.name} is quantized: {facts.quantization}."))
    return _noting(facts, *notes)


def as_target(source: files.PathLike) -> TargetFacts | None:
    """None unless it is a language model."""
    place = hub.locate(source)
    if isinstance(place, Path) and is_weights_file(place):
        source = place if is_gguf(place) else place.parent
    try:
        facts = load_target(source)
    except ForgeError:
        return None
    # An EAGLE drafter's config has every key of a language model's.
    return None if DRAFTER_NAME.search(str(facts.architectures)) else facts


def served_target(target: TargetFacts) -> tuple[str, str | None]:
    """A hub id and its revision, or a folder."""
    where = hub.locate(target.adapter.base if target.adapter else target.name)
    if isinstance(where, hub.Repo):
        return where.id, where.revision
    return str(where if where.is_dir() else where.parent), None


def _load(source: files.PathLike, *, adapters: bool = True) -> TargetFacts:
    typed = isinstance(source, str) and _REPO_AND_TYPE.fullmatch(source.strip())
    if typed and not files.occupied(files.as_path(source)):
        return _load_gguf_repo(hub.Repo(typed[1]), typed[2])
    place = hub.locate(source)
    if is_gguf(place):
        return _load_gguf(place)
    return _load_path(place, adapters) if isinstance(place, Path) else _load_repo(place, adapters)


def _load_path(path: Path, adapters: bool) -> TargetFacts:
    if path.suffix in (".safetensors", ".bin"):
        raise ForgeError(
            "target-config-invalid",
            f"{path} is a weights file, and the target is known by its config.",
            "Pass the target's hub id, its folder or its config.json as the target.",
        )
    folder = Folder(path if path.is_dir() else path.parent)
    file = path / folder.defining_file() if path.is_dir() else path
    if is_gguf(file):
        return _noting(_load_gguf(file), *folder.unread(file.name))
    config = jsontext.read_json_object(file).value
    if file.name == ADAPTER_CONFIG and adapters:
        return _load_adapter(config, folder, str(file.parent.absolute()))
    facts = _config_facts(config, folder, file.name, str(path.absolute()), "local")
    return with_tokens(replace(facts, hub_id=identify(file, config)), folder.read)


def _load_repo(repo: hub.Repo, adapters: bool) -> TargetFacts:
    folder, bundled = Folder(repo), bundled_target(repo.id)
    cached = hub.cached_file(repo, CONFIG) or hub.cached_file(repo, ADAPTER_CONFIG)
    patience = PATIENCE_SECONDS if bundled or cached else None
    try:
        config = within(patience, lambda: folder.read_config(CONFIG))
    except TimeoutError:
        failure = hub.unreachable(repo, "it did not answer in time")
        return _load_without_hub(repo, cached, failure, adapters)
    except ForgeError as failure:
        return _load_without_hub(repo, cached, failure, adapters)
    file = CONFIG if bundled else folder.defining_file()
    if file == ADAPTER_CONFIG and adapters:
        return _load_adapter(folder.read_config(file) or {}, folder, str(repo))
    if is_gguf(place := replace(repo, path=file)):
        return _noting(_load_gguf(place), *folder.unread(file))
    if config is None:
        return _load_gguf_repo(repo)
    if bundled:  # its other files are known, so they cost no request
        facts = read_target_config(config, folder.name_of(CONFIG), str(repo), "hub")
        facts = stated_quantization(config, None).added_to(facts)
    else:
        facts = _config_facts(config, folder, CONFIG, str(repo), "hub")
    facts = replace(facts, hub_id=repo.id)
    # A tokenizer is tens of megabytes, so one that is already at hand is preferred.
    if cached and files.occupied(cached.parent / "tokenizer.json"):
        return with_tokens(facts, Folder(cached.parent).read)
    if bundled and (known := bundled.facts).tokens and known.vocab_size == facts.vocab_size:
        return replace(facts, tokens=known.tokens, remote_tokenizer=known.remote_tokenizer)
    return with_tokens(facts, folder.read)


def _config_facts(
    config: dict[str, Any], folder: Folder, file: str, name: str, origin: str
) -> TargetFacts:
    try:
        facts = read_target_config(config, folder.name_of(file), name, origin)
    except ForgeError as failure:
        if failure.finding.code == "target-config-invalid" and not folder.has_safetensors:
            # GGUF repos often keep a stub: ask which file is meant.
            choose_gguf(folder.place, gguf_models(folder.names))
        raise
    return _noting(stated_quantization(config, folder).added_to(facts), *folder.unread(file))


def _load_without_hub(
    repo: hub.Repo, cached: Path | None, failure: ForgeError, adapters: bool
) -> TargetFacts:
    if failure.finding.code == "hub-revision-not-found":  # a fallback would hide the user's slip
        raise failure
    reason = _NOT_LIVE.get(failure.finding.code, "the hub did not serve its config")
    if cached:
        note = info("target-not-live", f"The hub cache's copy of {repo} was used: {reason}.")
        facts = _load_path(cached.parent, adapters)
        is_file = facts.is_gguf and not facts.adapter
        name = hub.file_url(repo, Path(facts.name).name) if is_file else str(repo)
        return replace(facts, name=name, origin="hub cache", findings=(note, *facts.findings))
    if not (bundled := bundled_target(repo.id)):
        raise failure
    unchecked = f"Revision {repo.revision} was not checked. " if repo.revision else ""
    message = f"Bundled facts about {bundled.facts.name} were used: {reason}. {unchecked}"
    return _noting(
        bundled.facts, info("target-not-live", f"{message}{bundled.caveat or ''}".strip())
    )


def _load_gguf(place: Place) -> TargetFacts:
    if isinstance(place, Path):
        checkpoint = read_target_gguf(place)
        return GgufHeader(checkpoint).facts(str(checkpoint.files[0].absolute()), "local")
    cached = cached_parts(place)
    name, origin = hub.file_url(place, place.path), "hub cache" if cached else "hub"
    return GgufHeader(read_target_gguf(cached or place)).facts(name, origin)


def _load_gguf_repo(repo: hub.Repo, quantization: str = "") -> TargetFacts:
    if name := choose_gguf(repo, gguf_models(hub.known_files(repo)), quantization):
        return _load_gguf(replace(repo, path=name))
    wanted = f"{quantization} GGUF file" if quantization else "config.json, adapter or GGUF file"
    raise ForgeError(
        "hub-not-found",
        f"No {wanted} was found for {repo}, as a path or on the hub.",
        "Check the spelling, or give a GGUF file's URL.",
    )


def _load_adapter(config: dict[str, Any], folder: Folder, name: str) -> TargetFacts:
    file = folder.name_of(ADAPTER_CONFIG)
    stated = {key: value for key, value in config.items() if value not in (None, "")}

    def read(kind: Kind, key: str, default: Any) -> Any:
        return kind.read(stated.get(key, default), key, file)

    source = read(TEXT, "base_model_name_or_path", "")
    if not source:
        raise _base_not_found(file, "it names none")
    if isinstance(folder.place, Path) and files.occupied(folder.place / source):
        source = str((folder.place / source).absolute())
    elif "revision" in stated and not files.occupied(Path(source)):
        source += "@" + read(TEXT, "revision", "")
    try:
        base = _load(source, adapters=False)
    except ForgeError as failure:
        raise _base_not_found(file, failure.finding.message) from None
    alphas = read(OBJECT, "alpha_pattern", {})
    adapter = Adapter(
        base=base.name,
        alpha=read(NUMBER, "lora_alpha", 8),
        alpha_by_module={key: NUMBER.read(alphas[key], "alpha_pattern", file) for key in alphas},
        rank_stabilized=read(FLAG, "use_rslora", False),
        transposed=read(FLAG, "fan_in_fan_out", False),
        obstacle=_adapter_obstacle(stated),
    )
    origin = "local" if isinstance(folder.place, Path) else "hub"
    return replace(base, name=name, origin=origin, adapter=adapter, base_model=base.name)


def _adapter_obstacle(config: dict[str, Any]) -> str | None:
    kind, start = config.get("peft_type", "LORA"), str(config.get("init_lora_weights")).lower()
    if str(kind).upper() != "LORA":
        return f"it is a {kind} adapter, and only LoRA and DoRA are applied here"
    if start.startswith(_CHANGES_BASE):
        return f"its training ({start}) changed the base's weights too"
    used = [key for key in _NOT_A_SUM if config.get(key)]
    return f"it sets {used[0]}, which is not applied here" if used else None


def _base_not_found(file: str, cause: str) -> ForgeError:
    return ForgeError(
        "adapter-base-missing",
        f"The base model of {file} cannot be read: {cause.rstrip('.')}.",
        "Set base_model_name_or_path there to the base's hub id or folder.",
    )


def _noting(facts: TargetFacts, *findings: Finding) -> TargetFacts:
    return replace(facts, findings=(*facts.findings, *findings))
