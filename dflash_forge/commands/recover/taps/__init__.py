"""Reading the tapped layers from `fc` alone, with one pass of the target and none of the drafter."""
