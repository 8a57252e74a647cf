"""Findings, files and the guard on writing, JSON, redaction, the hub and limits."""
