"""Small pure rules that turn a config, its weights and its target into findings."""
