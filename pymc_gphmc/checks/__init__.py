"""How far a result can be trusted, in figures, words and pictures."""
