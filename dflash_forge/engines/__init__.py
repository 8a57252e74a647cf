"""One folder for each engine: what it reads, its known faults, its launch line and counters."""
