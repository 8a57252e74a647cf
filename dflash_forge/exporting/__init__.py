"""A checked drafter to the files that an engine loads."""
