"""One folder for each kind of drafter."""
