"""The true density p, the surrogate density q, and draws from q."""
