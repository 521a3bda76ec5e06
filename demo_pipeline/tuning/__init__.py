"""Finds the fastest `Fast` settings that keep a pipeline's images close to its exact ones."""
