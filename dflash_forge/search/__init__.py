"""Finding the values that neither a drafter's shapes nor its target fix."""
