"""The SQLite file that keeps every run, and what is needed to resume from it."""
