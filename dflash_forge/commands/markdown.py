# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.cli.page import markdown_report as markdown_report
