"""`Campaign`: exploration and exact draws in a few wide rounds, with all state in a store.

Read `campaign` first. `asked_runs` reads a campaign from its store, `status` learns from the
results, and `rounds` chooses the next batch. `running` and `set_up` let the driver make the runs,
and `traces` turns real runs into draws.

- A run is *asked for* when it is handed to the user or the driver, and *told* when its result comes
  back (`telling`). It is *pending* in between, unless the user has *given up* waiting for it.
- A run's *number* is its place in the order of asking, from 0.
- An *exact batch* holds proposals for exact chains, and not points to learn from (`exact_batches`).
- A *member* is one real run of an ensemble (`members`). If the surrogate stays poor, each member
  gets an exact chain (`chains`). `stepping` chooses the moves, and `chain_status` judges them.
- The `called` factorisation is that of the simulator which the user runs. The *learnt* one differs
  only for a stochastic simulator, whose log-likelihood is emulated in place of its outputs.
- A *stray*, or outlier, is a run whose outputs disagree with an emulator that predicts the other
  runs well.
"""
