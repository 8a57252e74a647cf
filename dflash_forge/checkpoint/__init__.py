"""Bytes to a tensor table, and streamed values."""
