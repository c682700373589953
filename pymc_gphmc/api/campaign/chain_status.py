"""A campaign's status once its members have chains: their convergence, and their trace."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_gphmc.api.campaign.chains import Chains
from pymc_gphmc.api.campaign.members import approximate_trace, fit_attrs, members_of
from pymc_gphmc.api.campaign.status import NEXT_STEPS
from pymc_gphmc.api.campaign.traces import run_stats, trace_of_runs
from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.messages import listed
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.nested import N_SUPERCHAINS, NestedCheck
from pymc_gphmc.diagnostics.predictive_check import Misfit, PredictiveCheck
from pymc_gphmc.diagnostics.verdict import ENOUGH_ESS, of_members
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.finalisation import briefly_checked
from pymc_gphmc.sampling.moves import Draw
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.validation import POOR_ERROR

_LEAST_STEPS = 20  # Shorter chains could agree before they had reached the tails.
_MOST_CHECKED = 4096  # draws, to which the chains are thinned for their check
_MIXED = 1.1  # the nested R-hat from which the chains' draws are better than the earlier members
_MOST_TRIES = 8  # runs for one move, after which it is not bad luck that none came back
_MOST_STEPS = 1000  # for each effective draw, beyond which the chains are said to have stalled


class ChainStatus:
    """What the members' `chains` show. Its attributes mean what those of `CampaignStatus` do."""

    audit = None

    def __init__(self, chains: Chains) -> None:
        self.chains = chains
        self.asked = chains.asked
        self.state = chains.exploration
        self.n_members: int = chains.settings["n_members"]

    @cached_property
    def finalised(self) -> Exploration:
        """Return the chains' surrogate. They need no walkers, so those get only a brief check."""
        return replace(self.state, q=briefly_checked(self.state.q, np.random.default_rng(0)))

    @cached_property
    def kept(self) -> range:
        """Return the later half of the steps that all members have made, or none if it is early.

        All of those must have been made with the tuned move.
        """
        chains = self.chains
        tuning = [index for index, batch in chains.batches.items() if batch.chains["is_tuning"]]
        is_tuning = np.append(np.isin(self.asked.rounds, tuning), False)
        length = min(len(member.draws) for member in chains.members)
        is_early = any(is_tuning[member.numbers[length // 2 :]].any() for member in chains.members)
        is_early |= length < _LEAST_STEPS
        return range(length if is_early else length // 2, length)

    @property
    def n_draws(self) -> int:
        return len(self.kept) * self.n_members

    @cached_property
    @sampler_arithmetic()
    def check(self) -> NestedCheck:
        """Return the check of the kept draws' coordinates, and of log p and log p - log q there.

        The last shows best whether the chains are still filling the places where q is too low.
        """
        if not self.kept:
            return NestedCheck()
        thinning = math.ceil(len(self.kept) / max(4, _MOST_CHECKED // self.n_members))
        draws = self.draws(range(self.kept.stop - 1, self.kept.start // 2 - 1, -thinning)[::-1])
        errors = draws.logp - self.state.q.density.value(draws.positions)
        positions = self.state.factorisation.layout.rounded(draws.positions)
        values = np.c_[positions, draws.logp, errors]
        return NestedCheck.of(values.reshape(self.n_members, -1, values.shape[1]), thinning)

    @cached_property
    def rounds_left(self) -> float:
        """Return about how many more rounds like the last the chains need, or NaN if unknown.

        The kept part of each chain has to give its share of the effective draws. Once that is
        overdue, R-hat's excess is taken to fall as the chains grow.
        """
        check = self.check
        if check.has_passed or math.isnan(check.autocorrelation_time):
            return 0 if check.has_passed else math.nan
        n_steps = self.kept.stop
        needed = check.autocorrelation_time * max(2 * ENOUGH_ESS / self.n_members - 1, 2)
        if needed <= n_steps:
            needed = n_steps * min((check.r_hat**2 - 1) / (check.limit**2 - 1), 2)
        rounds_per_step = math.ceil(self.n_members / len(self.asked.batches[-1].inputs))
        return max(1, math.ceil(needed - n_steps)) * rounds_per_step

    @cached_property
    def misfits(self) -> list[Misfit]:
        can_tell = self.check.has_passed and self.state.factorisation.observed
        return PredictiveCheck.of(self.state).misfits() if can_tell else []

    @cached_property
    def verdict(self) -> str:
        if self._cause_of_stall:
            return "stalled"
        if self._problems:
            return "blocked"
        return "done" if self.check.has_passed else "sampling"

    @property
    def outcome(self) -> dict[str, Any]:
        r_hat = self.check.r_hat if self.check.r_hat < math.inf else math.nan
        return {"verdict": self.verdict, "r_hat": r_hat, "rounds_left": self.rounds_left}

    @property
    def logp(self) -> dict[int, float]:
        points = self.chains.points.items()
        stepped = {number: point.evaluation.logp for number, point in points if number >= 0}
        return self.asked.logp(self.state.evaluations) | stepped

    @property
    def summary(self) -> str:
        return " ".join([self.asked.summary, self._advice, *map(str, self.misfits)])

    def trace(self, n_chains: int, rng: np.random.Generator) -> Any:
        """Return the kept draws or, while those are still near their few starts, the members."""
        called = self.state.factorisation
        check = self.check
        n_calls = sum(number >= 0 for number in self.chains.points)
        if check.r_hat > max(_MIXED, check.limit):
            members = members_of(self.state, self.asked, rng)
            return approximate_trace(called, members, n_chains, self._advice, members_calls=n_calls)
        draws = self.draws(self.kept)
        verdict = "" if self.verdict == "done" else self._advice
        is_approximate = self.verdict == "stalled" or not check.has_passed
        attrs = fit_attrs(called, draws) | {
            "approximate": int(is_approximate),
            "n_members": self.n_members,
            "members_verdict": "These draws are approximate. " * is_approximate + verdict,
            "members_calls": n_calls,
            "members_ess": check.ess,
            "nested_r_hat": check.r_hat,
            "nested_r_hat_limit": check.limit,
        }
        stats = run_stats(self._kept_steps(), called.simulator.n_inputs, self.state.surrogate_id)
        stats["member"] = np.repeat(np.arange(self.n_members), len(self.kept))
        stats["superchain"] = stats["member"] * N_SUPERCHAINS // self.n_members
        return trace_of_runs(called, draws, n_chains, stats, attrs)

    @property
    def _advice(self) -> str:
        """Return the chains' state in words, and what to do next."""
        if self.verdict in ("stalled", "blocked"):
            return " ".join([self._cause_of_stall or NEXT_STEPS["blocked"], *self._problems])
        check = self.check
        figure = f"Their nested R-hat is {check.r_hat:.3f}, and should be under {check.limit:.3f}."
        if self.verdict == "done":
            return f"It is done: sample() gives the members' {self.n_draws:,} draws. {figure}"
        if math.isnan(self.rounds_left):
            return (
                f"{NEXT_STEPS['sampling']} The slowest member has made {self.kept.stop} steps, too "
                "few to judge. A member waits for any result that is late."
            )
        drift = " They are still drifting." * check.is_drifting
        left = f"About {self.rounds_left} more rounds should do."
        return f"{NEXT_STEPS['sampling']} {figure}{drift} {left}"

    @cached_property
    def _cause_of_stall(self) -> str:
        """Return why more steps would not soon give right draws, or nothing if they would."""
        disagreements = self.chains.disagreements
        if numbers := [number for number, nats in disagreements.items() if nats > POOR_ERROR]:
            firsts = [int(self.chains.steps[number].start) for number in numbers]
            return (
                f"It has stalled: runs that repeat earlier ones gave log densities that differ by "
                f"up to {max(disagreements.values()):.2g} nats, so the chains cannot be exact. "
                "Check that the simulator is neither noisy nor rough, and that no outputs are "
                f"mixed up. If only these runs were wrong, use "
                f"retry({sorted({*numbers, *(each for each in firsts if each >= 0)})})."
            )
        check = self.check
        is_slow = check.autocorrelation_time > _MOST_STEPS or check.r_hat == math.inf
        if is_slow and self.kept and not check.has_passed:
            return (
                "It has stalled: the members' chains move so slowly that they would need thousands "
                "of rounds. Reparametrise the model, or give the simulator fewer inputs."
            )
        return ""

    @cached_property
    def _problems(self) -> list[str]:
        """Return what speaks against the draws, however many more steps are made."""
        chains = self.chains
        if lost := [str(each) for each in chains.awaited if len(chains.tries[each]) > _MOST_TRIES]:
            return [
                f"No result has come back for the inputs of run {listed(lost)}, in {_MOST_TRIES} "
                "tries. To skip them would bias the draws. Give those jobs more time or, if the "
                "simulator cannot finish there, tell empty outputs."
            ]
        if not self.check.has_passed:
            return []
        problems = [str(each) for each in of_members(self.state) if each.is_problem]
        proposed = [draw.proposal.run for draw, _ in self._kept_steps()]
        if n_crashed := sum(run.has_crashed for run in proposed if run):
            problems.append(
                f"The simulator failed at {n_crashed} of the members' proposals, each time that "
                "it was tried, so the posterior is cut off there. Make it work, and retry("
                "campaign.failed). Or, if such inputs are impossible, rule them out in the prior."
            )
        if self._unmoved.any():
            problems.append(
                "A discrete variable has one value in all the members' draws, although the "
                "surrogate often gives it others. Fit each of its values as a model of its own."
            )
        return problems

    @property
    def _unmoved(self) -> Array:
        """Return a mask of the integers that never moved, although they often differ under q."""
        q = self.state.q
        integers = ~q.modes[0].continuous
        own = np.rint(self.draws(self.kept).positions[:, integers] if integers.any() else [[]])
        expected = np.rint(q.pooled_draws(512, np.random.default_rng(0))[:, integers])
        return (np.ptp(own, axis=0) == 0) & (np.mean(expected != own[0], axis=0) > 0.05)

    def _kept_steps(self) -> list[tuple[Draw, bool]]:
        """Return the kept draws, member by member, each with whether it took a run."""
        members = self.chains.members
        return [(m.draws[step], m.numbers[step] >= 0) for m in members for step in self.kept]

    def draws(self, steps: range) -> Evaluations:
        """Return the draws at these `steps`, member by member."""
        return Evaluations(m.draws[step].here for m in self.chains.members for step in steps)
