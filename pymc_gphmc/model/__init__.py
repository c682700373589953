"""From a PyMC model to arrays and callables."""
