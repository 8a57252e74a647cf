"""Files, JSON, the hub, limits, bundled data, and the guard on writing."""
