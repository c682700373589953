"""Runs as users have them: frames, arrays and text files."""
