"""Which of many draws from the prior, each evaluated once, to start the next local search from."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluation, Evaluations

_EXPLAINED = 0.01
_MAX_FITTED = 400

Basin = Sequence[Evaluation]
"""Evaluations on the way to one optimum."""


class Screen:
    """Offers, by turns, the draw that is most surprising and the one that is most isolated.

    A draw is surprising if it lies higher than a quadratic fit to any known basin would have it.
    It is isolated if no better draw is near, as in multi-level single linkage (Rinnooy Kan and
    Timmer 1987). Either suggests a basin of its own.
    """

    def __init__(self, factorisation: Factorisation, draws: Sequence[Evaluation]) -> None:
        self._factorisation = factorisation
        self._draws = Evaluations(each for each in draws if each.logp > -np.inf)
        self._left = np.ones(len(self._draws), bool)

    def __len__(self) -> int:
        return int(self._left.sum())

    def take(self, basins: Sequence[Basin]) -> Evaluation:
        is_surprise_turn = np.sum(~self._left) % 2 == 0
        scores = self._surprise(basins) if is_surprise_turn else self._isolation()
        pick = np.flatnonzero(self._left)[scores[self._left].argmax()]
        self._left[pick] = False
        return self._draws[pick]

    def is_explained(self, basins: Sequence[Basin]) -> bool:
        """Whether the known basins account for the height of every draw that is left."""
        return bool(self) and np.abs(self._surprise(basins)[self._left]).max() < _EXPLAINED

    @own_algebra()
    def _surprise(self, basins: Sequence[Basin]) -> Array:
        """The log-likelihood less the highest prediction, relative to their depths: -1 to 1."""
        inputs, actual = self._loglik(self._draws)
        scale, top, predicted = (
            inputs.std(axis=0) + 1e-300,
            actual.max(),
            np.full(len(actual), -1e300),
        )
        for basin in filter(None, basins):
            seen, values = self._loglik(Evaluations(basin[-_MAX_FITTED:]))
            centre, height = seen[values.argmax()], values.max()
            fit = _quadratic((seen - centre) / scale, values - height, (inputs - centre) / scale)
            top, predicted = max(top, height), np.fmax(predicted, height + np.minimum(fit, 0))
        return np.nan_to_num((actual - predicted) / (1 + 2 * top - actual - predicted))

    def _isolation(self) -> Array:
        """The distance to the nearest better draw, in the prior's quantiles."""
        ranks, logp = rankdata(self._draws.runs.inputs, axis=0), self._draws.logp
        return np.where(logp > logp[:, None], cdist(ranks, ranks), np.inf).min(axis=1)

    def _loglik(self, evaluations: Evaluations) -> tuple[Array, Array]:
        inputs, log_prior = self._factorisation.before(evaluations.positions)
        return inputs, evaluations.logp - log_prior


def _quadratic(X: Array, y: Array, queries: Array) -> Array:
    """Predictions of the quadratic that fits `y`, which is at most zero, in relative terms."""
    X, queries = (np.clip(each, -1e3, 1e3) for each in (X, queries))
    K = (1 + X @ X.T) ** 2
    noise = 1e-9 * K.diagonal() + 1e-9 * (1 + np.minimum(-y, 1e100) / (1 - np.median(y))) ** 2
    return (1 + queries @ X.T) ** 2 @ np.linalg.solve(K + np.diag(noise), y)
