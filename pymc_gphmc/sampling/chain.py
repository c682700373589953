"""One exact chain: it swaps with walkers on the surrogate, or makes Rasmussen's move."""

from collections import deque
from enum import IntEnum
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.hashes import digest
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.hamiltonian import hmc_step
from pymc_gphmc.mcmc.kernel import Moves
from pymc_gphmc.mcmc.rasmussen import Offers
from pymc_gphmc.mcmc.resampling import dequantised
from pymc_gphmc.mcmc.target import State, Target
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.true_density import Batch, TrueDensity, true_state
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.sampling.moves import Draw, RasmussenMove
from pymc_gphmc.sampling.proposer import Proposer
from pymc_gphmc.sampling.tolerance import EstimatedDensity
from pymc_gphmc.sampling.tuning import TrueGradientTuning, Tuning
from pymc_gphmc.sampling.walkers import Walkers

_MAX_STARTS = 50  # walkers that are tried for a start with a finite density


class Stream(IntEnum):
    """The purpose of a stream of random numbers."""

    WALKERS, DRAW = range(2)


class Chain:
    """A Markov chain on the true density, which moves the coordinates in the mask `free`.

    The other coordinates stay as given. Each draw takes its random numbers from a stream that is
    determined by the seed and the number of earlier draws. Moves can therefore be read from a
    store, and the next move is still what it would have been.

    Parameters
    ----------
    n_parallel : int
        How many calls run at once.
    uses_true_gradient : bool
        Whether Rasmussen's move follows the true gradient.
    name : str, optional
        Identifies the proposer. With it, a store keeps each move's plan before its calls.

    Attributes
    ----------
    evaluations : list of Evaluation
        The evaluations that the chain has made since its owner last cleared this list.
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
        self.evaluations: list[Evaluation] = []
        self._kernel = proposer.kernel
        self._true_density = true_density
        self._free = free
        self._name = name
        self._seed = rng.integers(2**63, size=2).tolist()
        self._n_draws = 0
        self._walkers = Walkers(proposer, n_parallel, partial(self._stream, Stream.WALKERS))
        self._evaluated_moves: deque[tuple[Moves, Evaluation]] = deque()
        self._last_swap: tuple[Evaluation, Moves] | None = None  # the last swap that was accepted
        self._rasmussen = RasmussenMove(proposer, free)
        # Proposals from one point, each of which is tested if the chain is still there.
        self._prefetched: deque[tuple[Evaluation, Evaluation, Moves, float]] = deque()
        self._n_prefetched = true_density.evaluator.n_parallel if free.all() else 1
        error = proposer.error if free.all() else max(proposer.error, 0.5)
        self.tuning = Tuning(error)
        if uses_true_gradient:
            self.tuning = TrueGradientTuning(error, self._rasmussen.dynamics[0])
        if proposer.q.density.noise:  # Trajectories cannot avoid the rejections that noise causes.
            self.tuning.end_swap_trial(efficiency=1)
        elif not proposer.q.mixes:
            # Walkers that do not mix would have their swaps accepted and still explore little,
            # so the chain mostly makes Rasmussen's move.
            self.tuning.end_swap_trial(efficiency=0)

    @property
    def waits_for_each_call(self) -> bool:
        """Return whether some calls of the chain cannot be made at the same time."""
        is_serial = isinstance(self.tuning, TrueGradientTuning) or not self._free.all()
        return is_serial and self.tuning.share > 0

    def start(self, position: Array, best: Array, phase: str, *, is_fresh: bool) -> Evaluation:
        """Return the evaluation at which the chain starts.

        The start is `position`, unless `is_fresh` is set or the density is zero there. In those
        cases it is the first walker that has a finite log density, or else the `best` known run.
        """
        if not is_fresh:
            key = self._key("start", [f"{x:.9g}" for x in position])
            if (here := self._evaluate_one(key, position, phase)).logp > -np.inf:
                return here
        for _ in range(_MAX_STARTS):
            move, here = self._next_walker(position, phase)
            self._walkers.end_turn(move.position)
            if here.logp > -np.inf:
                return here
        here = self._evaluate_one(None, np.where(self._free, best, position), phase)
        if here.logp > -np.inf:
            return here
        raise ValueError(
            f"No finite start: the log density was zero at {_MAX_STARTS} draws from the surrogate, "
            "and at its best run. Check the starting values of the other variables. "
            f"Last failure: {here.failure}"
        )

    def advance(self, here: Evaluation, phase: str) -> Draw:
        """Return the next draw. In the phase "tune", the choice of move and its length adapt."""
        rng = self._stream(Stream.DRAW, self._n_draws)
        self._n_draws += 1
        tuning = self.tuning
        must_tune = phase == "tune" and tuning.share and not tuning.is_over
        if not (must_tune or rng.random() < tuning.share):
            return self._swap(here, phase, rng)
        if isinstance(tuning, TrueGradientTuning):
            return self._true_gradient_trajectory(here, tuning, phase, rng)
        return self._surrogate_trajectory(here, phase, rng)

    def _swap(self, here: Evaluation, phase: str, rng: np.random.Generator) -> Draw:
        """Return the draw from offering to swap the free coordinates with the next walker."""
        move, proposal = self._next_walker(here.position, phase)
        offered, logq = self._as_walker(here, move, rng)
        draw = Draw.tested(here, proposal, move, logq - float(move.logp), rng.random())
        if phase == "tune":
            self.tuning.see_swap(here.logp - logq, draw.surrogate_error)
        if draw.here is proposal:
            self._last_swap = proposal, move
        self._walkers.end_turn(offered if draw.here is proposal else move.position)
        if self._free.all():
            return draw
        logq = self._logq(np.where(self._free, move.position, here.position))
        return draw._replace(surrogate_error=proposal.logp - logq)

    def _as_walker(
        self, here: Evaluation, move: Moves, rng: np.random.Generator
    ) -> tuple[Array, float]:
        """Return where a swap would put the walker that has made `move`, and log q there."""
        if self._last_swap and self._last_swap[0] is here and self._free.all():
            return self._last_swap[1].position, float(self._last_swap[1].logp)
        integers = ~self._true_density.factorisation.layout.continuous
        own = dequantised(here.position[None], integers, rng)[0]
        position = np.where(self._free, own, move.position)
        logq = self._logq(position)
        self._last_swap = here, move._replace(position=position, logp=np.array(logq))
        return position, logq

    def _next_walker(self, position: Array, phase: str) -> tuple[Moves, Evaluation]:
        """Return the next walker's move, and the evaluation of the true density at its end.

        The coordinates that are not free are taken from `position`.
        """
        if not self._evaluated_moves:
            key = self._key("swaps", self._walkers.n_turns)
            if plan := self._stored_plan(key):
                moves = [Moves(*map(np.array, each)) for each in plan["moves"]]
            else:
                moves = self._walkers.next_batch()
            positions = np.where(self._free, [move.position for move in moves], position)
            called = self._evaluate(key, {"moves": moves}, Batch(positions, phase))
            self._evaluated_moves.extend(zip(moves, called, strict=True))
        move, proposal = self._evaluated_moves.popleft()
        position = np.where(self._free, proposal.position, position)
        if np.array_equal(position, proposal.position):
            return move, proposal
        # Another step method has moved the other coordinates since the call was made.
        known = self._true_density.recall(position, proposal.run)
        return move, known or self._evaluate_one(None, position, phase)

    def _surrogate_trajectory(self, here: Evaluation, phase: str, rng: np.random.Generator) -> Draw:
        """Return the draw from Rasmussen's move."""
        if not (self._prefetched and self._prefetched[0][0] is here):
            self._prefetch(here, phase, rng)
        draw = Draw.tested(*self._prefetched.popleft(), rng.random())
        if phase == "tune":
            self.tuning.see_trajectory(draw.acceptance_rate, [])
        return draw

    def _prefetch(self, here: Evaluation, phase: str, rng: np.random.Generator) -> None:
        """Call at once the proposals that the chain will test for as long as it rejects them.

        Most are rejected, so this keeps the workers busy and leaves the chain as it would be
        without them (Brockwell 2006). The proposals after the first accepted one are dropped.
        """
        key = self._draw_key(here, 0)
        if plan := self._stored_plan(key):
            offers = Offers(*map(np.array, plan["offers"]))
        else:
            starts = Evaluations([here] * self._n_prefetched)
            offers = self._rasmussen.offers(starts, self.tuning.reach, rng.spawn(1)[0])
        is_alive = offers.offset > -np.inf
        called = iter(
            self._evaluate(key, {"offers": offers}, Batch(offers.position[is_alive], phase))
        )
        proposals = Evaluations(next(called) if alive else here for alive in is_alive)
        ends = self._rasmussen.ends(offers, proposals)
        moves = map(ends.rows, range(len(proposals)))
        tests = zip(repeat(here), proposals, moves, offers.offset - ends.kinetic)
        self._prefetched = deque(tests)

    def _true_gradient_trajectory(
        self, here: Evaluation, tuning: TrueGradientTuning, phase: str, rng: np.random.Generator
    ) -> Draw:
        """Return the draw from an HMC trajectory on the true gradient, at one call a step.

        The surrogate's gradient is not used at all, since a surrogate this poor is no better a
        guide than the normal distribution that the metric describes.
        """
        calls: list[Evaluation] = []
        states: list[State] = []

        def record(evaluation: Evaluation) -> State:
            state = true_state(self._true_density.factorisation, evaluation)
            calls.append(evaluation)
            states.append(state._replace(force=np.nan_to_num(state.force)))
            return states[-1]

        def call(position: Array) -> Evaluation:
            key = self._draw_key(here, len(calls))
            return self._evaluate_one(key, position, phase, jacobian=True)

        # A point that was reached by a swap has no gradient, since a swap asks for none.
        has_gradient = here.run is None or here.run.jacobian is not None
        start = record(here if has_gradient else call(here.position))
        target = Target(lambda positions: record(call(positions[0]))[1:])
        dynamics = tuning.dynamics(self._rasmussen.dynamics[0])
        # Where the gradient fails no trajectory can arrive, so for reversibility none may leave.
        if start.logp[0] == -np.inf:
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
        """Return the store's key for the plan at this `place` in the chain, if it has a name."""
        return self._name and repr((self._name, Moves._fields, self._seed, place))

    def _draw_key(self, here: Evaluation, n_calls: int) -> str | None:
        return self._key("move", self._n_draws, digest(here.position), n_calls)

    def _stored_plan(self, key: str | None) -> Plan | None:
        return self._true_density.evaluator.plan(key) if key else None

    def _evaluate_one(
        self, key: str | None, position: Array, phase: str, *, jacobian: bool = False
    ) -> Evaluation:
        """Return the evaluation at `position`, or at its stored copy, which differs by rounding."""
        plan = self._stored_plan(key) or {"position": position}
        return self._evaluate(key, plan, Batch(np.array([plan["position"]]), phase, jacobian))[0]

    def _evaluate(self, key: str | None, plan: Plan, batch: Batch) -> Evaluations:
        """Return the evaluations of `batch`, after recording `plan` under `key` if there is one."""
        density = self._true_density.with_plan(key, plan) if key else self._true_density
        evaluations = density(batch) if len(batch.positions) else Evaluations()
        self.evaluations += evaluations
        return evaluations
