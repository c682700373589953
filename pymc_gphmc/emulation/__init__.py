"""A Gaussian process in the simulator's place, kept safe where it has seen nothing."""
