"""Exact chains, which take their proposals from a finalised surrogate.

A chain follows the true density p, and walkers follow the surrogate density q. Read `chain` first.

- A *swap* exchanges the positions of the chain and one walker, if a Metropolis test accepts it.
- *Rasmussen's move* is an HMC trajectory from the chain's own position, whose end is tested on p.
  It replaces most swaps if the surrogate is poor (`moves`, `tuning`).
- A walker's *turn* is its offer of a swap, and a *batch* is the turns whose calls are made at the
  same time (`walkers`).
- The *error* at a point is log p - log q there.
- The *free* coordinates are those that the chain moves. Other step methods move the rest.
- A *plan* is a store's record of the calls that are about to be made, from which a chain resumes.
- A *check* is a call at a proposal. Under a tolerance, only some proposals get one (`tolerance`).
"""
