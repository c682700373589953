"""Choose the next round of the members' chains, and tune their moves in the first rounds."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np

from pymc_gphmc.api.campaign.chains import NOBODY, Chains, Steps
from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.nested import N_SUPERCHAINS
from pymc_gphmc.mcmc.rasmussen import Offers
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.true_density import nudged
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.sampling.tuning import FIRST_REACH, adapted_reach
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.prior import is_allowed

_MOST_MEMBERS = 1024
_LEAST_TRIED = 64  # trajectories, whose acceptance rate makes one update of their reach
_SWAPS = 1 / 3  # the share of the moves that are swaps, which alone cross between modes
_MOST_STAYS = 64
_GAIN = 2.0
_SETTLED = 0.15  # the relative change of the reach under which tuning ends
_TUNING_STEPS = 4, 16  # the fewest and the most steps of a typical member that tuning takes

Row = tuple[Steps, Offers]


def first_settings(exploration: Exploration, key: str, n: int, rng: np.random.Generator) -> Plan:
    """Return the settings of new chains, with nearly as many members as a round has runs, `n`.

    The starts are recent draws from q, in every mode, that their runs found at least as good as
    most. The very best are not preferred, as those are where a chain sticks.
    """
    evaluations = exploration.evaluations
    errors = exploration.held_out_errors(n_rounds=3)
    is_fair = errors >= np.median(errors[errors > -np.inf])
    logp = np.where([run.is_real for run in evaluations.runs], evaluations.logp, -np.inf)
    rows = np.r_[rng.permutation(np.flatnonzero(is_fair)), np.argsort(-logp)]
    rows = np.array([*dict.fromkeys(rows)])[: max(is_fair.sum(), N_SUPERCHAINS)]
    regions = exploration.q.regions(Evaluations(evaluations[row] for row in rows).positions)
    firsts = rows[np.unique(regions, return_index=True)[1]]
    size = max(2, min(n - 1, _MOST_MEMBERS) // N_SUPERCHAINS)
    starts = np.resize([*dict.fromkeys([*firsts, *rows])], N_SUPERCHAINS)
    return {"key": key, "n_members": size * N_SUPERCHAINS, "starts": starts.tolist()}


@sampler_arithmetic()
def next_steps(chains: Chains, n: int, rng: np.random.Generator) -> tuple[Array, Plan]:
    """Return the positions (n, D) of the next runs, and the plan that says what each is for.

    Missing runs are asked for again, and one run repeats an earlier one. The rest go to the members
    in turn, from those that lag most. A second move of one member is used only if the first is
    rejected.
    """
    members = chains.members
    rows = [_again(chains, number) for number in _overdue(chains)[:n]]
    if len(rows) < n and rng.random() < n / N_SUPERCHAINS:
        rows.append(_repeat(chains, NOBODY, members[rng.integers(len(members))].place))
    lags = [(member.awaited is not None, len(member.draws)) for member in members]
    order = sorted(range(len(members)), key=lags.__getitem__)
    reach, is_tuning = _tuned(chains)
    rows += _moves(chains, np.resize(order, n - len(rows)), reach, rng)
    steps, offers = ([*map(np.array, zip(*part, strict=True))] for part in zip(*rows, strict=True))
    plan = {"steps": steps, "offers": offers[1:], "reach": reach, "is_tuning": is_tuning}
    # Even a move that ends where an earlier one did needs a run of its own.
    return nudged(offers[0], rng), chains.settings | plan


def _overdue(chains: Chains) -> list[int]:
    """Return the awaited moves whose last run crashed, was given up, or has been overtaken."""
    asked = chains.asked
    latest = asked.rounds[asked.is_told].max(initial=0)
    is_over = asked.is_told | asked.is_given_up | (asked.rounds < latest)
    return [number for number in chains.awaited if is_over[chains.tries[number][-1]]]


def _again(chains: Chains, number: int) -> Row:
    return chains.steps[number]._replace(original=np.array(number)), chains.offer(number)


def _repeat(chains: Chains, member: int, place: int, n_stays: int = 0) -> Row:
    """Return a run at a member's own `place`, which is a move that is always rejected."""
    position = chains.point_at(place).evaluation.position
    steps = Steps._make([member, place, -1, n_stays, 1.0])
    return steps, chains.move.at(position[None]).rows(0)


def _moves(chains: Chains, members: Array, reach: float, rng: np.random.Generator) -> list[Row]:
    """Return a move for each of these `members`: mostly Rasmussen's, and some swaps if q has jumps.

    A move that is rejected without a run counts as a stay, and another is drawn in its place. After
    very many, the member's own point is repeated.
    """
    move = chains.move
    kernel = move.proposer.kernel
    share = _SWAPS * bool(kernel.proposal or len(kernel.integers))
    places = [chains.members[member].place for member in members]
    rows: dict[int, Row] = {}
    for n_stays in range(_MOST_STAYS):
        left = np.setdiff1d(range(len(members)), [*rows]).astype(int)
        is_swap = rng.random(len(left)) < share
        kinds: dict[Callable[..., Offers], Array] = {
            move.jumps: left[is_swap],
            partial(move.offers, reach=reach): left[~is_swap],
        }
        for propose, group in kinds.items():
            if not (starts := Evaluations(chains.point_at(places[i]).evaluation for i in group)):
                continue
            offers = propose(starts, rng=rng)
            is_alive = is_allowed(chains.exploration.factorisation, offers.position)
            for row in np.flatnonzero(is_alive & (offers.offset > -np.inf)):
                i = group[row]
                step = Steps._make([members[i], places[i], -1, n_stays, rng.random()])
                rows[i] = step, offers.rows(row)
    return [
        rows.get(i) or _repeat(chains, member, places[i], _MOST_STAYS - 1)
        for i, member in enumerate(members)
    ]


def _tuned(chains: Chains) -> tuple[float, bool]:
    """Return the reach of the next trajectories, and whether it is still being tuned."""
    if not chains.batches:
        return FIRST_REACH, True
    last = chains.batches[max(chains.batches)].chains
    reach = last["reach"]
    if not last["is_tuning"]:
        return reach, False
    rounds = [index for index, batch in chains.batches.items() if batch.chains["reach"] == reach]
    rates = [
        draw.acceptance_rate
        for member in chains.members
        for draw, number in zip(member.draws, member.numbers, strict=True)
        if draw.move.n_steps and number >= 0 and chains.asked.rounds[number] in rounds
    ]
    adapted = adapted_reach(reach, fmean(rates), _GAIN) if len(rates) >= _LEAST_TRIED else None
    n_steps = np.median([len(member.draws) for member in chains.members])
    is_settled = adapted and abs(adapted / reach - 1) < _SETTLED
    return adapted or reach, bool(n_steps < _TUNING_STEPS[0 if is_settled else 1])
