"""Write, check and measure the config.json of a DFlash drafter."""

__version__ = "0.1.0"
