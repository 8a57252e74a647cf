"""The `dflash-forge` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from dflash_forge import __version__
from dflash_forge.cli.options import SingleValued
from dflash_forge.core.findings import ForgeError

COMMANDS = (
    "inspect",
    "infer-config",
    "validate",
    "diff",
    "smoke",
    "recover",
    "compare",
    "tune",
    "export",
    "probe",
    "trace",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dflash-forge {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Write, check and measure the config.json of a DFlash drafter.

    Example: dflash-forge infer-config drafter.safetensors --target Qwen/Qwen3.6-27B
    """


def build_app(arguments: Sequence[str]) -> typer.Typer:
    """Only the command that is asked for is imported, which keeps start-up short."""
    app = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in [name for name in arguments[:1] if name in COMMANDS] or COMMANDS:
        module = import_module(f"dflash_forge.cli.{name.replace('-', '_')}")
        app.command(name, cls=SingleValued)(module.command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    app = build_app(arguments)
    if "--json" in arguments:
        sys.exit(_run_for_json(app, arguments))
    app(arguments, prog_name="dflash-forge")


def _run_for_json(app: typer.Typer, arguments: Sequence[str]) -> int:
    """Run so that a usage error, too, leaves one JSON object on stdout."""
    try:
        return int(app(arguments, prog_name="dflash-forge", standalone_mode=False) or 0)
    except Exception as failure:
        # typer's usage errors have no public base class in every supported release.
        if not hasattr(failure, "format_message"):
            raise
        from dflash_forge.cli.output import print_failure

        usage = ForgeError("usage", failure.format_message(), "Run the command with --help.")
        print_failure(usage.finding, as_json=True)
        return 2
