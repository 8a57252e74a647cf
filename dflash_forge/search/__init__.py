"""Finding the values that neither a drafter's shapes nor its target fix.

fingerprint, taps  reading the taps from fc, and what its peaks settle
rivals, masks      the readings that the weights could have
smooth_score       comparing two readings, and racing many
climb, outcome     the search, and what it has shown
budget             how much it does, and when it stops
draft_count        tune's choice
"""
