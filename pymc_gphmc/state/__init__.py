"""All that an exploration knows, as plain data, and the file that holds it."""
