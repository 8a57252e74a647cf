"""The config that an export will carry, and everything that speaks against exporting it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.inputs import ConfigFile, defaults_used
from dflash_forge.commands.new_config import for_publishing
from dflash_forge.commands.recovered import unused_recovered
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.config.provenance import NOTE_KEY, read_note
from dflash_forge.config.zlab import write_zlab
from dflash_forge.core.advice import shell_path
from dflash_forge.core.findings import Finding, ForgeError, info, listed
from dflash_forge.drafters.registry import variant_named
from dflash_forge.drafters.unfamiliar import UNFAMILIAR
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.registry import ENGINES
from dflash_forge.export.config_file import without_private_keys
from dflash_forge.export.workarounds import Plan, as_exported
from dflash_forge.rules.assumed import assumed_values, other_target
from dflash_forge.rules.engine_view import view_of, with_named_engine
from dflash_forge.rules.inputs import CheckInputs, examine
from dflash_forge.rules.rules import diagnose
from dflash_forge.targets.facts import TargetFacts

# Rewriting settles these by picking one spelling, so only the original shows them.
_AMBIGUITIES = (
    "block-size-conflict",
    "config-conflict",
    "rope-theta-conflict",
    "sliding-window-off",
)


def require_exportable(checkpoint: Checkpoint, anatomy: Anatomy, engine: Engine) -> None:
    serving = engine.serving
    if not engine.exports(anatomy.variant):
        others = [other.name for other in ENGINES if other.exports(anatomy.variant)]
        fix = f"Export it for {' or '.join(others)}." if others else "Name a DFlash drafter."
        if anatomy.variant == UNFAMILIAR.name:
            fix = "Serve the folder as its trainer wrote it; `dflash-forge validate` checks that."
        raise ForgeError(
            "variant-unsupported",
            f"{checkpoint.source} is {variant_named(anatomy.variant).title}, "
            f"which cannot be exported for {engine.name}.",
            fix,
        )
    for finding in anatomy.findings:
        if finding.code == "tensor-unknown" and not serving.skips_unknown_tensors:
            raise ForgeError(
                "engine-cannot-express",
                f"{finding.message} {engine.name} would fail to load them.",
                "Save the drafter without them, or export for another engine.",
            )
    lacks_t2d = anatomy.draft_vocab_size and "t2d" not in checkpoint.tensors
    if lacks_t2d and serving.layout == "speculators":
        message = f"speculators needs t2d beside d2t, and {checkpoint.source} lacks it."
        raise ForgeError("tensor-missing", message, "Export the checkpoint that has both.")


def checked_spec(
    config: ConfigFile, checkpoint: Checkpoint, anatomy: Anatomy, target: TargetFacts, engine: str
) -> tuple[ResolvedConfig, list[Finding]]:
    """The complete spec. Raises if the weights or the target contradict it."""
    note = read_note(config.raw, config.origin)
    anatomy = as_exported(anatomy, checkpoint)
    inputs = config.usable(anatomy, target)
    _refuse_guesses(inputs)
    # vLLM has no default activation for the speculators layout.
    spec = inputs.resolved.replace(hidden_act=inputs.resolved.hidden_act)
    findings = defaults_used(spec, config.origin)
    spec = spec.replace(extras=for_publishing(spec.extras, note, checkpoint, target))

    spec, private = without_private_keys(spec)
    if private:
        message = f"Left out of the config, as a secret or a local place: {listed(private, 8)}."
        fix = "Where a command needs the target, pass --target." * (f"{NOTE_KEY}.target" in private)
        findings.append(info("private-keys-left-out", message, fix))

    def faults(raw: dict[str, Any]) -> tuple[Finding, ...]:
        seen = examine(raw, config.origin, anatomy=anatomy, target=target, engine=engine)
        return diagnose(replace(seen, path=config.path)).findings

    findings += faults(write_zlab(spec.as_stated()))
    refuse_errors(findings)
    findings += [
        replace(found, severity="warning", fix="Check the value in the exported config.")
        for found in faults(config.raw)
        if found.code in _AMBIGUITIES
    ]
    findings += [found for found in other_target(inputs) if isinstance(found, Finding)]
    if note.assumed:
        findings += [replace(found, severity="warning") for found in assumed_values(inputs)]
    return spec, [*config.findings, *findings]


def _refuse_guesses(inputs: CheckInputs) -> None:
    """An export would turn a loader's default for these into a stated value."""
    spec, origin = inputs.resolved, inputs.origin
    unsafe = ["target_layer_ids", "mask_token_id", "block_size", "rope_theta"]
    if inputs.spec.sliding_window:
        unsafe.append("layer_types")
    if inputs.geometry is None:
        unsafe += ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    if missing := [*spec.missing, *(name for name in unsafe if name in spec.defaulted)]:
        raise ForgeError(
            "config-key-missing",
            f"{origin} does not give {', '.join(missing)}, and the weights cannot show that.",
            "Add it, or write a whole config with `dflash-forge infer-config` or `recover`.",
        )
    if spec.block_size < 2:
        message = f"{origin} sets block_size to {spec.block_size}, which leaves room for no draft."
        raise ForgeError("config-value-invalid", message, "Use the block size from training.")


def engine_findings(plan: Plan) -> list[Finding]:
    """Read the export as the engine will, and report all that does not arrive."""
    view = view_of(plan.release, plan.inputs, plan.weights, plan.launch)
    if plan.release.engine.serving.layout == "gguf":
        # Its config rules are those of its own converter, which an export does not go through.
        codes = {fault.code for fault in plan.release.faults_for(plan.setup)}
        return [found for found in with_named_engine([], view) if found.code in codes]
    fix = "Measure the effect with `dflash-forge probe`, or export for another engine."
    return [
        replace(found, fix=fix) if found.code == "engine-differs" else found
        for found in with_named_engine([], view)
    ]


def recovered_config_unused(
    config: ConfigFile, checkpoint: Checkpoint, options: Mapping[str, object]
) -> list[Finding]:
    """`options` are this export's own, by flag; the advice repeats them with the other config."""
    words = ["export", shell_path(checkpoint.source)]
    for flag, value in options.items():
        if value:
            words += [flag] if value is True else [flag, str(value)]
    return unused_recovered(config, checkpoint, [*words, "--force", "--config"])


def refuse_errors(findings: Sequence[Finding]) -> None:
    if errors := [found for found in findings if found.severity == "error"]:
        raise ForgeError(errors[0].code, " ".join(e.message for e in errors), errors[0].fix)
