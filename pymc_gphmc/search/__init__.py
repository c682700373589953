"""The search for the posterior's modes, which chooses where to call but makes no call itself.

Read `multistart` first, which manages all the local searches, and then `trust_region`, which
advances one of them. The package `state` defines features, prior deviations and requests.

- *Screening* is calling the simulator at draws from the prior, in order to choose starts.
- A *local search* climbs from one start by a trust-region method. Its *centre* is its best point,
  and its *normal* is its normal approximation to the posterior there.
- A *local model* is the log density with a simple fit in place of the simulator, near a centre.
- A *stencil* is a fixed pattern of calls around a centre, such as finite differences.
- A simulator *has residuals* if it returns predictions of the data, and not a log-likelihood.
- A *level* is a value of an integer parameter. A *neighbour* is a local search that tries another
  level beside a known optimum.
- An optimum is *significant* if its estimated mass is not negligible beside the largest.
- A *plateau* is an optimum at which the data leave some input undetermined.
- A posterior is *rugged* if some local search has stalled far below the best.
"""
