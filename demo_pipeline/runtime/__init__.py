"""Runs built engines. Knows nothing of how they were exported or built."""
