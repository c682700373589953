"""One exact chain: it swaps with walkers on the surrogate, or makes Rasmussen's move."""

from collections import deque
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.hamiltonian import hmc_step
from pymc_gphmc.mcmc.kernel import Moves
from pymc_gphmc.mcmc.resampling import dequantised
from pymc_gphmc.mcmc.swap import swap_rate
from pymc_gphmc.mcmc.target import State, Target
from pymc_gphmc.model.digests import digest
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.true_density import Batch, TrueDensity, true_gradient
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.sampling.proposer import Proposer
from pymc_gphmc.sampling.tolerance import EstimatedDensity
from pymc_gphmc.sampling.tuning import TrueGradientTuning, Tuning
from pymc_gphmc.sampling.walkers import Walkers

_MAX_STARTS = 50


class Draw(NamedTuple):
    """The chain's next state, and the proposal that was paid for on the way."""

    here: Evaluation
    proposal: Evaluation
    move: Moves  # one row
    surrogate_error: float  # log p - log q at the proposal
    acceptance_rate: float

    def stats(self, n_inputs: int) -> dict[str, Any]:
        """Its entries in a trace's `sample_stats`."""
        proposal = self.proposal
        return {
            "lp": self.here.logp,
            "acceptance_rate": self.acceptance_rate,
            "step_size": self.move.step_size,
            "n_steps": self.move.n_steps,
            "energy": self.move.kinetic - self.here.logp,
            "diverging": self.move.diverging,
            "surrogate_error": self.surrogate_error,
            "failed_inputs": proposal.inputs if proposal.failure else np.full(n_inputs, np.nan),
        }


class Stream(IntEnum):
    """What a stream of random numbers is for."""

    WALKERS, DRAW = range(2)


class Chain:
    """Exact transitions of the coordinates in the mask `free`; the others stay as given.

    Each draw takes its random numbers from a stream named by the seed and the count of draws
    before it. So moves can be read from a store, and the next is still what it would have been.

    Parameters
    ----------
    n_parallel : int
        How many walkers' calls run at once.
    uses_true_gradient : bool
        Whether Rasmussen's move follows the true gradient.
    name : str, optional
        Identifies the proposer. With it, a store keeps each move's plan before its calls.

    Attributes
    ----------
    paid : list of Evaluation
        Each that the chain has asked for, until its owner takes them.
    """

    def __init__(
        self,
        proposer: Proposer,
        true_density: TrueDensity | EstimatedDensity,
        free: Array,
        rng: np.random.Generator,
        *,
        n_parallel: int = 1,
        uses_true_gradient: bool = False,
        name: str | None = None,
    ) -> None:
        self.paid: list[Evaluation] = []
        self._kernel = proposer.kernel
        self._true_density = true_density
        self._free = free
        self._name = name
        self._seed = rng.integers(2**63, size=2).tolist()
        self._n_draws = 0
        self._walkers = Walkers(proposer, n_parallel, partial(self._stream, Stream.WALKERS))
        self._called: deque[tuple[Moves, Evaluation]] = deque()
        self._arrival: tuple[Evaluation, Moves] | None = None  # the last swap that was accepted
        self._dynamics = [each.holding(~free) for each in self._kernel.dynamics]
        error = proposer.error if free.all() else max(proposer.error, 0.5)
        self.tuning = (TrueGradientTuning if uses_true_gradient else Tuning)(
            error, self._dynamics[0]
        )
        if proposer.q.density.noise:  # Trajectories cannot help with that.
            self.tuning.end_swap_trial(efficiency=1)
        elif not proposer.q.mixes:
            self.tuning.end_swap_trial(efficiency=0)

    def start(self, position: Array, phase: str, *, is_fresh: bool) -> Evaluation:
        """Evaluate `position` or, if `is_fresh` or it has no density, start at a walker."""
        if not is_fresh:
            key = self._key("start", [f"{x:.9g}" for x in position])
            if (here := self._evaluate_one(key, position, phase)).logp > -np.inf:
                return here
        for _ in range(_MAX_STARTS):
            move, here = self._next_walker(position, phase)
            self._walkers.end_turn(move.position)
            if here.logp > -np.inf:
                return here
        raise ValueError(
            f"No finite start: the log density was zero at {_MAX_STARTS} draws from the surrogate. "
            f"Check the starting values of the other variables. Last failure: {here.failure}"
        )

    def advance(self, here: Evaluation, phase: str) -> Draw:
        """Make one draw. In the phase "tune", the choice of move and its length adapt."""
        rng = self._stream(Stream.DRAW, self._n_draws)
        self._n_draws += 1
        tuning = self.tuning
        is_due = phase == "tune" and tuning.share and not tuning.is_over
        if not (is_due or rng.random() < tuning.share):
            return self._swap(here, phase, rng)
        if isinstance(tuning, TrueGradientTuning):
            return self._true_gradient_trajectory(here, tuning, phase, rng)
        return self._surrogate_trajectory(here, phase, rng)

    def _swap(self, here: Evaluation, phase: str, rng: np.random.Generator) -> Draw:
        """Offer the next walker the chain's free coordinates, in exchange for its own."""
        move, proposal = self._next_walker(here.position, phase)
        offered, logq = self._as_walker(here, move, rng)
        own_error = here.logp - logq
        error = proposal.logp - float(move.logp)
        rate = float(swap_rate(own_error, error))
        if phase == "tune":
            self.tuning.see_swap(own_error, error)
        if not self._free.all():
            error = proposal.logp - self._logq(np.where(self._free, move.position, here.position))
        if rng.random() >= rate:
            self._walkers.end_turn(move.position)
            return Draw(here, proposal, move, error, rate)
        self._walkers.end_turn(offered)
        self._arrival = proposal, move
        return Draw(proposal, proposal, move, error, rate)

    def _as_walker(
        self, here: Evaluation, move: Moves, rng: np.random.Generator
    ) -> tuple[Array, float]:
        """Where a swap would put the walker that has made `move`, and log q there."""
        if self._arrival and self._arrival[0] is here and self._free.all():
            return self._arrival[1].position, float(self._arrival[1].logp)
        integers = ~self._true_density.factorisation.layout.continuous
        own = dequantised(here.position[None], integers, rng)[0]
        position = np.where(self._free, own, move.position)
        logq = self._logq(position)
        self._arrival = here, move._replace(position=position, logp=np.array(logq))
        return position, logq

    def _next_walker(self, position: Array, phase: str) -> tuple[Moves, Evaluation]:
        """Its move, and the true density there with the other coordinates as in `position`."""
        if not self._called:
            key = self._key("swaps", self._walkers.n_turns)
            if plan := self._planned(key):
                moves = [Moves(*map(np.array, each)) for each in plan["moves"]]
            else:
                moves = self._walkers.next_block()
            positions = np.where(self._free, [move.position for move in moves], position)
            called = self._evaluate(key, {"moves": moves}, Batch(positions, phase))
            self._called.extend(zip(moves, called, strict=True))
        move, proposal = self._called.popleft()
        position = np.where(self._free, proposal.position, position)
        if np.array_equal(position, proposal.position):
            return move, proposal
        known = self._true_density.recall(position, proposal.run)  # Another step method has moved.
        return move, known or self._evaluate_one(None, position, phase)

    def _surrogate_trajectory(self, here: Evaluation, phase: str, rng: np.random.Generator) -> Draw:
        """Rasmussen's move: a swap with a walker that set out from the chain's own point."""
        with sampler_arithmetic():
            [region] = self._kernel.region_of(here.position[None])
            target = self._kernel.target.confined(self._kernel.region_of, region)
            start = target.at(here.position[None])
            dynamics = self.tuning.dynamics(self._dynamics[region])
            end, outcome = hmc_step(start, target, dynamics, rng)
        move = Moves.of(end, outcome).rows(0)
        own_error = here.logp - float(start.logp[0])
        if end is start:
            draw = Draw(here, here, move, own_error, 0.0)
        else:
            proposal = self._evaluate_one(self._draw_key(here, 0), move.position, phase)
            error = proposal.logp - self._logq(proposal.position)
            rate = float(swap_rate(own_error, error))
            draw = Draw(proposal if rng.random() < rate else here, proposal, move, error, rate)
        if phase == "tune":
            self.tuning.see_trajectory(draw.acceptance_rate, [])
        return draw

    def _true_gradient_trajectory(
        self, here: Evaluation, tuning: TrueGradientTuning, phase: str, rng: np.random.Generator
    ) -> Draw:
        """The same, but the true gradient kicks the trajectory, at a call for each step."""
        calls: list[Evaluation] = []
        states: list[State] = []

        def note(evaluation: Evaluation) -> State:
            force = np.nan_to_num(true_gradient(self._true_density.factorisation, evaluation))
            calls.append(evaluation)
            states.append(State(evaluation.position[None], np.r_[evaluation.logp], force[None]))
            return states[-1]

        def call(position: Array) -> Evaluation:
            key = self._draw_key(here, len(calls))
            return self._evaluate_one(key, position, phase, jacobian=True)

        has_gradient = here.run is None or here.run.jacobian is not None  # A swap asks for none.
        start = note(here if has_gradient else call(here.position))
        target = Target(lambda positions: note(call(positions[0]))[1:])
        dynamics = tuning.dynamics(self._dynamics[0])
        if start.logp[0] == -np.inf:  # The gradient fails here. No trajectory comes, so none goes.
            dynamics = dynamics._replace(n_steps=0)
        end, outcome = hmc_step(start, target, dynamics, rng)
        rate = float(outcome.acceptance_rate[0])
        if phase == "tune":
            tuning.see_trajectory(rate, [start] if end is start else states[1:])
        proposal = calls[-1]
        move = Moves.of(end, outcome).rows(0)
        stay = calls[0] if dynamics.n_steps else here
        error = proposal.logp - self._logq(proposal.position)
        return Draw(stay if end is start else proposal, proposal, move, error, rate)

    @sampler_arithmetic()
    def _logq(self, position: Array) -> float:
        return float(self._kernel.target.logp(position[None])[0])

    def _stream(self, use: Stream, number: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(use, number)))

    def _key(self, *place: Any) -> str | None:
        return self._name and repr((self._name, Moves._fields, self._seed, place))

    def _draw_key(self, here: Evaluation, n_calls: int) -> str | None:
        return self._key(self._n_draws, digest(here.position), n_calls)

    def _planned(self, key: str | None) -> Plan | None:
        return self._true_density.evaluator.plan(key) if key else None

    def _evaluate_one(
        self, key: str | None, position: Array, phase: str, *, jacobian: bool = False
    ) -> Evaluation:
        """At `position`, or at the one that a store has for it, which differs by rounding."""
        plan = self._planned(key) or {"position": position}
        return self._evaluate(key, plan, Batch(np.array([plan["position"]]), phase, jacobian))[0]

    def _evaluate(self, key: str | None, plan: Plan, batch: Batch) -> Evaluations:
        evaluations = (self._true_density.with_plan(key, plan) if key else self._true_density)(
            batch
        )
        self.paid += evaluations
        return evaluations
