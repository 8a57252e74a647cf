"""Scripts as commands and words. None of these readers runs anything."""
