"""One step from exact draws keeps their distribution and detailed balance, unless it is broken.

Each step maps (number of walkers, generator) to their positions before and after, transformed so
that exact draws are standard normal.
"""

import gc
from functools import partial

import numpy as np
import pytest
from scipy import stats

from pymc_gphmc.mcmc import correction, nuts
from pymc_gphmc.mcmc.hamiltonian import Dynamics, hmc_step, leapfrog
from pymc_gphmc.mcmc.interweaving import Inputs, Interweaving, Level
from pymc_gphmc.mcmc.kernel import Kernel
from pymc_gphmc.mcmc.resampling import Proposal, integer_step
from pymc_gphmc.mcmc.split import split_trajectory
from pymc_gphmc.mcmc.target import Target
from tests.mcmc import battery
from tests.mcmc.battery import FACTOR, build_kernel, curved, move_all, swirling, whitened, wrong
from tests.support import SEED

RESHAPED = Target(wrong, reshape=lambda position, logp: curved(position)[0])


def on_curved(step):
    def whitened_step(n, rng, **options):
        start = battery.exact_draws(n, rng)
        return whitened(start), whitened(step(start.copy(), rng, **options))

    return whitened_step


@on_curved
def hmc(start, rng, target):
    return hmc_step(target.at(start), target, Dynamics(FACTOR, 1.2, 3, 1.5), rng)[0].position


@on_curved
def split(start, rng, stop):
    """The draw that one `stop` of a trajectory gives, on a wrong surrogate."""
    dynamics = Dynamics(FACTOR, 1.2, 3, 1.5)
    drawn = [*split_trajectory(Target(curved).at(start), curved, wrong, dynamics, 0.5, rng)][stop]
    return np.where(drawn.is_accepted[:, None], drawn.proposal.position, start)


@on_curved
def no_u_turn(start, rng, target, step_size=1.2):
    return nuts.nuts_step(start, target, Dynamics(FACTOR, step_size, 1, 1.5), rng)[0]


@on_curved
def confined_no_u_turn(start, rng):
    regions, end = battery.region_of(start), start.copy()
    for region, step_size in enumerate([0.8, 1.6]):
        target, rows = RESHAPED.confined(battery.region_of, region), regions == region
        end[rows] = nuts.nuts_step(start[rows], target, Dynamics(FACTOR, step_size, 1), rng)[0]
    assert np.array_equal(battery.region_of(end), regions)
    return end


@on_curved
def resampling(start, rng):
    proposal, target = battery.poor_proposal(), Target(curved)
    return proposal.resample(proposal.weigh(start, target.logp(start)), 3, target, rng).position


def interweaving(power):
    """x is the hyperparameter of one input. With a `power` of 2, two deviates give each input."""

    def value(positions):
        x, y = positions.T
        return (x / 2 + np.exp(x / 2) * y**power)[:, None]

    def pullback(positions, by_inputs):
        x, y = positions.T
        return by_inputs * np.c_[0 * x, np.exp(x / 2) * power * y ** (power - 1)]

    level, proposal = Level([0], [1]), battery.poor_proposal(np.array([True, False]))
    return Interweaving(Inputs(value, pullback), [level], proposal, np.array([0.0, 1.0]))


@on_curved
def interwoven(start, rng, power):
    move = interweaving(power)
    end = move.step(start, Target(curved), rng)
    assert np.allclose(move.inputs.value(end), move.inputs.value(start))
    return end


def integers(n, rng):
    """On a Poisson distribution, whose draws are spread over their steps of its CDF."""
    poisson = stats.poisson(3.0)
    target = Target(lambda position: (poisson.logpmf(position[:, 0]), np.zeros_like(position)))
    start = rng.poisson(3.0, (n, 1)).astype(float)
    end, _ = integer_step(start, target.logp(start), target, 0, rng)
    share = rng.random((n, 1))
    return [stats.norm.ppf(poisson.cdf(k) - share * poisson.pmf(k)) for k in (start, end)]


@on_curved
def composite(start, rng, **options):
    kernel = build_kernel(**options)
    end = np.array([each.position for each in move_all(kernel, kernel.stay(start), rng)])
    assert np.array_equal(end[:, ~kernel.proposal.free], start[:, ~kernel.proposal.free])
    return end


@on_curved
def corrected(start, rng, n_proposals):
    """The whole exact transition, on a wrong surrogate. Walkers end on the last visit."""
    kernel = build_kernel(battery.lopsided, n_candidates=1)
    states, chains, indices = grow_chains(kernel, start, n_proposals, rng)
    positions = np.array([state.position for state in states])
    log_weights = curved(positions)[0] - [state.logp for state in states]
    visits = [
        correction.sweep(weights, index, rng)[-1]
        for weights, index in zip(log_weights[chains], indices, strict=True)
    ]
    return positions[chains[np.arange(len(start)), visits]]


def grow_chains(kernel, start, n_proposals, rng):
    """All states, each walker's chain as numbers of states, and its own index in that chain.

    One move at a time would take minutes. So `extend` is given a move that only notes what is
    asked of it, and the moves are then made in batches.
    """
    parents, depths, chains, indices = list(range(len(start))), [0] * len(start), [], []

    def note(parent):
        parents.append(parent)
        depths.append(depths[parent] + 1)
        return len(parents) - 1

    for walker in range(len(start)):
        others, index = correction.extend(walker, note, n_proposals, rng)
        chains.append([*others[:index], walker, *others[index:]])
        indices.append(index)
    states = kernel.stay(start) + [None] * (len(parents) - len(start))
    for depth in range(1, max(depths) + 1):
        due = np.flatnonzero(np.equal(depths, depth))
        moved = move_all(kernel, [states[parents[number]] for number in due], rng)
        for number, state in zip(due, moved, strict=True):
            states[number] = state
    return states, np.array(chains), indices


STEPS = {
    "hmc": partial(hmc, target=Target(curved)),
    "hmc, wrong force": partial(hmc, target=Target(swirling)),
    "hmc, reshaped": partial(hmc, target=RESHAPED),
    "split": partial(split, stop=-1),
    "split, recycled": partial(split, stop=1),
    "nuts": partial(no_u_turn, target=Target(curved)),
    "nuts, deep trees": partial(no_u_turn, target=Target(curved), step_size=0.5),
    "nuts, wrong force": partial(no_u_turn, target=Target(swirling)),
    "nuts, reshaped": partial(no_u_turn, target=RESHAPED),
    "nuts, confined": confined_no_u_turn,
    "resampling": resampling,
    "integers": integers,
    "interweaving": partial(interwoven, power=1),
    "interweaving, two branches": partial(interwoven, power=2),
    "kernel, interwoven": partial(composite, n_candidates=0, interweaving=interweaving(1)),
    "kernel": partial(composite, n_candidates=8),
    "kernel, short moves": partial(composite, n_candidates=2, short_share=0.8, short_length=0.5),
    "kernel, x fixed": partial(
        composite, free=np.array([False, True]), n_candidates=2, n_trajectories=2
    ),
    "one proposal": partial(corrected, n_proposals=1),
    "three proposals": partial(corrected, n_proposals=3),
}

# The step that must catch it, the function to break, and the change to its source.
FAULTS = {
    "leapfrog that is not reversible": ("hmc", leapfrog, "(force @", "(start.force @"),
    "no test of a trajectory": ("hmc", hmc_step, "< rate", "< 1"),
    "a kick at one end only": ("split", split_trajectory, "kicked(glide, force)", "glide"),
    "trees grown only forwards": ("nuts", nuts._sample_trajectory, "< 0.5", "< 0"),
    "no U-turn check in subtrees": (
        "nuts, deep trees",
        nuts._sample_trajectory,
        " & ~_turns_anywhere(new.momenta)",
        "",
    ),
    "a uniform choice of leaf": ("nuts", nuts._grow, "argmax(log_weights + ", "argmax("),
    "no test of the reshaping": ("nuts, reshaped", nuts.nuts_step, "< rate", "< 1"),
    "a wrong resampling weight": ("resampling", Proposal.weigh, "logp - ", "logp - 0.8 * "),
    "lopsided integer steps": ("integers", integer_step, "[-1, 1]", "[-1, -1, 1, 1, 1]"),
    "no Jacobian": ("interweaving", Interweaving.step, " + log_volume)", " + 0.0 * log_volume)"),
    "a jump between branches": (
        "interweaving, two branches",
        Interweaving.step,
        "is_recovered & ",
        "",
    ),
    "moves in a fixed order": ("kernel", Kernel.move, "& ~is_taken", ""),
    "short moves only from low ground": (
        "kernel, short moves",
        Kernel.move,
        "rng.random(len(starts)) < self.short_share",
        "np.array([start.logp for start in starts]) < -1",
    ),
    "the prefetched move always taken": (
        "kernel",
        Kernel.move,
        "rng.logistic(size=len(starts))",
        "1e9",
    ),
    "no confinement to a region": (
        "kernel",
        Kernel._trajectories,
        ".confined(self.region_of, region)",
        "",
    ),
    "no test on the true density": (
        "one proposal",
        correction.sweep,
        "np.exp(log_weights - log_weights.max())",
        "np.ones(len(log_weights))",
    ),
    "the current point always first": (
        "three proposals",
        correction.extend,
        "rng.integers(n + 1)",
        "0",
    ),
}


@pytest.fixture(autouse=True)
def without_garbage_collection():
    """Searching a million small tuples for cycles takes longer than the steps do."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_exact_and_reversible(name):
    before, after = STEPS[name](battery.N_DRAWS, np.random.default_rng(SEED))
    assert battery.p_value(before, after) > battery.PASSES


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_step_is_caught(fault, monkeypatch):
    """With fewer draws than the sound step gets, which is quicker and only harder."""
    name, *mutation = FAULTS[fault]
    battery.mutate(monkeypatch, *mutation)
    before, after = STEPS[name](battery.N_DRAWS // 2, np.random.default_rng(SEED))
    assert battery.p_value(before, after) < battery.FAILS
