"""A hub id or a folder to the facts that a drafter depends on."""
