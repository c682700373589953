"""A problem as a plain log density on unconstrained vectors, for samplers outside PyMC."""

from functools import cache

import numpy as np
import pytensor
from pymc.blocking import DictToArrayBijection, RaveledVars
from pymc.pytensorf import join_nonshared_inputs
from scipy.optimize import least_squares

N_HINTS = 256


class Unconstrained:
    """The "loglik" form, with the transforms that PyMC's own samplers use.

    `hints` are posterior draws in those coordinates. Peers start from them, at no charge.
    """

    def __init__(self, problem):
        model = problem.model("loglik")
        point = model.initial_point()
        [judged] = model.replace_rvs_by_values([model["judged"]])
        variables = {variable.name: variable for variable in model.value_vars}
        graphs, z = join_nonshared_inputs(
            point, [model.logp(), judged], [variables[name] for name in point]
        )
        self._logp, self._judged = (pytensor.function([z], g, trust_input=True) for g in graphs)
        origin, self._layout = DictToArrayBijection.map(point)
        draws = np.random.default_rng(0).choice(problem.reference.draws, N_HINTS, replace=False)
        self.hints = np.array([self._locate(draw, origin) for draw in draws])

    def logp(self, z):
        value = float(self._logp(np.ravel(z).astype(float)))
        return -np.inf if np.isnan(value) else value

    def judged(self, positions):
        """The judged quantities at `positions` (..., D)."""
        return np.apply_along_axis(lambda z: self._judged(z.astype(float)), -1, positions)

    def starts(self, n, rng):
        return rng.choice(self.hints, n, replace=False)

    def initvals(self, n, rng):
        return [
            DictToArrayBijection.rmap(RaveledVars(z, self._layout)) for z in self.starts(n, rng)
        ]

    def _locate(self, draw, origin):
        return least_squares(lambda z: self._judged(z) - draw, origin).x


unconstrained = cache(Unconstrained)
