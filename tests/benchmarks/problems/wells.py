"""Random mixtures of normal wells, as a log-likelihood under a normal prior."""

import numpy as np
import pymc as pm
from scipy import stats
from scipy.special import softmax

from tests.benchmarks.meter import Metered

PRIOR_SD, LEAST_BASIN = 3.0, 0.05


class Wells:
    """Two to four wells in one to five dimensions, each highest over 5% of the prior or more."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.dimension, n = rng.integers(1, 6), rng.integers(2, 5)
        prior = rng.normal(0, PRIOR_SD, (2000, self.dimension))
        while True:
            self.centres = rng.uniform(-4, 4, (n, self.dimension))
            self.widths = 0.1 * 4 ** rng.random((n, 1)) * rng.uniform(0.7, 1.4, self.centres.shape)
            self.log_weights = np.log(rng.dirichlet(np.full(n, 3.0)))
            gaps = np.linalg.norm(self.centres[:, None] - self.centres, axis=-1) + 99 * np.eye(n)
            if self.shares(prior).min() >= LEAST_BASIN and gaps.min() > 6 * self.widths.max():
                break
        # A third of the runs start on an optimum, a third beside one, and a third have no start.
        start = rng.choice(self.centres) + rng.normal(0, 0.2 * (seed % 3), self.dimension)
        self.initvals = None if seed % 3 == 2 else {"x": start}

    def terms(self, x):
        white = (x[..., None, :] - self.centres) / self.widths
        return self.log_weights - np.sum(white**2 / 2 + np.log(self.widths), axis=-1)

    def loglik(self, x):
        return np.logaddexp.reduce(self.terms(x), axis=-1)

    def labels(self, x):
        """A mask (..., well) of the highest well at each position."""
        return self.terms(x).argmax(axis=-1)[..., None] == np.arange(len(self.centres))

    def shares(self, x):
        return self.labels(x).mean(axis=0)

    @property
    def masses(self):
        evidence = stats.norm.logpdf(self.centres, scale=np.hypot(PRIOR_SD, self.widths))
        return softmax(self.log_weights + evidence.sum(axis=1))

    def model(self):
        with pm.Model() as model:
            x = pm.Normal("x", 0, PRIOR_SD, shape=self.dimension)
            pm.Potential("loglik", Metered(self.loglik)(x))
        return model
