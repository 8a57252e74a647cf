"""Prompts, acceptance statistics and the verdict."""
