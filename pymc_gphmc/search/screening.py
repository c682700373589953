"""Screening: the first calls, which are spread over the prior, and the choice of starts."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.tree import DecisionTreeClassifier

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import first_of_each
from pymc_gphmc.mcmc.target import zero_if_undefined
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.search.optima import NEGLIGIBLE_LOG_MASS
from pymc_gphmc.state.local_search import LocalSearch, highest
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.prior import Prior, allowed_draws, shrunk
from pymc_gphmc.state.request import Request, Role

N_SCREENED = 128  # A basin with 5% of the prior holds one of these, 999 times in 1,000.
LEAST_SCREENED = 30  # A basin with 10% of the prior holds one of these, 19 times in 20.
HIGHER = 2.0  # nats above every local search, at which a run becomes a start of its own
_N_COMPARED = 512  # draws from the prior, with which runs are compared
# Nats that a split of the tree must gain, on top of the log of the input count.
_LEAST_SPLIT_GAIN = 7.0
_N_BEST = 400  # the most runs that become candidate starts for their density alone
_CELL = 0.1  # the side, in prior deviations, of a cell that gives at most one of those runs
# Runs within this many prior deviations of a local search's start or centre are taken for its
# finite differences, and cannot be new starts.
_DIFFERENCE_MARGIN = 0.05
_EXPLAINED = 0.01  # the relative residual under which a known optimum explains a run
_MOST_WIDENING = 8.0  # the largest factor by which `around` widens a normal
_FAR = 8.0  # standard deviations from every optimum, beyond which a run tests extrapolation
_N_PROFILING_STEPS = 16


def prior_coverage(prior: Prior, inputs: Array) -> Array:
    """Return the local density of `inputs` at each prior draw, as a size of prior sample.

    A value of n means that n draws from the prior would be as dense there as `inputs` are. A
    decision tree divides the prior wherever it can tell the inputs from the draws. Runs therefore
    count only for the part that they cover, and many in one place do not make up for none in
    another.
    """
    draws = prior.inputs[:_N_COMPARED]
    points = np.nan_to_num(prior.features(np.r_[draws, inputs])).clip(-1e30, 1e30)
    is_run = np.arange(len(points)) >= len(draws)
    least_bits = np.log2(np.exp(_LEAST_SPLIT_GAIN) * points.shape[1]) / len(points)
    tree = DecisionTreeClassifier(
        criterion="entropy", min_impurity_decrease=least_bits, random_state=0
    )
    leaves = tree.fit(points, is_run).apply(points)
    own = leaves[~is_run]
    return len(draws) * np.bincount(leaves, is_run)[own] / np.bincount(own)[own]


def uncovered_draws(prior: Prior, inputs: Array, n: int) -> Array:
    """Return the indices of those of the prior's first `n` draws that `inputs` do not cover.

    A draw is covered if it has been called, or if other runs are twice as dense around it as the
    draws up to it would be. The factor of two allows for small gaps, which go undetected.
    """
    gaps = _distances(prior, inputs)[:, :n].min(axis=0, initial=np.inf)
    rows = np.flatnonzero(gaps > 1e-6)
    return rows[2 * (rows + 1) > prior_coverage(prior, inputs)[rows]] if len(rows) else rows


def is_unscreened(prior: Prior, inputs: Array) -> bool:
    """Return whether `inputs` cover much of the prior far more thinly than a minimal screening."""
    if not len(uncovered_draws(prior, inputs, LEAST_SCREENED)):
        return False
    return bool(np.quantile(prior_coverage(prior, inputs), 0.15) < LEAST_SCREENED / 2)


def _distances(prior: Prior, inputs: Array) -> Array:
    """Return the distances in features from each row of `inputs` to each screening draw."""
    draws = prior.features(prior.inputs[:N_SCREENED])
    return cdist(prior.features(inputs), draws)


def request_from_prior(prior: Prior, state: LoopState, n: int, rng: np.random.Generator) -> Request:
    """Return a request for `n` draws from the prior, with the uncovered screening draws first.

    A simulator may fail over most of a wide prior. Half of the draws are then shrunk towards the
    best run or, if none has worked, the initial point.
    """
    factorisation = prior.factorisation
    seen = np.reshape(
        [*state.evaluations.positions, *state.request.positions], (-1, len(prior.centre))
    )
    draws = prior.draws[uncovered_draws(prior, factorisation.before(seen)[0], N_SCREENED)[:n]]
    if len(draws) < n:
        draws = np.r_[draws, allowed_draws(factorisation, n - len(draws), rng)]
    runs = state.evaluations.runs
    if len(runs) - len(runs.failures) < (len(runs) - 1) / 8:
        has_worked = state.best > -np.inf
        working = seen[state.evaluations.logp.argmax()] if has_worked else factorisation.initial
        draws = np.where(rng.random((n, 1)) < 0.5, shrunk(draws, working, rng), draws)
    return Request.of(draws, Role.SCREEN)


def around(prior: Prior, centre: Array, factor: Array, n: int, rng: np.random.Generator) -> Array:
    """Return `n` draws from a normal that is widened at random, but nowhere beyond the prior.

    The draws stay close in the directions that the data determine, and so can find a way off a
    plateau.
    """
    axes, widths, _ = np.linalg.svd(np.linalg.lstsq(prior.basis, factor)[0])
    widths = np.minimum(rng.uniform(0, _MOST_WIDENING, (n, 1)) * widths, 1)
    return centre + ~prior.is_unread * (rng.normal(0, widths) @ axes.T @ prior.basis.T)


def candidates(prior: Prior, evaluations: Evaluations) -> Evaluations:
    """Return the candidate starts: the best runs, and a good run near each screening draw.

    Runs crowd around known optima, so only the best in each small cell is taken. All the candidates
    are `profiled`.
    """
    good = Evaluations({each.inputs.tobytes(): each for each in evaluations.good}.values())
    distances = _distances(prior, good.runs.inputs)
    nearest = first_of_each(np.argsort(distances.min(axis=1)), distances.argmin(axis=1))
    best = first_of_each(np.argsort(-good.logp), np.rint(prior.features(good.runs.inputs) / _CELL))
    return profiled(prior, Evaluations(good[row] for row in np.union1d(nearest, best[:_N_BEST])))


def profiled(prior: Prior, evaluations: Evaluations) -> Evaluations:
    """Return the evaluations, maximised over the parameters that the simulator does not read.

    Otherwise a run's log density would mostly show how lucky its noise level was. The optimiser is
    Rprop, and makes no calls.
    """
    if not prior.is_unread.any():
        return evaluations
    factorisation = prior.factorisation
    outputs = evaluations.runs.outputs
    no_cotangents = np.zeros_like(evaluations.runs.inputs)
    best = positions = evaluations.positions
    best_logp = evaluations.logp
    steps = prior.is_unread * prior.basis.sum(axis=1) / 2 * np.ones_like(best)
    last_signs = np.zeros_like(best)
    for _ in range(_N_PROFILING_STEPS):
        loglik, direct, _ = factorisation.after(positions, outputs)
        logp = zero_if_undefined(factorisation.before(positions)[1] + loglik)
        best = np.where((logp > best_logp)[:, None], positions, best)
        best_logp = np.maximum(logp, best_logp)
        slopes = direct + factorisation.pullback(positions, no_cotangents)[0]
        signs = np.sign(np.nan_to_num(slopes))
        steps = np.where(signs * last_signs < 0, steps / 2, steps)
        positions = positions + signs * steps
        last_signs = signs
    return Evaluations(map(Evaluation, best, best_logp.tolist(), evaluations.runs))


def ranked_starts(
    prior: Prior, evaluations: Evaluations, searches: Sequence[LocalSearch]
) -> list[Evaluation]:
    """Return the candidate starts that are neither taken nor explained, most promising first.

    A candidate is taken if a local search has started or arrived there, and explained if a
    quadratic fit around a known optimum predicts it. Two rankings alternate. One prefers candidates
    that are far from any better one (Rinnooy Kan and Timmer 1987), relative to their log-density
    deficit. The other prefers those that lie furthest above the quadratic fits.
    """
    pool = candidates(prior, evaluations)
    features = prior.features(pool.runs.inputs)
    taken = [*(each.start for each in searches), *(each.centre.position for each in searches)]
    taken_inputs = prior.factorisation.before(np.reshape(taken, (-1, len(prior.centre))))[0]
    margins = [_DIFFERENCE_MARGIN if len(each.path) else 1e-9 for each in searches]
    is_eligible = np.all(
        cdist(features, prior.features(taken_inputs)) > np.tile(margins, 2), axis=1
    )
    isolation = np.where(pool.logp > pool.logp[:, None], cdist(features, features), np.inf)
    # Along the flank of one mode, the distance to a better run over the square root of the
    # log-density deficit is about constant, so a run at the foot of another mode stands out.
    merit = isolation.min(axis=1) / np.sqrt(pool.logp.max() - pool.logp + NEGLIGIBLE_LOG_MASS)
    orders = [np.argsort(-merit)]
    if optima := [each for each in searches if each.is_at_optimum]:
        residuals = _relative_residuals(prior, pool, evaluations, optima)
        distances = np.min([each.distances(pool.positions) for each in optima], axis=0)
        is_explained = np.abs(residuals) < _EXPLAINED
        is_eligible &= ~is_explained & (distances > 1)
        # Unless the quadratics extrapolate well, a large residual is no sign of another mode.
        if np.sum(is_explained & (distances > _FAR)) > 2:
            orders.insert(len(searches) % 2, np.argsort(-residuals))
    turns = np.transpose([order[is_eligible[order]] for order in orders]).ravel()
    is_higher = pool.logp.max() > highest(searches).logp + HIGHER
    return [pool[row] for row in dict.fromkeys([*[pool.logp.argmax()] * bool(is_higher), *turns])]


def _relative_residuals(
    prior: Prior, pool: Evaluations, evaluations: Evaluations, optima: Sequence[LocalSearch]
) -> Array:
    """Return each candidate's log-likelihood less the highest quadratic prediction of it.

    There is one quadratic for each optimum. The difference is divided by the sum of the two
    deficits below the best log-likelihood, and so lies between -1 and 1.
    """
    features, actual = _loglik(prior, pool)
    good = evaluations.good
    seen, values = _loglik(prior, good)
    distances = np.array([each.distances(good.positions) for each in optima])
    n_fitted = (prior.n_features + 2) ** 2
    best_loglik = actual.max()
    predicted = np.full(len(pool), -1e300)
    for own in distances:
        rows = np.argsort(own)[:n_fitted]
        rows = rows[own[rows] <= distances.min(axis=0)[rows]]
        if len(rows):
            centre = seen[rows[0]]
            local_best = values[rows].max()
            fit = _quadratic(seen[rows] - centre, values[rows] - local_best, features - centre)
            best_loglik = max(best_loglik, local_best)
            predicted = np.fmax(predicted, local_best + np.minimum(fit, 0))
    return np.nan_to_num((actual - predicted) / (1 + 2 * best_loglik - actual - predicted))


def _loglik(prior: Prior, evaluations: Evaluations) -> tuple[Array, Array]:
    """Return the features (n, d) and the log-likelihoods (n,) of the evaluations."""
    inputs, log_prior = prior.factorisation.before(evaluations.positions)
    return prior.features(inputs), evaluations.logp - log_prior


def _quadratic(X: Array, y: Array, queries: Array) -> Array:
    """Return predictions at `queries` from a quadratic fit to `y` <= 0, by relative error."""
    scale = np.sqrt(np.median(np.sum(X**2, axis=1))) + 1e-300
    X = np.clip(X / scale, -1e3, 1e3)
    K = (1 + X @ X.T) ** 2
    noise = 1e-11 * K.diagonal() + 1e-9 * (1 + np.minimum(-y, 1e100) / (1 - np.median(y))) ** 2
    return (1 + queries / scale @ X.T) ** 2 @ np.linalg.solve(K + np.diag(noise), y)
