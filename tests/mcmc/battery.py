"""A density with exact draws, and the test that one step from them is exact."""

import inspect
import textwrap

import numpy as np
from scipy import stats

from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.kernel import TransitionKernel
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.resampling import Proposal
from pymc_gphmc.mcmc.target import Target

N_DRAWS = 100_000
PASSES, FAILS = 1e-4, 1e-8
"""An exact step has a p-value above the first, and a broken one must fall below the second."""

FACTOR = np.array([[1.0, 0.0], [0.6, 0.5]])


def curved(positions):
    """x is standard normal, and so is y - sin(x)."""
    x, y = positions.T
    residual = y - np.sin(x)
    return -(x**2 + residual**2) / 2, np.c_[residual * np.cos(x) - x, -residual]


def swirling(positions):
    """The same density, with a force that is the gradient of nothing."""
    logp, force = curved(positions)
    return logp, force + 0.3 * positions[:, ::-1] * [1, -1]


def wrong(positions):
    """A poor guide to `curved`: straight, too wide and off centre."""
    white = (positions - [0.3, 0.9]) / 1.4
    return -np.sum(white**2, axis=1) / 2, -white / 1.4


def exact_draws(n, rng):
    x, residual = rng.standard_normal((2, n))
    return np.c_[x, residual + np.sin(x)]


def whitened(positions):
    """Draws from `curved` as independent standard normals."""
    x, y = positions.T
    return np.c_[x, y - np.sin(x)]


def region_of(positions):
    return (positions[:, 1] > 0.2).astype(int)


def poor_proposal(in_box=(False, False)):
    """Too narrow, and off centre. Its second component may lie in a box."""
    means, factors = np.array([[0.8, 0.8], [0.5, -0.4]]), 0.35 * np.array([FACTOR, np.eye(2)])
    mixture = Mixture(np.array([0.6, 0.4]), means, factors, np.array([[False, False], in_box]))
    return Proposal(mixture, np.array([True, True]))


def build_kernel(n_sweeps=1):
    """A slow kernel, since a quick one hides its faults. Its two regions differ in dynamics."""
    dynamics = [Dynamics(np.eye(2), 0.9, 1, 1.2), Dynamics(np.diag([1.5, 0.6]), 1.3, 1, 1.2)]
    no_integers = np.zeros(0, int)
    return TransitionKernel(
        Target(curved), dynamics, poor_proposal(), 1, no_integers, region_of, n_sweeps
    )


def p_value(before, after, *, is_reversible):
    """The least p-value for `after` being standard normal, and exchangeable with `before`."""
    assert np.any(before != after, axis=1).mean() > 0.1, "A step that stays put proves nothing."
    p_values = []
    for cells in _halves, _boxes, _shells:
        (start, mass), (end, _) = cells(before), cells(after)
        counts = np.zeros((len(mass), len(mass)))
        np.add.at(counts, (start, end), 1)
        p_values.append(stats.chisquare(counts.sum(axis=0), len(end) * mass).pvalue)
        p_values += [_bowker(counts)] * is_reversible
    return np.min(p_values)


def _boxes(points, levels=(0, 0.08, 0.35, 0.65, 0.92, 1)):
    """Each point's cell in a grid, and the normal's mass in each cell."""
    bins = np.searchsorted(stats.norm.ppf(levels[1:-1]), points)
    mass = np.prod(np.meshgrid(*[np.diff(levels)] * points.shape[1]), axis=0)
    return np.ravel_multi_index(bins.T, mass.shape), mass.ravel()


def _halves(points):
    """A coarse grid, which sees a weak flow over a long way."""
    return _boxes(points, (0, 0.5, 1))


def _shells(points):
    """The same for shells round the origin, which see errors in the energy and in the tails."""
    levels = np.array([0, 0.2, 0.5, 0.8, 0.95, 0.99, 1])
    edges = stats.chi2.ppf(levels[1:-1], points.shape[1])
    return np.searchsorted(edges, np.sum(points**2, axis=1)), np.diff(levels)


def _bowker(counts):
    """Bowker's test that as many walkers went from cell i to j as from j to i."""
    both = np.triu(counts + counts.T, 1)
    used = both >= 10
    return stats.chi2.sf(np.sum((counts - counts.T)[used] ** 2 / both[used]), used.sum())


def mutate(monkeypatch, function, old, new):
    """Until the test ends, `function` runs with the text `old` in its source replaced by `new`."""
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    scope = dict(function.__globals__)
    assert source.count(old) == 1, f"{function.__name__} has changed: restate this fault."
    exec(source.replace(old, new), scope)
    monkeypatch.setattr(function, "__code__", inspect.unwrap(scope[function.__name__]).__code__)
