"""A model card for an exported drafter. It names nothing on this machine."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.provenance import UNNAMED_TARGET, note_if_readable
from dflash_forge.core import files, hub
from dflash_forge.core.advice import forge_command
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.drafters.registry import dissect, variant_named
from dflash_forge.engines.registry import SERVING, parse_engine
from dflash_forge.engines.serving import Deployment
from dflash_forge.export import checks
from dflash_forge.export.card_figures import figures
from dflash_forge.export.folder import GGUF_NAME
from dflash_forge.export.launch import TARGET_PLACEHOLDER, plan_launch
from dflash_forge.export.workarounds import Plan
from dflash_forge.targets.facts import TargetFacts

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHOWN = ("num_hidden_layers", "target_layer_ids", "mask_token_id", "block_size")


@dataclass(frozen=True)
class Card:
    checkpoint: Checkpoint
    deployment: Deployment
    plan: Plan  # for the engine that the folder was exported for
    target: TargetFacts

    @property
    def base_model(self) -> str | None:
        """The target's hub id, where it is certain."""
        place = hub.locate(self.target.name)
        if self.target.is_gguf or self.target.adapter:
            name = self.target.base_model if self.target.is_gguf else None
        else:
            name = place.id if isinstance(place, hub.Repo) else self.target.hub_id
        return name if name and _HUB_ID.fullmatch(name) else None

    @property
    def findings(self) -> list[Finding]:
        message = (
            f"{self.target.name} has no known hub id, so the card says {UNNAMED_TARGET} for it."
        )
        fix = "Pass the target's hub id as --target, or fill it in before you publish."
        return [] if self.base_model else [warning("card-target-unnamed", message, fix)]

    def text(self, reports: Sequence[files.PathLike]) -> str:
        spec, variant = self.deployment.spec, variant_named(self.deployment.anatomy.variant)
        base = self.base_model
        launches = dict(self._launches())
        data = ModelCardData(
            base_model=base,
            pipeline_tag="text-generation",
            tags=["speculative-decoding", "draft-model", "dflash", variant.name, *launches],
        )
        named = f"[{base}](https://huggingface.co/{base})" if base else UNNAMED_TARGET
        parts = [
            f"---\n{data.to_yaml()}\n---",
            f"# Drafter for {base or UNNAMED_TARGET}",
            f"This is {variant.title} for {named}. It proposes up to {spec.drafts_per_step} tokens "
            "at a time for that model to verify, and does not generate text by itself.",
            self._config_table(),
            "## Serving",
            "Download this repository, and run the commands in its folder.",
            *launches.values(),
        ]
        if reports:
            parts += ["## Measurements"]
            parts += [figures(files.as_path(path), spec, self.target) for path in reports]
        return str(ModelCard("\n\n".join(parts) + "\n"))

    def _config_table(self) -> str:
        spec = self.deployment.spec
        rows = [f"| `{name}` | {json.dumps(spec.get(name))} |" for name in _SHOWN]
        lines = ["| Field | Value |", "| --- | --- |", *rows]
        note = note_if_readable(spec.extras)
        if note.weights == "published" and not note.measured:
            lines += [
                "",
                "The taps and the mask are a published drafter's, matched by shape alone.",
            ]
        if names := [f"`{name}`" for name in spec.values if name in note.assumed]:
            lines += ["", f"These values are assumed, not measured: {', '.join(names)}."]
        return "\n".join(lines)

    def _launches(self) -> Iterator[tuple[str, str]]:
        own = self.plan.release.engine
        yield own.name, self._launch(self.deployment, self.plan, Path())
        if own.serving.layout == "gguf":
            return
        for name in (name for name in SERVING if name != own.name):
            release = parse_engine(name)
            try:
                checks.require_exportable(self.checkpoint, dissect(self.checkpoint), release.engine)
                deployment, plan = plan_launch(
                    release, self.checkpoint, self.deployment.spec, self.target, "."
                )
                objections = release.engine.serving.objections(deployment)
                checks.refuse_errors([*objections, *checks.engine_findings(plan), *plan.findings])
            except ForgeError:  # that engine cannot serve it
                continue
            reads = release.engine.serving.reads_name
            is_ready = (
                release.engine.serving.layout == own.serving.layout
                and plan.config == self.plan.config
                and all(reads(t.stored_name, n) for n, t in self.checkpoint.tensors.items())
            )
            yield name, self._launch(deployment, plan, Path("" if is_ready else f"for-{name}"))

    def _launch(self, deployment: Deployment, plan: Plan, folder: Path) -> str:
        """A folder of its own is first made by an export."""
        engine, target = plan.release.engine, self.base_model or UNNAMED_TARGET
        is_gguf = engine.serving.layout == "gguf"
        drafter = folder / GGUF_NAME if is_gguf else folder
        public = replace(
            deployment,
            drafter=f"./{drafter}" if drafter.name else "./",
            target=TARGET_PLACEHOLDER if is_gguf else target,
        )
        commands = [shlex.join(engine.serving.command(public))]
        if folder.name:
            words = ["export", ".", "--target", target, "--for", engine.name, "-o", folder.name]
            commands.insert(0, forge_command(*words))
        notes = [f"Needs {engine.title} {plan.minimum_version.version} or later."]
        if is_gguf:
            notes.append(f"`{TARGET_PLACEHOLDER}` stands for the target's own GGUF file.")
        # The findings' own words may hold paths.
        cautions = {f.code for f in checks.engine_findings(plan) if f.severity == "warning"}
        if cautions:
            check = forge_command("validate", ".", "--target", target, "--engine", engine.name)
            notes.append(f"**Caution:** `{check}` warns of {', '.join(sorted(cautions))}.")
        return "\n".join(
            [f"### {engine.title}", "", " ".join(notes), "", "```sh", *commands, "```"]
        )
