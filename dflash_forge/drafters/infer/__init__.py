"""Geometry, target and references to a spec with a source for each field."""
