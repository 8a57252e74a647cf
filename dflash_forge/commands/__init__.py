"""One package for each command, and the inputs that they share."""
