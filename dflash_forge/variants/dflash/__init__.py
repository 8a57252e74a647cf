"""DFlash 1."""
