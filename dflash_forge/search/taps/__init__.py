"""Reading the taps from `fc` alone, with one pass of the target and none of the drafter."""
