"""The target, its placement, traces, the decode loop and replay, for any proposer."""
