# forwarder
# ruff: noqa
# mypy: ignore-errors
