"""A model's factorisation written in NumPy, on which the loop and the chains need no compiler.

Priors and likelihoods map rows (B, n) to their log density (B,) and its gradient (B, n).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm

from pymc_gphmc.api.explore import explore_density
from pymc_gphmc.blackboxes.streams import generator
from pymc_gphmc.common.hashes import digest
from pymc_gphmc.execution.stored_evaluator import open_evaluator
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.model.layout import Layout
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity
from pymc_gphmc.posterior.true_density import Batch, TrueDensity
from pymc_gphmc.runs.names import Names
from tests.support import SEED


@dataclass(frozen=True)
class Normal:
    mean: object
    sd: object

    def __call__(self, rows):
        white = (rows - self.mean) / self.sd
        terms = -(white**2) / 2 - np.log(np.sqrt(2 * np.pi) * self.sd)
        return terms.sum(axis=1), -white / self.sd

    def draws(self, shape, rng):
        return rng.normal(self.mean, self.sd, shape)

    def declare(self, name, size):
        pm.Normal(name, self.mean, self.sd, shape=size)


@dataclass(frozen=True)
class Flat:
    """An improper prior, whose draws lie around the origin."""

    mean = 0.0

    def __call__(self, rows):
        return np.zeros(len(rows)), np.zeros_like(rows)

    def draws(self, shape, rng):
        return rng.uniform(-1, 1, shape)

    def declare(self, name, size):
        pm.Flat(name, shape=size)


@dataclass(frozen=True)
class Itself:
    """The likelihood of a simulator that returns a log-likelihood."""

    def __call__(self, rows):
        return rows[:, 0], np.ones_like(rows)


class Simulator:
    """`function` of a vector, with its `jacobian` and its `coarse` model if it has them."""

    name = "function"
    data_key = ""
    blackboxes = ()
    has_many_invocations = False

    def __init__(self, function, n_inputs, *, jacobian=None, coarse=None, stochastic=False):
        self.function = function
        self.names = Names({"x": (n_inputs,)}, [""])
        self.n_inputs = n_inputs
        self.jacobian = jacobian
        self.coarse = coarse and Simulator(coarse, n_inputs)
        self.has_coarse = coarse is not None
        self.is_stochastic = stochastic

    def __call__(self, inputs, jacobian):
        options = {"rng": generator(self.name, [inputs])} if self.is_stochastic else {}
        outputs = np.asarray(self.function(inputs, **options), dtype=float)
        return [outputs], np.atleast_2d(self.jacobian(inputs)) if jacobian else None

    def invocations(self, inputs):
        return 1

    def remember(self, inputs, outputs, shapes):
        """No trace records the outputs, so none need be remembered."""


class Factorised:
    """A model of one vector `x`, which is the simulator's input.

    It has all that the loop and the chains ask of a `Factorisation`. The `options` are those of
    `Simulator`.
    """

    subject = "the outputs of function"
    emulate = None
    read_variables = ("x",)
    discrete_inputs = ()
    quantities_needing_calls = ()
    has_simulated_prior = False
    has_recorded_outputs = False

    def __init__(self, function, prior, likelihood=None, *, size=2, initial=None, **options):
        self.simulator = Simulator(function, size, **options)
        self.prior = prior
        self.likelihood = likelihood or Itself()
        self.centre = np.full(size, prior.mean, dtype=float)
        self.initial = self.centre if initial is None else np.array(initial, dtype=float)
        self.layout = Layout.of({"x": self.initial})
        self.joint = self.layout.continuous
        self.categorical = ~self.joint
        self.output_ndims = [1 if likelihood else 0]
        self.output_shapes = None
        self.signature = {"variables": f"x[{size}]", "simulator": f"function with {size} inputs"}
        self.key = digest(repr((prior, self.likelihood, self.signature)))

    @cached_property
    def model(self):
        """The prior alone, from which `pm.sample` learns the name and the shape of `x`."""
        with pm.Model() as model:
            self.prior.declare("x", self.layout.size)
        return model

    def before(self, positions):
        return positions.copy(), self.prior(positions)[0]

    def pullback(self, positions, cotangents):
        return self.prior(positions)[1], cotangents

    def after(self, positions, outputs):
        loglik, by_outputs = self.likelihood(outputs)
        return loglik, np.zeros_like(positions), by_outputs

    def bind(self, output_shapes):
        self.output_shapes = output_shapes

    def quantities(self, positions, outputs):
        return {"x": positions}

    def offers_jacobian(self, n_outputs):
        return self.simulator.jacobian is not None

    def prior_draws(self, n, rng):
        return self.prior.draws((n, self.layout.size), rng)

    def other_starts(self):
        return [] if self.initial is self.centre else [self.centre]

    @property
    def observed(self):
        return {}

    def is_stale(self):
        return False


def true_density_of(factorisation, **options):
    """The `options` are `store`, `executor` and `workers`."""
    return TrueDensity(factorisation, open_evaluator(factorisation.simulator, **options))


def explored(factorisation, *, rng=SEED, store=None, executor=None, workers=None, **options):
    """What `explore` gives, with the same options."""
    true_density = true_density_of(factorisation, store=store, executor=executor, workers=workers)
    return explore_density(true_density, rng, **options)


def fitted_to_prior(factorisation, n_runs, blocks=()):
    """A surrogate density that is learnt from draws of the prior, with no loop; and its runs."""
    positions = factorisation.prior_draws(n_runs, np.random.default_rng(0))
    evaluations = true_density_of(factorisation)(Batch(positions, "explore"))
    draws = State(positions, evaluations.logp, np.zeros_like(positions))
    options = {"last": None, "error": 0.0, "trusts_jacobians": False, "blocks": blocks}
    return SurrogateDensity.fit(factorisation, evaluations, [draws], **options), evaluations.runs
