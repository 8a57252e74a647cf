"""The table of fields, the dialects, and what a config means."""
