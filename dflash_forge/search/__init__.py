"""Finding the values that neither a drafter's shapes nor its target fix.

fingerprint, passages, taps  reading the taps from fc, the text for it, and what the peaks settle
rivals, masks                the other readings that the weights could have
smooth_score, race           comparing two readings, and choosing among many
start, climb, outcome        what is believed before the search, the search, and what it has shown
budget                       how much it does, and when it stops
draft_count                  tune's choice
"""
