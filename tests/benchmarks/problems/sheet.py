"""A correlated field whose posterior is a thin curved sheet, and can be drawn from exactly."""

import numpy as np
import pymc as pm

from pymc_gphmc import blackbox

N_OUTPUTS, NOISE = 12, 0.1


class Sheet:
    """The field is `root @ w` for standard normal w, and `rotation` splits w into (u, v).

    The outputs are `gains * u + bend(v)`. Given v they are linear in u, so v can be drawn by
    rejection from its prior, and then u from a normal.
    """

    def __init__(self, size, seed=0):
        rng = np.random.default_rng([size, seed])
        places = np.linspace(0, 1, size)
        self.size = size
        self.root = np.linalg.cholesky(np.exp(-np.abs(places[:, None] - places) / 0.2))
        sensors = np.exp(-((places - np.linspace(0, 1, N_OUTPUTS)[:, None]) ** 2) / 0.01)
        self.rotation = np.linalg.qr((sensors @ self.root).T, mode="complete")[0]
        self.whitening = np.linalg.solve(self.root.T, self.rotation)
        self.gains = np.geomspace(5, 0.3, N_OUTPUTS)
        self.hidden = rng.normal(size=(size, 40)) / np.sqrt(size)
        self.mixing = 0.012 * self.gains * rng.normal(size=(40, N_OUTPUTS))
        truth = self.root @ rng.normal(size=size)
        self.data = self.simulate(truth) + rng.normal(0, NOISE, N_OUTPUTS)

    def bend(self, v):
        """A smooth function of the part of the field that the sensors do not see."""
        field = v @ (self.root @ self.rotation[:, N_OUTPUTS:]).T
        return np.cos(2 * field @ self.hidden) @ self.mixing

    def simulate(self, x):
        w = x @ self.whitening
        return self.gains * w[..., :N_OUTPUTS] + self.bend(w[..., N_OUTPUTS:])

    def misfit(self, x):
        return np.sum((self.simulate(x) - self.data) ** 2, axis=-1) / NOISE**2

    def exact_draws(self, n, rng):
        v = rng.normal(size=(10 * n, self.size - N_OUTPUTS))
        variances = self.gains**2 + NOISE**2
        left = self.data - self.bend(v)
        loglik = -np.sum(left**2 / variances, axis=1) / 2
        rows = np.flatnonzero(rng.random(len(v)) < np.exp(loglik - loglik.max()))[:n]
        noise = NOISE * rng.normal(size=(len(rows), N_OUTPUTS)) / np.sqrt(variances)
        u = self.gains * left[rows] / variances + noise
        return np.c_[u, v[rows]] @ (self.root @ self.rotation).T

    def model(self, form="MvNormal"):
        """With the prior as an `MvNormal`, as a `GP`, or `whitened` by hand."""
        with pm.Model() as model:
            if form == "MvNormal":
                x = pm.MvNormal("x", np.zeros(self.size), cov=self.root @ self.root.T)
            elif form == "GP":
                gp = pm.gp.Latent(cov_func=pm.gp.cov.Matern12(1, 0.2))
                x = gp.prior("x", np.linspace(0, 1, self.size)[:, None])
            else:
                x = pm.Deterministic("x", self.root @ pm.Normal("w", shape=self.size))
            outputs = pm.Deterministic("outputs", blackbox(self.simulate, N_OUTPUTS)(x))
            pm.Normal("y", outputs, NOISE, observed=self.data)
        return model

    def step(self, campaign, n):
        """Make one round of `n` runs."""
        inputs = campaign.ask(n).drop(columns="run").to_numpy()
        campaign.tell((inputs, self.simulate(inputs)))
