"""Options that several commands share."""

from __future__ import annotations

from typing import Annotated

import typer

TARGET_HELP = "The model that the drafter serves: a hub id, a folder or a config.json."

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a report.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Drafter = Annotated[
    str,
    typer.Argument(
        metavar="DRAFTER", help="A safetensors file, a shard index, a folder or a hub id."
    ),
]
Target = Annotated[str, typer.Option("--target", "-t", metavar="TARGET", help=TARGET_HELP)]
RecordedTarget = Annotated[
    str | None,
    typer.Option(
        "--target", "-t", metavar="TARGET", help=f"{TARGET_HELP} Default: the recorded one."
    ),
]
Config = Annotated[
    str | None,
    typer.Option("--config", metavar="FILE", help="Default: config.json beside the weights."),
]
Prompts = Annotated[
    str | None,
    typer.Option(
        "--prompts",
        metavar="FILE",
        help="A JSON list, JSON Lines, or text with one prompt a line. Default: a built-in set.",
    ),
]
