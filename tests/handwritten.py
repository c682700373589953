"""Surrogates that are written down and not learnt, so that a test knows just how wrong they are."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm

from pymc_gphmc import Surrogate
from pymc_gphmc.emulator.expert import Prediction
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.bounds import SoftBounds
from pymc_gphmc.posterior.finalisation import finalised
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.loop_state import SearchStatus
from pymc_gphmc.state.validation import Validation
from tests.factorised import true_density_of
from tests.support import SEED, slopes

N_CHECKED = 40


def zero(rows):
    return np.zeros(len(rows))


@dataclass(frozen=True)
class Formula:
    """An emulator whose outputs and whose uncertainty are given functions of the inputs (B, d)."""

    function: Callable
    sigma: Callable = zero
    noise: float = 0.0
    structure: str | None = None
    gradient: Callable | None = None  # of a single output, where differences would be slow

    row_size = 1

    def predict(self, inputs):
        def outputs(rows):
            return self.function(rows).reshape(len(rows), -1)

        def pullback(by_outputs):
            if self.gradient:
                return by_outputs * self.gradient(inputs)
            return slopes(lambda rows: np.sum(by_outputs * outputs(rows), axis=1), inputs)

        no_ceiling = np.full(len(inputs), np.inf)
        return Prediction(outputs(inputs), no_ceiling, zero(inputs), pullback)

    def uncertainty(self, inputs):
        return self.sigma(inputs)

    def without_classifier(self):
        return self

    def with_tight_sphere(self, runs):
        return self

    def output_std(self, inputs, runs):
        return np.zeros_like(self.predict(inputs).outputs)

    def without_variance(self):
        return self

    def with_variance(self, runs):
        return self


def handwritten(model, function, *, centres=None, store=None, **options):
    """A surrogate whose emulator is `Formula(function, **options)`.

    `model` is a PyMC model or a factorisation. There is a mode near each of `centres`, or else near
    the initial point. Like a surrogate that was learnt, it has called that point, and knows its
    error from a batch of fresh calls.
    """
    factorisation = Factorisation(model).compile() if isinstance(model, pm.Model) else model
    true_density = true_density_of(factorisation, store=store)
    first = true_density(Batch(factorisation.initial[None], "search"))
    if factorisation.output_shapes is None:  # That call failed.
        factorisation.bind((function(first.runs.inputs)[0].shape,))
    rng = np.random.default_rng(SEED)
    emulator = Formula(function, **options)
    q = _equilibrated(factorisation, emulator, centres or [factorisation.initial], rng)
    batch = true_density(Batch(q.pooled_draws(N_CHECKED, rng), "explore"))
    predicted = q.density.value(batch.positions)
    evaluations = first.extended(batch)
    n_outputs = sum(map(math.prod, factorisation.output_shapes))
    exploration = Exploration(
        q=q,
        evaluations=evaluations,
        validations=[
            Validation(1, predicted, batch.logp, np.ones(N_CHECKED, bool), emulator.noise)
        ],
        search_status=SearchStatus(n_starts=3, is_cut_short=False, is_finding_modes=False),
        blocks=(),
        n_calls=len(evaluations),
        seconds=0.0,
        uses_jacobian=factorisation.offers_jacobian(n_outputs),
    )
    return Surrogate(exploration, true_density)


def _equilibrated(factorisation, emulator, centres, rng):
    size = factorisation.layout.size
    no_wall = SoftBounds(np.zeros(size), np.full(size, np.inf), np.zeros((0, 2), int))
    density = SurrogateDensity(factorisation, emulator, no_wall)
    factor = 0.1 * np.eye(size)[:, factorisation.layout.continuous]
    modes = [
        Population.gaussian(np.array(centre), 0.0, factor, factorisation.joint, rng)
        for centre in centres
    ]
    return finalised(SurrogatePosterior.equilibrated(density, modes, rng, is_trusted=False), rng)
