"""The emulator, which learns from runs to predict the simulator's outputs from its inputs.

This package knows no PyMC model. Read `trainer.py` first, through which every GP is fitted, and
then `expert.py`. `training.py` and `network_expert.py` fit an expert with each kind of trend, and
`emulator.py` combines experts. `fitting.fit_emulator` is the entry point.

- An *expert* is one GP, which is fitted to one mode, to one block or, with a network, to all modes.
- A *trend* is a prior mean of the GP that is fitted beforehand: a polynomial, or a *network*.
- The *gate* chooses the expert that predicts at each input.
- A *block* is a group of outputs that depends on only a few of the inputs.
- *Features* (k of them) are the inputs after a *warp*, such as the logarithm, and whitening.
- *Components* (r of them) are the principal components of the outputs after a *link*, such as the
  logarithm. An expert's GP maps features to components.
- The *scales* are the choice of warps, of links and of the kernel's axes.
- A run is *good* if the true density is above zero there. Its *deficit* is how far its log density
  lies below the posterior's *edge*, the level under which the posterior has almost no mass.
- A run's *nugget* is the standard deviation, in nats, by which the GP may miss that run.
- The *guards* keep an expert from inventing modes. They are the *sphere*, outside which heavy tails
  replace the GP, and the *ceiling*, a bound on the emulated log-likelihood. The *failure
  classifier* also lowers q, where calls fail.
- A *pullback* applies the chain rule backwards, and `by_x` is a gradient with respect to x.

Shapes use B for the rows of a batch, n for runs or draws, d for inputs and m for outputs.
"""
