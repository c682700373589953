"""What users call to get draws: `explore`, `Surrogate`, `Campaign` and the step methods.

Read `explore` first. It factorises a model, has `driver` run an `explorer`, and returns a
`surrogate.Surrogate`. `steps` holds the step methods for `pm.sample`, and `campaign` does the same
work in a few wide rounds. `from_pest` builds a model from a PEST control file.

- The *loop* (`learning.loop`) chooses each batch of an exploration, and the *driver* makes its
  calls. A *study*, which is an explorer or a campaign, stands between the two.
- A *plan* is a store's record of a batch, written before its calls so that the work can resume.
- A *spot check* repeats a few earlier calls, to test that the simulator has not changed.
- The *coarse model* is a cheap approximation to the simulator, which the user may supply.
"""
