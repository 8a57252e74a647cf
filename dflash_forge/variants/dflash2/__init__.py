"""DFlash 2."""
