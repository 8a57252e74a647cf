"""The meaning of a drafter config, and a reader and a writer for each dialect."""
