"""Options that several commands share."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from dflash_forge.core.redaction import without_secrets

TARGET_HELP = "The model that the drafter serves: a hub id, a folder or a config.json."

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a report.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Drafter = Annotated[
    str,
    typer.Argument(
        metavar="DRAFTER",
        help="A safetensors or PyTorch file, a folder or a hub id.",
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
        help="JSON, JSON Lines, CSV, or text with one prompt a line. Default: a built-in set.",
    ),
]


class SingleValued(TyperCommand):
    """A command that refuses two values for one option, where click would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            self._refuse_repeats(ctx, args)
            return super().parse_args(ctx, args)
        except Exception as failure:  # a usage error repeats what was typed
            vars(failure)["message"] = without_secrets(getattr(failure, "message", ""))
            raise

    def _refuse_repeats(self, ctx: Any, args: list[str]) -> None:
        options = {
            name: option
            for option in self.params
            if option.param_type_name == "option" and not getattr(option, "is_flag", False)
            for name in option.opts
        }
        seen: dict[str | None, str] = {}
        words = iter(args[: args.index("--")] if "--" in args else args)
        for word in words:
            name, joined, value = word.partition("=") if word.startswith("--") else _split(word)
            if option := options.get(name):
                value = value if joined else next(words, "")
                if seen.setdefault(option.name, value) != value and not option.multiple:
                    ctx.fail(
                        f"{name} takes one value, and got {seen[option.name]!r} and {value!r}."
                    )


def _split(word: str) -> tuple[str, str, str]:
    """A short option may have its value attached, as in -oFILE."""
    return word[:2], word[2:], word[2:]
