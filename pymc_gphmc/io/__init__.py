"""The store, the surrogate file, and their migrations."""
