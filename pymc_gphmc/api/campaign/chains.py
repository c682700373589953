"""A chain for each member, in which a round of runs is one step of them all.

The store holds the first half of each move (`Steps`), and the chains are replayed from those and
the results. A member waits for as long as its next run is missing, since to skip that run would
turn it away from wherever jobs get lost. A chain's draws are counted in steps, and not in rounds.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np

from pymc_gphmc.api.campaign.asked_runs import AskedBatch, AskedRuns
from pymc_gphmc.common.hashes import digest
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.nested import N_SUPERCHAINS
from pymc_gphmc.mcmc.kernel import Moves
from pymc_gphmc.mcmc.rasmussen import Offers
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.true_density import evaluation_from
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.sampling.moves import Draw, RasmussenMove
from pymc_gphmc.state.exploration import Exploration

NOBODY = -1  # the member of a run that repeats another, to test that the simulator is not noisy
_TRIES = 3  # crashes at one point, after which the simulator is taken to fail there


class Steps(NamedTuple):
    """What the runs of a batch are for, with a row for each. Their `Offers` hold the rest.

    Attributes
    ----------
    member : ndarray of int
    start : ndarray of int
        The number of the move that led to this one's start, or -1 - k for superchain k's start.
        The move is void if its member has left that point.
    original : ndarray of int
        The number of a missing run for which this one stands in, or else -1.
    n_stays : ndarray of int
        The moves just before this one that were rejected without a run.
    uniform : ndarray
        The random number of the Metropolis test.
    """

    member: Array
    start: Array
    original: Array
    n_stays: Array
    uniform: Array


class Point(NamedTuple):
    """A real run, with the end of the move that led to it."""

    evaluation: Evaluation
    move: Moves


@dataclass
class Member:
    """One chain: the move that brought it to its `place`, its draws, and the run that it waits for.

    `numbers` holds the run behind each draw's proposal, or -1 if it had none.
    """

    place: int
    draws: list[Draw] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    awaited: int | None = None


class Chains:
    """The members' chains after the runs that were `asked` for, on a surrogate that stays fixed.

    `settings` is the plan of their first batch, with the number of members and the rows of the
    exploration's evaluations that are the `starts`.
    """

    def __init__(
        self, asked: AskedRuns, exploration: Exploration, move: RasmussenMove, settings: Plan
    ) -> None:
        self.asked = asked
        self.exploration = exploration
        self.move = move
        self.settings = {name: settings[name] for name in ("key", "n_members", "starts")}
        self.batches = {
            index: batch
            for index, batch in enumerate(asked.batches)
            if batch.chains.get("key") == settings["key"]
        }

    @cached_property
    def steps(self) -> dict[int, Steps]:
        """Return the step of each of the chains' runs, by its number."""
        return {
            number: Steps(*row)
            for index, batch in self.batches.items()
            for number, *row in zip(
                self.asked.numbers_of(index), *batch.chains["steps"], strict=True
            )
        }

    @cached_property
    def points(self) -> dict[int, Point]:
        """Return the starts and the told runs, by their numbers."""
        starts = Evaluations(self.exploration.evaluations[row] for row in self.settings["starts"])
        logq = self.move.proposer.kernel.target.logp(starts.positions)
        moves = self.move.at(starts.positions).ended(logq, np.zeros_like(logq))
        points = {-1 - k: Point(start, moves.rows(k)) for k, start in enumerate(starts)}
        for index, batch in self.batches.items():
            points |= self._told_points(index, batch)
        return points

    @cached_property
    def tries(self) -> dict[int, list[int]]:
        """Return the number of each move's own run, and then those of the runs that replace it."""
        tries = defaultdict(list)
        for number, step in self.steps.items():
            tries[number if step.original < 0 else int(step.original)].append(number)
        return tries

    @cached_property
    def members(self) -> list[Member]:
        """Return the members, each of which has gone as far as the told runs allow."""
        n = self.settings["n_members"]
        members = [Member(-1 - index * N_SUPERCHAINS // n) for index in range(n)]
        for number in self.tries:
            step = self.steps[number]
            if step.member == NOBODY or (member := members[step.member]).awaited is not None:
                continue
            if step.start == member.place:
                self._advance(member, number)
        return members

    @property
    def awaited(self) -> list[int]:
        """Return the numbers of the moves for whose answers members wait."""
        return [member.awaited for member in self.members if member.awaited is not None]

    @property
    def disagreements(self) -> dict[int, float]:
        """Return by how many nats each repeated run differs from the run that it repeats."""
        return {
            number: abs(again.evaluation.logp - first.evaluation.logp)
            for number, step in self.steps.items()
            if step.member == NOBODY
            and (again := self.points.get(number))
            and (answer := self._answer(int(step.start))) is not None
            and (first := self.points[answer])
            and not (again.evaluation.failure or first.evaluation.failure)
        }

    def point_at(self, place: int) -> Point:
        """Return the real run at a member's `place`."""
        answer = self._answer(place)
        assert answer is not None
        return self.points[answer]

    def offer(self, number: int) -> Offers:
        """Return the one offer whose run has this `number`."""
        index = int(self.asked.rounds[number])
        return self._offers[index].rows(number - self.asked.numbers_of(index).start)

    @cached_property
    def _offers(self) -> dict[int, Offers]:
        return {
            index: Offers(batch.positions, *map(np.asarray, batch.chains["offers"]))
            for index, batch in self.batches.items()
        }

    def _advance(self, member: Member, number: int) -> None:
        """Have `member` test the proposal of this `number`, or wait if it has no answer yet."""
        if (answer := self._answer(number)) is None:
            member.awaited = number
            return
        step = self.steps[number]
        here, proposal = self.point_at(member.place), self.points[answer]
        offset = self.offer(number).offset - proposal.move.kinetic
        stay = Draw(here.evaluation, *here, here.evaluation.logp - float(here.move.logp), 0.0)
        draw = Draw.tested(here.evaluation, *proposal, float(offset), float(step.uniform))
        member.draws += [*[stay] * step.n_stays, draw]
        member.numbers += [*[-1] * step.n_stays, answer]
        if draw.here is proposal.evaluation:
            member.place = number

    def _answer(self, number: int) -> int | None:
        """Return the run that answers a move: the first that did not crash, or the last try."""
        told = [each for each in self.tries.get(number, [number]) if each in self.points]
        for each in told:
            if (run := self.points[each].evaluation.run) and not run.has_crashed:
                return each
        return told[-1] if len(told) >= _TRIES else None

    def _told_points(self, index: int, batch: AskedBatch) -> dict[int, Point]:
        """Return a batch's told runs. Their densities are stored, so that each is computed once."""
        numbers = np.array(self.asked.numbers_of(index))
        if not (is_told := self.asked.is_told[numbers]).any():
            return {}
        offers = self._offers[index].rows(slice(None) if is_told.all() else is_told)
        runs = [self.asked.told[row.tobytes()] for row in batch.inputs[is_told]]
        results = digest(is_told, *(run.failure or run.outputs for run in runs))
        key = f"campaign {index} ends {self.settings['key']} {results}"
        journal = self.asked.store.journal
        if not (plan := journal.plan(key)):
            factorisation = self.exploration.factorisation
            proposals = Evaluations(
                map(evaluation_from, repeat(factorisation), offers.position, runs)
            )
            ends = self.move.ends(offers, proposals)
            plan = {"logp": proposals.logp, "logq": ends.logp, "kinetic": ends.kinetic}
            journal.record_plan(key, plan, np.zeros(0))
        moves = offers.ended(np.array(plan["logq"]), np.array(plan["kinetic"]))
        evaluations = map(Evaluation, offers.position, map(float, plan["logp"]), runs)
        points = map(Point, evaluations, map(Moves._make, zip(*moves, strict=True)))
        return dict(zip(numbers[is_told].tolist(), points, strict=True))
