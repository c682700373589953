"""Make calls of a simulator, in this process or on workers, and keep them in a store."""
