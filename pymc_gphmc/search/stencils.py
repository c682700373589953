"""Stencils: fixed patterns of calls for a local search's start, gradient and width.

Results are looked up among all the runs, so they can come in any order and over several rounds.
"""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import chi2

from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.true_density import evaluation_from, true_gradient
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.search.local_model import by_outputs, jacobian_slopes
from pymc_gphmc.state.local_search import LocalSearch, SearchContext, Stage
from pymc_gphmc.state.prior import Prior, input_slopes, is_allowed

# This many local standard deviations is a long enough step to exceed solver noise.
_DIFFERENCE = 0.02
_ABOVE_NOISE = 8.0  # a fall in log density, in nats, that stands out from a simulator's noise


def look_up(search: LocalSearch, context: SearchContext) -> tuple[Evaluations, Array]:
    """Return the stencil's evaluations so far, and the positions (B, D) still to be called."""
    prior = context.prior
    stencil = prior.factorisation.layout.rounded(_stencil(search, context))
    inputs = prior.factorisation.before(np.r_[stencil, [search.centre.position]])[0]
    features, centre = np.split(prior.features(inputs), [-1])
    distances = cdist(features, prior.features(context.runs.inputs))
    is_known = distances.min(axis=1) < 1e-8 + 0.01 * np.linalg.norm(features - centre, axis=1)
    is_possible = is_allowed(prior.factorisation, stencil)
    runs = context.runs.take(distances.argmin(axis=1))
    found = Evaluations(
        evaluation_from(prior.factorisation, stencil[row], runs[row] if is_possible[row] else None)
        for row in np.flatnonzero(is_known | ~is_possible)
    )
    return found, stencil[is_possible & ~is_known]


def gradient(search: LocalSearch, differences: Evaluations, prior: Prior) -> Array:
    """Return the log-likelihood's gradient (d,) in the features, zero along any failed step."""
    if len(differences) == 1 and differences[0].jacobian is not None:
        return jacobian_slopes(prior, differences[0]) @ by_outputs(prior, search.centre)
    runs = Evaluations([search.centre, *differences.good]).runs
    features = prior.features(runs.inputs)
    values = np.nan_to_num(runs.outputs, posinf=0, neginf=0) @ by_outputs(prior, search.centre)
    return np.linalg.lstsq(features - features[0], values - values[0])[0]


def measure_width(
    search: LocalSearch, answers: Evaluations, prior: Prior
) -> tuple[Array, bool, bool]:
    """Return the search's rescaled covariance factor, whether it is stable, and a slope test.

    Each axis is rescaled by how far the log density falls along it. The factor is stable if no axis
    changed much. The last value is True if the slope is so steep that the centre must be on a flank
    of the mode: at a draw from the posterior, a slope times the width along it is about standard
    normal. That test cannot be made for a stochastic simulator.
    """
    axes = _input_axes(search, prior)
    falls = search.logp - answers.logp
    if len(falls) < 2 * len(axes):  # The gradient gives the other side.
        rises = np.sqrt(2 * _fall(prior)) * axes @ true_gradient(prior.factorisation, search.centre)
        falls = np.r_[falls, falls + 2 * rises]
    falls = falls.reshape(2, len(axes))
    # Failure on one side says nothing of the other, and a gentle side may be another mode.
    least, most = np.sort(np.abs(falls), axis=0)
    most = np.where(most < np.inf, most, 4 * least)
    ratios = np.minimum(falls.mean(axis=0), 2 * np.sqrt(least * most)) / _fall(prior)
    scales = np.nan_to_num(ratios, posinf=100).clip(0.04, 1e6) ** -0.5
    white_axes = search.whitened(search.centre.position + axes)
    factor = search.factor + (axes.T * (scales - 1)) @ white_axes
    slopes = np.nan_to_num(falls[0] - falls[1], posinf=0, neginf=0) / 2 * scales
    is_flank = slopes @ slopes > 2 * chi2.isf(1e-3, len(axes))
    is_stable = not np.any((ratios < 0.1) | (ratios > 5))
    return factor, is_stable, is_flank and not prior.factorisation.simulator.is_stochastic


def n_near(search: LocalSearch, runs: Runs, prior: Prior) -> int:
    """Return how many `runs` lie within the search's normal, counting a tight cluster once."""
    centre = search.centre
    slopes = input_slopes(prior.factorisation, centre.position, search.factor)
    root = prior.feature_slopes(centre.inputs)[:, None] * slopes
    offsets = prior.features(runs.inputs) - prior.features(centre.inputs)
    white = np.linalg.lstsq(root, offsets.T, rcond=1e-8)[0].T
    near = white[np.sum(white**2, axis=1) < 2 * chi2.isf(1e-4, prior.n_features)]
    return len(np.unique(np.rint(4 * near), axis=0))


def _stencil(search: LocalSearch, context: SearchContext) -> Array:
    """Return the positions (B, D) that the search's present stage needs.

    A gradient saves half of the calls for the first width, and all but one of the differences.
    """
    prior = context.prior
    centre = search.centre
    if search.stage == Stage.START:
        return centre.position[None]
    axes = _input_axes(search, prior)
    if search.stage == Stage.WIDTH:
        is_one_sided = context.uses_jacobian and centre.jacobian is not None and not search.n_widths
        steps = axes if is_one_sided else np.r_[axes, -axes]
        return centre.position + np.sqrt(2 * _fall(prior)) * steps
    lengths = np.linalg.norm(np.linalg.lstsq(prior.basis, axes.T)[0], axis=0)
    side = (-1) ** len(search.path)  # Sides alternate, as the simulator may fail on one of them.
    steps = side * _DIFFERENCE * np.minimum(1, search.radius / lengths)[:, None] * axes
    was_not_asked = context.uses_jacobian and centre.run and centre.run.jacobian is None
    return centre.position + (steps[:1] if was_not_asked else steps)


def _input_axes(search: LocalSearch, prior: Prior) -> Array:
    """Return axes (j, D), one standard deviation long, that span all changes in the inputs."""
    slopes = input_slopes(prior.factorisation, search.centre.position, search.factor)
    lengths = np.linalg.norm(slopes, axis=1, keepdims=True)
    _, sizes, rows = np.linalg.svd(slopes / np.maximum(lengths, 1e-300), full_matrices=False)
    return rows[sizes > 1e-6] @ search.factor.T


def _fall(prior: Prior) -> float:
    """Return how many nats the log density should fall over a step that measures a width."""
    return _ABOVE_NOISE if prior.factorisation.simulator.is_stochastic else 0.5
