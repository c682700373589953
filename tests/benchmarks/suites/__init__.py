"""One module for each suite. Its docstring is the heading, and `run(options)` prints the rest."""
