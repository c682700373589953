"""Make calls of a simulator, in this process or on workers, and keep them in a store.

Read `call` first, for one call, and then `evaluator`, for a batch.

- *Evaluator*: the object that turns a batch of inputs into runs, perhaps by way of a store.
- *Runner*: the part of an evaluator that decides where calls are made (`executors`).
- *Invocation*: one use of a blackbox's function. A call of a simulator may contain several.
- *Dry run*: an evaluation of the simulator in which a stand-in answers for every blackbox.
- *Spot check*: a repeat of an earlier call, to test that the simulator has not changed.
- *Relay*: a connection through which a chain's process uses an executor that its parent holds.
"""
