"""Random-walk Metropolis and plain HMC on the true density, to compare GPHMC with."""

import math
from typing import ClassVar

import numpy as np
import pymc as pm

from pymc_gphmc.api.steps.base import COMMON_STATS, TRAJECTORY_STATS, CountingStep, Stats, Vars
from pymc_gphmc.common.arguments import count
from pymc_gphmc.common.types import Array, Seed
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.mcmc.adaptation import TARGET_ACCEPTANCE, Metric, Warmup
from pymc_gphmc.mcmc.hamiltonian import Dynamics, hmc_step, leapfrog
from pymc_gphmc.mcmc.target import Target, acceptance_probability
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluation
from pymc_gphmc.posterior.true_density import TrueDensity, true_state

_MAX_STEPS = 512  # leapfrog steps in a trajectory, unless the user sets `n_steps`


class _ReferenceStep(CountingStep):
    """A step that tunes a step size and a metric on the chain's own draws."""

    def __init__(
        self,
        vars: Vars = None,
        *,
        step_size: float | None = None,
        metric: Metric = "dense",
        model: pm.Model | None = None,
        rng: Seed = None,
    ) -> None:
        super().__init__(vars, model)
        if metric not in ("unit", "diagonal", "dense"):
            raise ValueError(f"metric must be 'unit', 'diagonal' or 'dense', not {metric!r}.")
        if step_size is not None and not step_size > 0:
            raise ValueError(f"step_size must be positive, or None to adapt it, not {step_size}.")
        self._step_size = step_size
        self._metric = metric
        self._factorise()
        self.start_chain(np.random.default_rng(rng))

    def start_chain(self, rng: np.random.Generator) -> None:
        if self._true_density.factorisation.is_stale():
            self._factorise()
        super().start_chain(rng)
        self._warmup = Warmup(self._free, self._step_size, self._metric)

    def _factorise(self) -> None:
        factorisation = Factorisation(self.model, "loglik").compile()
        self._true_density = TrueDensity(factorisation, Evaluator(factorisation.simulator))

    def _current(self, position: Array, is_moved: bool, *, jacobian: bool) -> Evaluation:
        """Return the evaluation at `position`, with a call only if its inputs are new."""
        here = self._here
        if is_moved or here is None:
            here = here and self._true_density.recall(position, here.run)
            here = here or self._evaluate(position, jacobian=jacobian)
        if here.logp == -np.inf and self._iteration == 1:
            raise ValueError(
                "No finite start: the log density is -inf or NaN at the chain's first point. "
                f"Pass initvals= to pm.sample. {here.failure or ''}"
            )
        return here


class MetropolisHastings(_ReferenceStep):
    """Random-walk Metropolis with a normal proposal, at one call per iteration.

    Parameters
    ----------
    vars : list of variables, optional
        By default all the model's continuous variables.
    step_size : float, optional
        The proposal's scale, relative to the metric. By default it is adapted.
    metric : {"dense", "diagonal", "unit"}
        How much of the posterior's covariance the proposal learns while tuning.
    model : pymc.Model, optional
    rng : int or numpy.random.Generator, optional
        Used only outside `pymc.sample`, which seeds each chain itself.
    """

    name = "metropolis_hastings"
    stats_dtypes_shapes: ClassVar = COMMON_STATS

    def _transition(self, position: Array, is_moved: bool) -> tuple[Array, Stats]:
        here = self._current(position, is_moved, jacobian=False)
        warmup = self._warmup
        step_size = warmup.step_size
        n_free = warmup.factor.shape[1]
        step = step_size * warmup.factor @ self.rng.standard_normal(n_free)
        proposal = self._evaluate(here.position + step)
        rate = float(acceptance_probability(np.asarray(proposal.logp - here.logp)))
        self._here = here = proposal if self.rng.random() < rate else here
        if self.tune:
            # The best rate falls from 0.44 in one dimension to 0.234 in many (Gelman et al. 1996).
            warmup.learn(here.position, rate, target=0.234 + 0.206 / n_free)
        return here.position, {"lp": here.logp, "acceptance_rate": rate, "step_size": step_size}


class HMC(_ReferenceStep):
    """Hamiltonian Monte Carlo on the true gradient, at one call per leapfrog step.

    Parameters
    ----------
    vars : list of variables, optional
        By default all the model's continuous variables.
    step_size : float, optional
        By default it is adapted, to an acceptance rate of 0.8.
    n_steps : int, optional
        Leapfrog steps per trajectory. By default a random number, which on average gives a
        quarter period of the posterior's widest direction.
    metric : {"diagonal", "dense", "unit"}
        How much of the posterior's covariance the inverse mass matrix learns while tuning.
    model : pymc.Model, optional
    rng : int or numpy.random.Generator, optional
        Used only outside `pymc.sample`, which seeds each chain itself.
    """

    name = "reference_hmc"
    stats_dtypes_shapes: ClassVar = {**COMMON_STATS, **TRAJECTORY_STATS}

    def __init__(
        self,
        vars: Vars = None,
        *,
        step_size: float | None = None,
        n_steps: int | None = None,
        metric: Metric = "diagonal",
        model: pm.Model | None = None,
        rng: Seed = None,
    ) -> None:
        self._n_steps = count("n_steps", n_steps)
        super().__init__(vars, step_size=step_size, metric=metric, model=model, rng=rng)
        simulator = self._true_density.factorisation.simulator
        if simulator.n_inputs and not simulator.offers_jacobian(1):
            raise ValueError(
                f"HMC needs a gradient, and {simulator.name} has none. Use GPHMC or "
                "MetropolisHastings, or give the blackbox a gradient=."
            )

    def _transition(self, position: Array, is_moved: bool) -> tuple[Array, Stats]:
        here = self._current(position, is_moved, jacobian=True)
        warmup = self._warmup
        quarter_period = math.pi / 2 * warmup.widest / warmup.step_size
        n_steps = self._n_steps or min(
            math.ceil(quarter_period * self.rng.uniform(0.5, 1.5)), _MAX_STEPS
        )
        dynamics = Dynamics(warmup.factor, warmup.step_size, n_steps)
        start = true_state(self._true_density.factorisation, here)
        end, outcome = hmc_step(start, Target(self._density), dynamics, self.rng, leapfrog)
        self._here = here = here if end is start else self._evaluations[-1]
        stats = {name: values[0] for name, values in outcome._asdict().items()}
        if self.tune:
            warmup.learn(here.position, stats["acceptance_rate"], TARGET_ACCEPTANCE)
        return here.position, stats | {"lp": here.logp}

    def _density(self, positions: Array) -> tuple[Array, Array]:
        """Return the true log density (1,) and its gradient (1, D), for one call."""
        evaluation = self._evaluate(positions[0], jacobian=True)
        return true_state(self._true_density.factorisation, evaluation)[1:]
