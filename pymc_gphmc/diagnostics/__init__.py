"""How far a surrogate and its draws can be trusted, and what they cost."""
