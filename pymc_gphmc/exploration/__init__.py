"""Learning a surrogate once, before any chain starts."""
