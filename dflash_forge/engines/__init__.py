"""The engines: how each reads a config, its known faults, its launch line and its server."""
