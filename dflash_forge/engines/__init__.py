"""What each engine does with a config, as read from its source. Pure functions only."""
