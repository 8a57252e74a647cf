"""The last rule on a config: the JSON Schema catches what no other rule names."""

from __future__ import annotations

from dflash_forge.config.schema import schema_problem
from dflash_forge.core.findings import Finding, warning
from dflash_forge.rules.rule import Outcomes, rule
from dflash_forge.rules.typed_config import TypedConfig


@rule("schema")
def schema(config: TypedConfig, found: list[Finding]) -> Outcomes:
    """The config fits the schema. The other rules name the usual violations, with better advice."""
    if config.layout == "speculators" or any(each.severity != "info" for each in found):
        return
    # A GGUF file need hold neither of these: llama.cpp takes them from the target.
    stand_ins = {"vocab_size": 1, "num_target_layers": 1} if config.layout == "gguf" else {}
    if problem := schema_problem(stand_ins | config.keys):
        message = f"The config does not fit the schema: {problem}."
        yield warning("schema-violation", message, "Correct it.")
