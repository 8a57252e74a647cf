"""Finding, from a trace, the config under which a drafter predicts its target best."""
