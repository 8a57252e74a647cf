"""Checks and benchmarks of reading what trainers save."""
