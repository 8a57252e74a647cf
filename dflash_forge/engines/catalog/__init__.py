"""What is known of each engine: NAME.toml has its tables, and NAME.py what is no table."""
