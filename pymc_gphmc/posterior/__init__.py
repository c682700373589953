"""The true density p, the surrogate density q, and draws from q.

Read `true_density` first, then `surrogate_density` and `surrogate_posterior`.

- A *position* is a vector of all D parameters, in PyMC's transformed space.
- An *evaluation* is a position with its true log density and the run behind it (`evaluations`).
- The emulator's *guards* limit what it predicts far from its runs. One of them, the *ceiling*, caps
  the emulated log-likelihood.
- *Sigma* is the emulator's standard deviation for log q, in nats.
- A mode's *region* is the part of the space that is assigned to it, and its *share* is its fraction
  of q's mass.
- A *finalised* surrogate no longer learns, and its walkers' convergence has been tested
  (`finalisation`).
- A *ladder* is a fixed sequence of powers beta, down which sequential Monte Carlo brings walkers
  from a tempered q to q itself.
- A *site* is one place in the model at which a blackbox is applied, and an *invocation* is a
  blackbox with the values of its arguments (`emulation`).
"""
