"""Quantized copies of a target, made by each format's own library, and their acceptance."""
