"""Comparing configs and checkpoints by meaning, and rating each difference."""
