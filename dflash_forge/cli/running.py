"""Options of the commands that run models."""

from __future__ import annotations

from typing import Annotated

import typer

from dflash_forge.commands.text_source import NEW_TOKENS

REPLIES_FROM = {"target": "by the target", "server": "by the server", "text": "from --text"}

Gpus = Annotated[
    str | None,
    typer.Option(
        "--gpus", metavar="0,1", help="Shard the target over these GPUs. Default: the best present."
    ),
]
Device = Annotated[
    str | None, typer.Option("--device", metavar="DEVICE", help="cpu, cuda, cuda:N or mps.")
]
Dtype = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        metavar="DTYPE",
        help="float32, bfloat16 or float16. Default: as stored; float32 on a CPU if it fits.",
    ),
]
MaxMemory = Annotated[
    str | None,
    typer.Option(
        "--max-memory",
        metavar="SIZE",
        help="The most of the target to put on each device, such as 20GiB; the rest is offloaded.",
    ),
]
SaveTrace = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Save the target's text and every layer's states."),
]
Trace = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Use a saved trace instead of running the target."),
]
Text = Annotated[
    str | None,
    typer.Option(
        "--text", metavar="FILE", help="Conversations with their replies: one pass over the target."
    ),
]
Server = Annotated[
    str | None,
    typer.Option(
        "--server", metavar="URL", help="Your running server writes the replies: one pass, too."
    ),
]
MaxNewTokens = Annotated[
    int | None,
    typer.Option(metavar="N", help=f"For each reply. Default: {NEW_TOKENS}, or all of --text."),
]
Temperature = Annotated[float, typer.Option(metavar="T", help="0 decodes greedily.")]
TopP = Annotated[float, typer.Option(metavar="P", help="When sampling.")]
TopK = Annotated[int, typer.Option(metavar="K", help="When sampling; 0 is off.")]
Seed = Annotated[int, typer.Option(metavar="N", help="When sampling.")]
Thinking = Annotated[
    bool, typer.Option("--thinking/--no-thinking", help="The chat template's thinking switch.")
]
RawLastTap = Annotated[
    bool, typer.Option("--raw-last-tap", help="Read a tap on the last layer before the final norm.")
]
MinAcceptance = Annotated[
    float | None, typer.Option(metavar="X", help="Exit with 1 below this acceptance length.")
]
