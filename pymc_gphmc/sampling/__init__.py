"""Exact chains, which take their proposals from a finished surrogate."""
