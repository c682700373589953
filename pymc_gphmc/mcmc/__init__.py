"""Markov transitions on arrays and callables. Each moves B independent walkers at once."""
