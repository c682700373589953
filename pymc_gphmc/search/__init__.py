"""Finding the posterior's modes with as few calls as possible."""
