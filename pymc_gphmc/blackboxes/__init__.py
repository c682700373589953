"""`blackbox`, which makes a function of NumPy arrays into an Op that a model can use."""
