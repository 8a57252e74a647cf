"""How each engine is started with a drafter, and how it counts accepted drafts."""
