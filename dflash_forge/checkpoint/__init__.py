"""Bytes to a tensor table, and the table to a variant and its geometry."""
