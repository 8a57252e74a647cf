"""Finding the values that neither a drafter's shapes nor its target fix.

fingerprint, taps     reading the taps from fc, and what its peaks settle
rivals, masks         the other readings that the weights could have
smooth_score, race    comparing two readings, and choosing among many
start, climb, outcome what is believed before the search, the search, and what is known after it
"""
