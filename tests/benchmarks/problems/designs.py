"""Questions of what to measure, and of which inputs matter, whose answers are known."""

import numpy as np
import pymc as pm
import xarray as xr
from scipy.signal import lfilter

from pymc_gphmc import blackbox


def dataset(**variables):
    """Arrays (n,) or (n, site) as four chains of draws, with the sites labelled s0, s1, ..."""
    dims = "chain", "draw", "site"
    draws = xr.Dataset(
        {k: (dims[: v.ndim + 1], v.reshape(4, -1, *v.shape[1:])) for k, v in variables.items()}
    )
    return draws.assign_coords(site=[f"s{i}" for i in range(draws.sizes.get("site", 0))])


def autoregression(rng, shape, rho):
    """Standard normal draws, each of which has the correlation `rho` with the one before."""
    shocks = rng.normal(size=shape)
    shocks[1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], shocks, axis=0)


class LinearGaussian:
    """Readings `H x` plus noise, and a target `w . x`, of five standard normal parameters."""

    def __init__(self, rng, n_sites, n_draws=4000, rho=0.0):
        self.H = rng.normal(size=(n_sites, 5))
        self.w = rng.normal(size=5)
        self.noise = rng.lognormal(-0.5, 0.7, n_sites)
        x = autoregression(rng, (n_draws, 5), rho)
        self.draws = dataset(reading=rng.normal(x @ self.H.T, self.noise), target=x @ self.w)

    def worth(self, sites):
        H = self.H[sites]
        covariances = H @ self.w
        K = H @ H.T + np.diag(self.noise[sites] ** 2)
        return covariances @ np.linalg.solve(K, covariances) / (self.w @ self.w)

    @property
    def worths(self):
        return np.array([self.worth([site]) for site in range(len(self.H))])

    def cumulative(self, labels):
        sites = [int(label[1:]) for label in labels]
        return np.array([self.worth(sites[: k + 1]) for k in range(len(sites))])


class FieldAndTwo:
    """Outputs `s + a rain + b pump + c s rain`, where s is a local mean of a correlated field.

    Each s, like rain and pump, is standard normal, so a term's variance is its weight squared.
    """

    def __init__(self, rng, side, n_outputs=10):
        cells = np.indices((side, side)).reshape(2, -1).T / side
        self.covariance = np.exp(-3 * np.linalg.norm(cells[:, None] - cells, axis=-1))
        means = np.exp(-16 * np.sum((rng.random((n_outputs, 1, 2)) - cells) ** 2, axis=-1))
        self.means = means / np.sqrt(np.diag(means @ self.covariance @ means.T))[:, None]
        self.weights = rng.normal(0, [[1], [1], [0.5]], (3, n_outputs))
        a, b, c = self.weights**2
        ones = np.ones(n_outputs)
        self.first = np.transpose([ones, a, b] / (1 + a + b + c))
        self.total = np.transpose([1 + c, a + c, b] / (1 + a + b + c))

    def simulate(self, field, rain, pump):
        a, b, c = self.weights
        s = field @ self.means.T
        return s + a * rain + b * pump + c * s * rain

    def model(self):
        with pm.Model() as model:
            field = pm.MvNormal("field", 0, chol=np.linalg.cholesky(self.covariance))
            simulator = blackbox(self.simulate, len(self.means))
            outputs = simulator(field, pm.Normal("rain"), pm.Normal("pump"))
            pm.Normal("y", outputs, 0.5, observed=np.zeros(len(self.means)))
        return model


class ZonedAquifer:
    """Steady flow to a river along one edge of 12 x 12 cells, in nine zones of transmissivity.

    The forecast is the drawdown in one cell that a new pump in another would cause.
    """

    SIDE, NOISE = 12, 0.05
    PUMP, WETLAND = 65, 111
    BOREHOLES, CANDIDATES = np.array([14, 21, 77, 129]), np.arange(0, 144, 5)

    def __init__(self):
        cells = np.arange(self.SIDE**2).reshape(self.SIDE, self.SIDE)
        self.zones = np.kron(np.arange(9).reshape(3, 3), np.ones((4, 4), int)).ravel()
        starts = np.r_[cells[:, :-1].ravel(), cells[:-1].ravel()]
        ends = np.r_[cells[:, 1:].ravel(), cells[1:].ravel()]
        self.faces = np.eye(cells.size)[starts] - np.eye(cells.size)[ends]
        self.river = np.diag(np.isin(cells, cells[:, -1]).ravel() * 2.0)

    def solve(self, log_t, recharge):
        conductances = 2 / (abs(self.faces) @ np.exp(-log_t[self.zones]))
        A = self.faces.T * conductances @ self.faces + self.river
        sources = np.c_[np.full(len(A), recharge), np.arange(len(A)) == self.PUMP]
        heads, drawdowns = np.linalg.solve(A, sources).T
        return heads, drawdowns[self.WETLAND]

    def simulator(self, cells):
        def flow(log_t, recharge):
            heads, drawdown = self.solve(log_t, recharge)
            return {"head": heads[cells], "drawdown": drawdown}

        return blackbox(flow, {"head": len(cells), "drawdown": ()})

    def model(self, cells, readings=None):
        """The heads in these `cells` are observed or, with no `readings`, are candidates."""
        with pm.Model(coords={"cell": cells}) as model:
            log_t = pm.Normal("log_t", 0, 0.4, shape=9)
            results = self.simulator(cells)(log_t, pm.LogNormal("recharge", np.log(0.05), 0.2))
            pm.Normal("reading", results["head"], self.NOISE, observed=readings, dims="cell")
            pm.Deterministic("drawdown", results["drawdown"])
        return model
