"""Three posteriors of posteriordb in which each observation comes from one of two hidden states."""

import math

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered

from tests.benchmarks.problems.posteriordb import Published


def log_normal(y, mean, sd):
    return -(((y - mean) / sd) ** 2) / 2 - np.log(sd * math.sqrt(2 * math.pi))


def log_add(a, b, xp):
    """log(exp(a) + exp(b)), also for complex steps, which `np.logaddexp` refuses."""
    if xp is pt:
        return pt.logaddexp(a, b)
    shift = np.maximum(np.real(a), np.real(b))
    return shift + np.log(np.exp(a - shift) + np.exp(b - shift))


def ordered_pair(name, mean, sd, *, initval, positive):
    """Two normal variables, confined to where the first is the smaller."""
    order = Ordered(positive=positive)
    return pm.Normal(name, mean, sd, shape=2, default_transform=order, initval=np.array(initval))


class Mixed(Published):
    """A likelihood that is not location and scale. `terms` gives it in NumPy and in PyTensor."""

    def log_densities(self, predicted, noise=None):
        return self.terms(predicted, self.observed, np)

    def observe(self, predicted, noise, observed):
        pm.Potential("observed", self.terms(predicted, observed, pt).sum())


class NormalMixture(Mixed):
    """Two normal components. Outputs: the mixture's log density at each observation."""

    dataset, variant, dimension = "low_dim_gauss_mix", "low_dim_gauss_mix", 5

    def prepare(self, y, **_):
        self.observed = y

    def prior(self):
        mu = ordered_pair("mu", 0, 2, initval=[-1.0, 1.0], positive=False)
        x = pt.concatenate([mu, pm.HalfNormal("sigma", 2, shape=2), [pm.Beta("weight", 5, 5)]])
        return x, x

    def simulate(self, x):
        first, second = (log_normal(self.observed, x[k], x[2 + k]) for k in (0, 1))
        return log_add(np.log(x[4]) + first, np.log(1 - x[4]) + second, np)

    def terms(self, predicted, observed, xp):
        return predicted


@numba.njit(cache=True, error_model="numpy")
def _forward_filter(to_first, shares):
    """The probability of the first state at each time, given the observations before it.

    `to_first` is that of moving there from either state, and `shares` that of being there given
    one observation alone. The states are equally likely at the start.
    """
    forecasts = np.full_like(shares, 0.5)
    for t in range(len(shares) - 1):
        first, second = forecasts[t] * shares[t], (1 - forecasts[t]) * (1 - shares[t])
        forecasts[t + 1] = (first * to_first[0] + second * to_first[1]) / (first + second)
    return forecasts


class HiddenMarkov(Mixed):
    """Two states. Outputs: the emissions' parameters, and the first state's forecast log odds.

    A subclass gives `concentration`, whose rows are the Dirichlet priors of the transition matrix's
    rows, `emission_prior`, and `emissions`: the observations' log densities in either state.
    """

    @property
    def n_outputs(self):
        return self.dimension - 2 + len(self.observed)

    def prior(self):
        to_first, emission = pm.Beta("to_first", *self.concentration.T), self.emission_prior()
        transitions = pt.stack([to_first, 1 - to_first], axis=1).ravel()
        return pt.concatenate([to_first, emission]), pt.concatenate([transitions, emission])

    def simulate(self, x):
        first, second = self.emissions(x[2:], self.observed, np)
        forecasts = _forward_filter(x[:2].copy(), (1 + np.tanh((first - second) / 2)) / 2)
        return np.append(x[2:], np.log(forecasts / (1 - forecasts)))

    def terms(self, predicted, observed, xp):
        emission, log_odds = predicted[: self.dimension - 2], predicted[self.dimension - 2 :]
        first, second = self.emissions(emission, observed, xp)
        return log_add(log_odds + first, second, xp) - log_add(log_odds, 0.0, xp)


class NormalHMM(HiddenMarkov):
    """Each state emits normal draws of unit variance around its own mean."""

    dataset, variant, dimension = "hmm_example", "hmm_example", 4

    def prepare(self, y, **_):
        self.observed, self.concentration = y, np.ones((2, 2))

    def emission_prior(self):
        return ordered_pair("mu", [3, 10], 1, initval=[3.0, 10.0], positive=True)

    def emissions(self, means, observed, xp):
        return [log_normal(observed, means[k], 1.0) for k in (0, 1)]


class Drive(HiddenMarkov):
    """Is a basketball player driving? Inverse speed and distance to the hoop are exponential."""

    dataset, variant, dimension = "bball_drive_event_0", "hmm_drive_0", 6

    def prepare(self, u, v, alpha, **_):
        self.observed, self.concentration = np.column_stack([u, v]), alpha

    def emission_prior(self):
        return pt.concatenate(
            [
                ordered_pair(name, [0, 3], 1, initval=[1.0, 3.0], positive=True)
                for name in ("slowness_rate", "distance_rate")
            ]
        )

    def emissions(self, rates, observed, xp):
        return [(xp.log(rates[k::2]) - rates[k::2] * observed).sum(axis=1) for k in (0, 1)]
