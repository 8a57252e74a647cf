"""A folder that an engine loads as it is, and the command that starts the engine with it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.commands.export.report import ExportReport
from dflash_forge.commands.inputs import CONFIG_NAME, find_config, require_config, require_target
from dflash_forge.commands.new_config import inferred_config
from dflash_forge.commands.running import open_local
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core import files
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.jsontext import dump_json
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.registry import dissect
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.launch.models import line_target, release_of
from dflash_forge.engines.launch.reading import LaunchLine, read_launch_line
from dflash_forge.engines.launch.switching import with_flags
from dflash_forge.engines.registry import SERVING, Release, parse_engine
from dflash_forge.engines.serving import Deployment
from dflash_forge.engines.setup import Weights
from dflash_forge.export import checks
from dflash_forge.export.config_file import with_modules
from dflash_forge.export.copied_tables import without_copies
from dflash_forge.export.folder import CARD_NAME, GGUF_NAME, ExportFolder, Placement, place
from dflash_forge.export.launch import TARGET_PLACEHOLDER, plan_launch, served_target
from dflash_forge.export.own_line import drafts_to_keep, switch_line
from dflash_forge.export.parallel import parallel_sizes, require_parallel_size
from dflash_forge.export.safetensors_folder import (
    changes_needed,
    copy_weights,
    write_weights,
)
from dflash_forge.targets.facts import TargetFacts


def export(
    drafter: files.PathLike,
    output: files.PathLike,
    *,
    engine: str | None = None,
    command: str | None = None,
    target: files.PathLike | None = None,
    config: files.PathLike | None = None,
    tensor_parallel: int = 1,
    drafts: int | None = None,
    target_gguf: files.PathLike | None = None,
    copy: bool = False,
    card: bool = False,
    figures: Sequence[files.PathLike] | files.PathLike | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> ExportReport:
    """Write `output` for `engine`, whole or not at all. Raises ForgeError if it would not load.

    `target` defaults to the one that the config records, and `config` to the one beside the
    weights, or else an inferred one. `drafts` for each step defaults to a whole block.
    `command` is a launch line to switch to this drafter. It gives the engine, and is never run.
    `card` adds a model card; so does `figures`, the saved smoke or tune reports to show in it.
    """
    line = None if command is None else read_launch_line(command)
    release = _release(engine, line)
    serving, folder = release.engine.serving, files.as_path(output).absolute()
    checkpoint = open_local(drafter, progress)
    anatomy = dissect(checkpoint)
    checks.require_exportable(checkpoint, anatomy, release.engine)
    given = find_config(checkpoint.files[0]) if config is None else require_config(config)
    facts, line_findings = line_target(line, target) if line else (None, [])
    facts = facts or require_target(target, given)
    given = given or inferred_config(checkpoint, anatomy, facts)
    spec, findings = checks.checked_spec(given, checkpoint, anatomy, facts, release.engine.name)
    options = {
        "--target": facts.name, "--for": engine, "-o": folder, "--command": command, "--copy": copy,
        "--tp": tensor_parallel > 1 and tensor_parallel, "--drafts": drafts,
        "--target-gguf": target_gguf,
    }  # fmt: skip
    findings += checks.recovered_config_unused(given, checkpoint, options)
    checkpoint, spec, compared = without_copies(checkpoint, anatomy, spec, facts, progress)
    findings += compared
    if line:
        drafts = drafts_to_keep(line, spec.drafts_per_step) if drafts is None else drafts
        if tensor_parallel == 1:
            tensor_parallel = line.tensor_parallel or 1
    sizes = _check_parallelism(release.engine, tensor_parallel, spec, facts)

    is_gguf = serving.layout == "gguf"
    served = folder / GGUF_NAME if is_gguf else folder
    own = None
    if line and drafts is not None:
        own, changes = switch_line(
            line,
            served,
            facts,
            drafts=drafts,
            tensor_parallel=tensor_parallel,
            target_gguf=target_gguf,
        )
        findings += [*line_findings, *changes]
    deployment, plan = plan_launch(
        release,
        checkpoint,
        spec,
        facts,
        str(served),
        drafts=drafts,
        tensor_parallel=tensor_parallel,
        target_gguf=target_gguf,
        original=given.raw,
        flags=own.line.flags if own else None,
    )
    own = own and with_flags(own, deployment.flags)
    written, modules = with_modules(plan.config, checkpoint.files[0].parent)
    findings += [*serving.objections(deployment), *checks.engine_findings(plan), *plan.findings]
    checks.refuse_errors(findings)
    reports = [figures] if isinstance(figures, str | os.PathLike) else list(figures or ())
    card_text = None
    if card or reports:
        from dflash_forge.export.card import Card  # it loads the hub's client

        model_card = Card(checkpoint, deployment, plan, facts)
        card_text = model_card.text(reports)
        findings += model_card.findings
    named = (given.path, checkpoint.index, deployment.mask_embedding, target_gguf)
    inputs = [
        *checkpoint.files,
        *modules,
        *map(files.as_path, filter(None, [*named, *reports])),
        Path(served_target(facts)[0], CONFIG_NAME),
    ]
    extras = [module.name for module in modules] + [CARD_NAME] * bool(card_text)
    destination = ExportFolder(folder, extras, force=force, inputs=inputs)

    placed: dict[str, Placement] = {GGUF_NAME: "written"}
    with destination.staged() as stage:
        if is_gguf:
            from dflash_forge.export.for_llama_cpp import export_gguf

            findings += export_gguf(stage / GGUF_NAME, checkpoint, deployment, facts, progress)
        else:
            findings += (changes := changes_needed(checkpoint, anatomy, serving))
            if changes:
                placed = write_weights(checkpoint, anatomy, facts.vocab_size, stage, progress)
            else:
                placed = copy_weights(checkpoint, stage, progress, copy=copy)
            placed |= _write_companions(written, modules, deployment, stage)
        if card_text:
            (stage / CARD_NAME).write_text(card_text, encoding="utf-8")
            placed[CARD_NAME] = "written"

    findings += destination.findings
    if force and not is_gguf:  # files that were there before may lead the engine astray
        on_disk = Weights.found(open_checkpoint(folder), folder / CONFIG_NAME) or plan.weights
        seen = checks.engine_findings(replace(plan, weights=on_disk))
        findings += [found for found in seen if found.code == "engine-files"]
    arguments = own.line.words if own else tuple(serving.command(deployment))
    return ExportReport(
        engine=release.engine.name,
        layout=serving.layout,
        drafter=checkpoint.source,
        target=facts.name,
        output=str(folder),
        files=placed,
        config=None if is_gguf else written,
        arguments=arguments,
        draft_tokens=serving.draft_tokens(deployment),
        tensor_parallel=tensor_parallel,
        tensor_parallel_sizes=sizes,
        minimum_version=plan.minimum_version,
        switched_line=own.text if own else None,
        findings=(*findings, *anatomy.findings, *facts.findings, *_advice(arguments)),
    )


def _release(engine: str | None, line: LaunchLine | None) -> Release:
    if line:
        return release_of(line, None if engine is None else parse_engine(engine))
    if engine is None:
        raise ForgeError(
            "usage",
            "No engine was named.",
            f"Pass --for with one of {', '.join(SERVING)}, or your launch line with --command.",
        )
    return parse_engine(engine)


def _check_parallelism(
    engine: Engine, size: int, spec: ResolvedConfig, target: TargetFacts
) -> tuple[int, ...]:
    if engine.serving.shards:
        require_parallel_size(size, spec, target)
        return parallel_sizes(spec, target)
    if size != 1:
        message = f"The launch command for {engine.name} has no tensor parallelism."
        raise ForgeError("tensor-parallel-invalid", message, "Leave out --tp.")
    return (1,)


def _write_companions(
    config: dict[str, Any], modules: list[Path], deployment: Deployment, folder: Path
) -> dict[str, Placement]:
    carried = filter(None, [deployment.mask_embedding, *modules])
    placed = {file.name: place(file, folder / file.name, copy=True) for file in carried}
    (folder / CONFIG_NAME).write_text(dump_json(config), encoding="utf-8")
    return {CONFIG_NAME: "written", **placed}


def _advice(arguments: tuple[str, ...]) -> Iterator[Finding]:
    if TARGET_PLACEHOLDER in arguments:
        yield info(
            "target-gguf-needed",
            f"{TARGET_PLACEHOLDER} in the command stands for the target's own GGUF file.",
            "Replace it, or pass --target-gguf.",
        )
