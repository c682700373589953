"""One step from exact draws keeps their distribution, unless it is broken.

Each step maps (number of walkers, generator) to their positions before and after, transformed so
that exact draws are standard normal.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy import stats

from pymc_gphmc.mcmc import hamiltonian
from pymc_gphmc.mcmc.box import Box
from pymc_gphmc.mcmc.hamiltonian import Dynamics, hmc_step, leapfrog, rotation
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.rasmussen import depart, final_kinetic
from pymc_gphmc.mcmc.resampling import Proposal, integer_step
from pymc_gphmc.mcmc.swap import swap_rate
from pymc_gphmc.mcmc.target import Target
from tests.mcmc import battery
from tests.mcmc.battery import FACTOR, build_kernel, curved, swirling, whitened, wrong
from tests.support import SEED

RESHAPED = Target(wrong, reshape=lambda position, logp: curved(position)[0])


def on_curved(step):
    def whitened_step(n, rng, **options):
        start = battery.exact_draws(n, rng)
        return whitened(start), whitened(step(start.copy(), rng, **options))

    return whitened_step


@on_curved
def hmc(start, rng, target, integrate=rotation, box=None):
    dynamics = Dynamics(FACTOR, 1.2, 3, 1.5, box)
    return hmc_step(target.at(start), target, dynamics, rng, integrate)[0].position


@on_curved
def resampling(start, rng, in_box=(False, False)):
    proposal, target = battery.poor_proposal(in_box), Target(curved)
    return proposal.resample(start, target.logp(start), 3, target, rng)[0]


def integers(n, rng):
    """On a Poisson distribution, whose draws are spread over their steps of its CDF."""
    poisson = stats.poisson(3.0)
    target = Target(lambda position: (poisson.logpmf(position[:, 0]), np.zeros_like(position)))
    start = rng.poisson(3.0, (n, 1)).astype(float)
    end, _ = integer_step(start, target.logp(start), target, 0, rng)
    share = rng.random((n, 1))
    return [stats.norm.ppf(poisson.cdf(k) - share * poisson.pmf(k)) for k in (start, end)]


@on_curved
def sweeps(start, rng, n_sweeps):
    return build_kernel(n_sweeps).move(start, rng).position


@on_curved
def swap(start, rng):
    """With walkers that are drawn from the density `wrong`."""
    walkers = rng.normal([0.3, 0.9], 1.4, start.shape)
    own_error, error = (curved(each)[0] - wrong(each)[0] for each in (start, walkers))
    return np.where(
        rng.random((len(start), 1)) < swap_rate(own_error, error)[:, None], walkers, start
    )


@on_curved
def rasmussen(start, rng, box=None):
    """On the density `wrong`, with a correction that is the gradient of nothing."""

    def correction(position):
        return swirling(position)[1] - wrong(position)[1]

    dynamics = Dynamics(FACTOR, 1.2, 3, 2.0, box)
    offers = depart(start, correction(start), Target(wrong), dynamics, 2.5, rng)
    kinetic = final_kinetic(offers, correction(offers.position), dynamics)
    rate = swap_rate(curved(start)[0], curved(offers.position)[0] + offers.offset - kinetic)
    return np.where((rng.random(len(start)) < rate)[:, None], offers.position, start)


@on_curved
def jump(start, rng):
    """A swap with a walker that has jumped on `wrong` from the chain's own position."""
    end, offset = replace(build_kernel(), target=Target(wrong), n_candidates=4).jump(start, rng)
    rate = swap_rate(curved(start)[0], curved(end)[0] + offset)
    return np.where((rng.random(len(start)) < rate)[:, None], end, start)


REVERSIBLE = {
    "hmc": partial(hmc, target=Target(curved)),
    "hmc, leapfrog": partial(hmc, target=Target(curved), integrate=leapfrog),
    "hmc, wrong force": partial(hmc, target=Target(swirling)),
    "hmc, reshaped": partial(hmc, target=RESHAPED),
    "hmc, in a box": partial(hmc, target=RESHAPED, box=Box(np.array([True, True]), FACTOR / 3)),
    "hmc, half in a box": partial(
        hmc, target=Target(curved), box=Box(np.array([True, False]), FACTOR * [[0.3], [1]])
    ),
    "resampling": resampling,
    "resampling, in a box": partial(resampling, in_box=(True, False)),
    "integers": integers,
    "swap": swap,
    "jump": jump,
    "Rasmussen's move": rasmussen,
    "Rasmussen's move, half in a box": partial(
        rasmussen, box=Box(np.array([True, False]), FACTOR * [[0.3], [1]])
    ),
}
STEPS = REVERSIBLE | {"sweep": partial(sweeps, n_sweeps=1), "move": partial(sweeps, n_sweeps=3)}

# The step that must catch it, the function to break, and the change to its source.
FAULTS = {
    "a step that is not reversible": (
        "hmc",
        hamiltonian._kick_drift_kick,
        "(force @",
        "(start.force @",
    ),
    "no test of a trajectory": ("hmc", hmc_step, "< rate", "< 1"),
    "no test of the reshaping": ("hmc, reshaped", hmc_step, "._replace(logp=proposal.logp)", ""),
    "a bounce that loses speed": ("hmc, in a box", Box.drift, "-= 2 *", "-= 1.3 *"),
    "no Jacobian for a box": (
        "hmc, half in a box",
        Box._jacobian,
        "np.log(stretch)",
        "(0 * stretch)",
    ),
    "no Jacobian for a component": (
        "resampling, in a box",
        Mixture.joint_logpdf,
        "+ self.in_box @",
        "+ 0 * self.in_box @",
    ),
    "a wrong resampling weight": ("resampling", Proposal.weigh, "logp - ", "logp - 0.8 * "),
    "lopsided integer steps": ("integers", integer_step, "[-1, 1]", "[-1, -1, 1, 1, 1]"),
    "no confinement to a region": (
        "sweep",
        TransitionKernel.sweep,
        ".confined(self.region_of, region)",
        "",
    ),
    "no test of the resampling": (
        "move",
        TransitionKernel.sweep,
        "logp, self.n_candidates",
        "logp - 9, self.n_candidates",
    ),
    "a jump that forgets q": ("jump", TransitionKernel.jump, "before - logp", "0 * logp"),
    "no reverse correction": ("Rasmussen's move", final_kinetic, " + reverse", ""),
    "no Jacobian for Rasmussen's move": (
        "Rasmussen's move, half in a box",
        depart,
        "kinetic + log_volumes",
        "kinetic",
    ),
    "a swap that ignores w(x)": ("swap", swap_rate, "error, own_error)", "error, 0.0)"),
}


def p_value(name, n_draws):
    before, after = STEPS[name](n_draws, np.random.default_rng(SEED))
    return battery.p_value(before, after, is_reversible=name in REVERSIBLE)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_exact(name):
    assert p_value(name, battery.N_DRAWS) > battery.PASSES


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_step_is_caught(fault, monkeypatch):
    """With fewer draws than the sound step gets, which is quicker and only harder."""
    name, *mutation = FAULTS[fault]
    battery.mutate(monkeypatch, *mutation)
    assert p_value(name, battery.N_DRAWS // 2) < battery.FAILS
