"""A small seeded DFlash trainer: templated prompts, greedy rollouts, then a few CPU minutes."""
