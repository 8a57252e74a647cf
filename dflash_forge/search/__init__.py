"""Finding the values that neither a drafter's shapes nor its target fix.

fingerprint, taps  reading the taps from fc, and what its peaks settle
rivals, masks      the readings that the weights could have
smooth_score       comparing two readings, and racing many
contest            smoke's short race of a config against its rivals
climb, outcome     recover's search, and what it has shown
block_size         where the drafts show that training ended
budget             how much it does, and when it stops
timings, draft_count  tune's evidence, and its choice
"""
