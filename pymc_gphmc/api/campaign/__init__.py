"""`Campaign`: exploration and exact draws for a simulator that Python never calls."""
