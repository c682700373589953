"""The loop that chooses each batch of calls, fits the surrogate, and decides when to stop.

Read `loop` first. The package `state` defines requests and validations, and `search` defines
screening and local searches.

- A *plain draw* is a draw from q. The plain draws of a batch measure the surrogate error.
- An *acquired point* is chosen for being both probable and uncertain (`acquisition`).
- An *underpredicted point* is a run at which p was appreciable, and far above q.
- A *block* is a group of outputs that read only a few inputs, and a *probe* is a call that is made
  to find blocks (`structure`).
- A *coarse model* is a cheap approximation to the simulator, and the *discrepancy* is the
  correction that turns its outputs into the simulator's (`multifidelity`).
"""
