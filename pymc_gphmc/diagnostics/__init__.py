"""Measure how far a surrogate and its draws can be trusted, and what they cost.

Read `verdict` first. It gathers the *findings*, each of which is one reason to doubt the draws. The
other modules supply its evidence, or act on the same measurements:

- `audit` tests approximate draws against new calls, and `evidence` uses the audit to estimate the
  marginal likelihood.
- `calibration` decides how rarely chains may *check* a proposal, which means calling the simulator
  at it, and still keep a tolerance.
- `output_errors` tests the emulated outputs themselves, and not only the log density.
- `predictive_check` looks for misfits, by comparing the data with *replicates*: new data drawn from
  the fitted model.
- `mixing` and `costs` summarise a trace, and `advice` and `remedies` say what to do next.
- `stale_batches` finds a campaign's batches that no longer cover the posterior.
"""
