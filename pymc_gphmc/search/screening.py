"""The first calls, which are spread over the prior, and the choice of starts among them."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.tree import DecisionTreeClassifier

from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.target import zero_if_undefined
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.search.optima import NEGLIGIBLE_LOG_MASS
from pymc_gphmc.state.local_search import LocalSearch
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.prior import Prior, allowed_draws, shrunk
from pymc_gphmc.state.request import Request, Role

N_SCREENED = 128  # A basin with 5% of the prior holds one of them, 999 times in 1,000.
LEAST_SCREENED = 30  # One with 10% holds one of these, 19 times in 20.
HIGHER = 2.0  # nats above every anchor, at which a run becomes a start of its own
_N_COMPARED = 512  # draws from the prior, with which runs are compared
_SIGNIFICANT = 7.0  # nats, and the log of the number of inputs, that a split must gain
_N_BEST = 400
_CELL = 0.1  # prior deviations
_DIFFERENCES = 0.05  # prior deviations, within which runs are an anchor's own and no new starts
_EXPLAINED = 0.01
_MOST_WIDENING = 8.0
_FAR = 8.0  # standard deviations
_N_PROFILING_STEPS = 16


def prior_coverage(prior: Prior, inputs: Array) -> Array:
    """Around each of the prior's draws, how large a sample from it would be as dense as `inputs`.

    A decision tree divides the prior wherever it can tell the two apart. So runs count for the
    part that they cover, and many in one place make up for none in another.
    """
    draws = prior.inputs[:_N_COMPARED]
    points = np.nan_to_num(prior.features(np.r_[draws, inputs])).clip(-1e30, 1e30)
    is_run = np.arange(len(points)) >= len(draws)
    least_bits = np.log2(np.exp(_SIGNIFICANT) * points.shape[1]) / len(points)
    tree = DecisionTreeClassifier(
        criterion="entropy", min_impurity_decrease=least_bits, random_state=0
    )
    leaves = tree.fit(points, is_run).apply(points)
    own = leaves[~is_run]
    return len(draws) * np.bincount(leaves, is_run)[own] / np.bincount(own)[own]


def lacking(prior: Prior, inputs: Array, n: int) -> Array:
    """Those of the prior's first `n` draws, by number, that still need a call beside `inputs`.

    Other runs can stand for them where they are twice as dense, as a small gap goes unseen.
    """
    gaps = _distances(prior, inputs)[:, :n].min(axis=0, initial=np.inf)
    rows = np.flatnonzero(gaps > 1e-6)
    return rows[2 * (rows + 1) > prior_coverage(prior, inputs)[rows]] if len(rows) else rows


def is_unscreened(prior: Prior, inputs: Array) -> bool:
    """Whether `inputs` leave much of the prior far thinner in runs than the least screening."""
    if not len(lacking(prior, inputs, LEAST_SCREENED)):
        return False
    return bool(np.quantile(prior_coverage(prior, inputs), 0.15) < LEAST_SCREENED / 2)


def _distances(prior: Prior, inputs: Array) -> Array:
    """From each row of `inputs` to each of those draws."""
    draws = prior.features(prior.inputs[:N_SCREENED])
    return cdist(prior.features(inputs), draws)


def request_from_prior(prior: Prior, state: LoopState, n: int, rng: np.random.Generator) -> Request:
    """`n` draws: first those for which no run can stand, and then new ones.

    A simulator may fail over most of a wide prior. Half are then shrunk towards a point that works.
    """
    factorisation = prior.factorisation
    seen = np.reshape(
        [*state.evaluations.positions, *state.request.positions], (-1, len(prior.centre))
    )
    draws = prior.draws[lacking(prior, factorisation.before(seen)[0], N_SCREENED)[:n]]
    if len(draws) < n:
        draws = np.r_[draws, allowed_draws(factorisation, n - len(draws), rng)]
    runs = state.evaluations.runs
    if len(runs) - len(runs.failures) < (len(runs) - 1) / 8:
        has_worked = state.best > -np.inf
        working = seen[state.evaluations.logp.argmax()] if has_worked else factorisation.initial
        draws = np.where(rng.random((n, 1)) < 0.5, shrunk(draws, working, rng), draws)
    return Request.of(draws, Role.SCREEN)


def around(prior: Prior, centre: Array, factor: Array, n: int, rng: np.random.Generator) -> Array:
    """`n` draws from a normal that is widened at random, but nowhere wider than the prior.

    They keep what the data pin down, and so can show the way off a plateau.
    """
    axes, widths, _ = np.linalg.svd(np.linalg.lstsq(prior.basis, factor)[0])
    widths = np.minimum(rng.uniform(0, _MOST_WIDENING, (n, 1)) * widths, 1)
    return centre + ~prior.is_unread * (rng.normal(0, widths) @ axes.T @ prior.basis.T)


def candidates(prior: Prior, evaluations: Evaluations) -> Evaluations:
    """The best runs, and for each draw the good run that stands for it; all `profiled`.

    Runs crowd around known optima, so only the best in each small cell is taken.
    """
    good = Evaluations({each.inputs.tobytes(): each for each in evaluations.good}.values())
    distances = _distances(prior, good.runs.inputs)
    nearest = _firsts(np.argsort(distances.min(axis=1)), distances.argmin(axis=1))
    best = _firsts(np.argsort(-good.logp), np.rint(prior.features(good.runs.inputs) / _CELL))
    return profiled(prior, Evaluations(good[row] for row in np.union1d(nearest, best[:_N_BEST])))


def _firsts(order: Array, labels: Array) -> Array:
    """The rows in `order` that are the first with their label."""
    return order[np.sort(np.unique(labels[order], axis=0, return_index=True)[1])]


def profiled(prior: Prior, evaluations: Evaluations) -> Evaluations:
    """The same runs, at the best values of whatever the simulator does not read, by Rprop.

    Otherwise a run's height would show mostly its luck with the noise level.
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
    """The candidates that no anchor has taken and no optimum explains, most promising first.

    By turns they are the furthest from any better candidate (Rinnooy Kan and Timmer 1987), for its
    depth, and the one that lies highest above a quadratic fit to each known optimum.
    """
    pool = candidates(prior, evaluations)
    features = prior.features(pool.runs.inputs)
    taken = [*(each.start for each in searches), *(each.centre.position for each in searches)]
    taken_inputs = prior.factorisation.before(np.reshape(taken, (-1, len(prior.centre))))[0]
    margins = [_DIFFERENCES if len(each.path) else 1e-9 for each in searches]
    is_open = np.all(cdist(features, prior.features(taken_inputs)) > np.tile(margins, 2), axis=1)
    isolation = np.where(pool.logp > pool.logp[:, None], cdist(features, features), np.inf)
    merit = isolation.min(axis=1) / np.sqrt(pool.logp.max() - pool.logp + NEGLIGIBLE_LOG_MASS)
    orders = [np.argsort(-merit)]
    if peaks := [each for each in searches if each.is_at_top]:
        surprise = _surprise(prior, pool, evaluations, peaks)
        distances = np.min(
            [np.linalg.norm(each.whitened(pool.positions), axis=1) for each in peaks], axis=0
        )
        is_explained = np.abs(surprise) < _EXPLAINED
        is_open &= ~is_explained & (distances > 1)
        if np.sum(is_explained & (distances > _FAR)) > 2:  # Otherwise everything is a surprise.
            orders.insert(len(searches) % 2, np.argsort(-surprise))
    turns = np.transpose([order[is_open[order]] for order in orders]).ravel()
    is_higher = pool.logp.max() > max(each.centre.logp for each in searches) + HIGHER
    return [pool[row] for row in dict.fromkeys([*[pool.logp.argmax()] * bool(is_higher), *turns])]


def _surprise(
    prior: Prior, pool: Evaluations, evaluations: Evaluations, peaks: Sequence[LocalSearch]
) -> Array:
    """Each log-likelihood less the highest prediction, relative to their depths: -1 to 1."""
    features, actual = _loglik(prior, pool)
    good = evaluations.good
    seen, values = _loglik(prior, good)
    distances = np.array([np.linalg.norm(each.whitened(good.positions), axis=1) for each in peaks])
    n_fitted = (prior.n_features + 2) ** 2
    top = actual.max()
    predicted = np.full(len(pool), -1e300)
    for own in distances:
        rows = np.argsort(own)[:n_fitted]
        rows = rows[own[rows] <= distances.min(axis=0)[rows]]
        if len(rows):
            centre = seen[rows[0]]
            height = values[rows].max()
            fit = _quadratic(seen[rows] - centre, values[rows] - height, features - centre)
            top = max(top, height)
            predicted = np.fmax(predicted, height + np.minimum(fit, 0))
    return np.nan_to_num((actual - predicted) / (1 + 2 * top - actual - predicted))


def _loglik(prior: Prior, evaluations: Evaluations) -> tuple[Array, Array]:
    """The features (n, d) and the log-likelihoods (n,)."""
    inputs, log_prior = prior.factorisation.before(evaluations.positions)
    return prior.features(inputs), evaluations.logp - log_prior


def _quadratic(X: Array, y: Array, queries: Array) -> Array:
    """Predictions of the quadratic that fits `y`, which is at most zero, in relative terms."""
    scale = np.sqrt(np.median(np.sum(X**2, axis=1))) + 1e-300
    X = np.clip(X / scale, -1e3, 1e3)
    K = (1 + X @ X.T) ** 2
    noise = 1e-11 * K.diagonal() + 1e-9 * (1 + np.minimum(-y, 1e100) / (1 - np.median(y))) ** 2
    return (1 + queries / scale @ X.T) ** 2 @ np.linalg.solve(K + np.diag(noise), y)
