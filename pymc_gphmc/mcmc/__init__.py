"""Markov transitions on arrays and callables, each of which moves B independent walkers at once.

Read `target.py` first, then `kernel.py`, which combines the moves, and `population.py`, which tunes
them. `convergence.py` checks that the walkers mix, and `annealing.py` takes over if they do not.
`swap.py` and `rasmussen.py` hold the two moves of exact chains.

- A *target* is the density that walkers follow. The *force* is the gradient that drives their
  trajectories, which is usually that of the log density.
- A *factor* is a square root F of a covariance F F'. The *metric* of HMC is given by the factor of
  its inverse mass matrix, and the *dynamics* are the metric, the step size and the number of steps.
- A *sweep* is importance resampling, a Metropolis step for each integer and one HMC trajectory.
  A *move* is the sweeps that a walker makes between two draws.
- A *box* is a change of coordinates that puts bounded parameters back on their own scale.
- A *region* is the part of the space that belongs to one mode, and has its own dynamics.
- A *population* is a group of walkers. A `Population` holds one mode's draws and tuned moves.
- A *ladder* is a fixed sequence of powers beta, called *rungs*, through which sequential Monte
  Carlo anneals weighted walkers, called *particles*, from a tempered target to beta = 1.

Shapes use B for walkers, n for draws, D for parameters and k for the coordinates that a metric or a
mixture covers.
"""
