"""Acceptance of a running server, from its own counters."""
