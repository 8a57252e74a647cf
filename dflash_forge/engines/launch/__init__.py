"""A user's own launch line, for `validate --command` and `export --command`. It is never run."""
