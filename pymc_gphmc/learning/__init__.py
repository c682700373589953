"""The loop that chooses each batch of calls, fits the surrogate, and decides when to stop."""
