"""Published drafters, and which of them match."""
