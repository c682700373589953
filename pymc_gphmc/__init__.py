"""Exact Bayesian inference for expensive likelihoods: Gaussian-process HMC for PyMC."""
