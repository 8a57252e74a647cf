"""The client for a running engine."""
