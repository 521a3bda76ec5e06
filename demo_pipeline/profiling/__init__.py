"""Where the time of an engine goes."""
