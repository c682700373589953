"""An exact chain for a poor surrogate of a simulator that has a gradient."""

import math
from statistics import fmean

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.mcmc.adaptation import TARGET_ACCEPTANCE, adapted_step_size, falling_gain
from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.kernel import Transition
from pymc_gphmc.mcmc.split import split_trajectory
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.model.digests import digest
from pymc_gphmc.posterior.chain import Chain, Draw, Use
from pymc_gphmc.posterior.exact import Batch, Evaluation, Evaluations, ExactDensity
from pymc_gphmc.simulator.evaluator import Plan

_LENGTH = 2.2  # a quarter of a normal's period, once the jitter has shortened it
_JITTER = 2.0
_MAX_STEPS = 32


class SplitChain(Chain):
    """Each block is a trajectory of split HMC. Its step size adapts in the phase "tune" alone."""

    exact: ExactDensity
    n_burn_in = 120  # Draws from a poor surrogate are no draws from the posterior.
    _step_size, _n_adapted = 0.0, 0

    def advance(self, here: Evaluation, n: int, phase: str) -> list[Draw]:
        """The trajectory's length decides the number of draws, and not `n`."""
        [inner], calls = self.proposer.kernel.dynamics, list[Evaluation]()
        step_size = self._step_size or min(inner.step_size, _LENGTH)
        # While the step size is unknown, short trajectories teach as much as long ones.
        most = _MAX_STEPS if phase != "tune" else 1 + self._n_adapted // 3
        dynamics = Dynamics(
            inner.factor, step_size, min(math.ceil(_LENGTH / step_size), most), _JITTER
        )

        def true(positions: Array) -> tuple[Array, Array]:
            key = self._key(
                "split", self.n_moves, digest(here.position), f"{step_size:.6g}", len(calls)
            )
            plan = self._planned(key) or {"position": positions[0]}
            calls.extend(self._evaluate(key, plan, Batch(np.array([plan["position"]]), phase)))
            return self._state(calls[-1])[1:]

        surrogate, rng = own_algebra()(self.proposer.kernel.target.density), self._stream(Use.MOVES)
        with np.errstate(all="ignore"):
            stops = [
                *split_trajectory(
                    self._state(here), true, surrogate, dynamics, inner.step_size / 2, rng
                )
            ]
        self.n_moves, draws = self.n_moves + len(calls), list[Draw]()
        for call, (_, [logq], outcome, [is_accepted]) in zip(calls, stops, strict=True):
            drawn, [rate] = call if is_accepted else here, outcome.acceptance_rate
            kinetic = outcome.energy[0] + drawn.logp
            move = Transition(
                call.position,
                logq,
                np.nan,
                kinetic,
                step_size,
                len(draws) + 1,
                outcome.diverging[0],
            )
            draws.append(Draw(drawn, call, move, call.logp - logq, rate))
        if phase == "tune":
            self._n_adapted += 1
            rate = fmean(each.acceptance_rate for each in draws)
            gain = falling_gain(self._n_adapted)
            self._step_size = min(
                adapted_step_size(step_size, rate, TARGET_ACCEPTANCE, gain), _LENGTH
            )
        return draws

    def _state(self, here: Evaluation) -> State:
        return State(here.position[None], np.array([here.logp]), self.exact.gradient(here)[None])

    def _evaluate(self, key: str | None, plan: Plan, batch: Batch) -> Evaluations:
        return super()._evaluate(key, plan, batch._replace(jacobian=True))
