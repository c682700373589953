"""Test whether the model fits its data, by a posterior predictive check of each observed variable.

The data are compared with replicates from the model itself, so any noise model will do (Gelman,
Meng and Stern 1996).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn.preprocessing import scale

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.messages import printable
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.series import Series
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.runs.run import flat
from pymc_gphmc.search.optima import suspicious_misfit
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.loop_state import LoopState

MAX_DATA_POINTS = 50_000
_MAX_NUMBERS = 10_000_000  # in all the replicates together
_N_REPLICATES = 1000
_N_FITTED, _N_PER_RUN = 200, 25  # real runs whose fit is measured, and replicates of each
# Four tests share this chance of a false alarm: two on the residuals and two on normal scores.
_FALSE_ALARM_RATE = 0.04
_N_DIRECTIONS = 30  # principal components of the posterior along which a refit may move
# These are the ridge prior's scales in a refit, in posterior standard deviations. The first allows
# for another draw of the noise, and the second for undoing the pull of a series that does not fit.
_NOISE_REFIT_SD = 2.0
_LEAVE_OUT_REFIT_SD = 30.0
_GAP_FACTOR = 5.0  # the factor by which a misfit, in nats, must exceed the optimality gap


class Misfit(NamedTuple):
    """A series that the model cannot fit, with its residuals in predictive standard deviations."""

    series: Series
    residuals: Array

    @property
    def name(self) -> str:
        return self.series.name

    @property
    def nats(self) -> float:
        """Return about how far the log-likelihood would rise if the series were fitted."""
        return float(np.sum(self.residuals**2 - 1) / 2)

    def __str__(self) -> str:
        stretch = _worst_stretch(self.residuals, self.series)
        peak = stretch[np.abs(self.residuals[stretch]).argmax()]
        first, last, worst = self.series.labels[[stretch[0], stretch[-1], peak]]
        size = f"{abs(self.residuals[peak]):.1f} standard deviations"
        where = f"at {worst}"
        if len(stretch) > 1:
            size = f"up to {size}, {where}"
            if abs(self.residuals[peak]) < 2:
                size += ". Even small misses count, if many in a row share a sign"
            where = f"from {first} to {last}"
        return printable(
            f"The model does not fit {self.name}. It is worst {where}, where the data lie "
            f"{'above' if self.residuals[peak] > 0 else 'below'} its predictions by {size}. The "
            "parameters may be absorbing the error, and so be biased and too sure. Before you "
            "spend more calls, check those data, the simulator and the noise model, or add a term "
            "for their discrepancy."
        )


@dataclass(frozen=True)
class PredictiveCheck:
    """A comparison of each observed variable, or *series*, with replicates from the model.

    Attributes
    ----------
    rows : dict of str to ndarray of shape (1 + n, size)
        For each series, the data and then n replicates. A replicate that could not be drawn is NaN.
    series : dict of str to Series
    positions : ndarray of shape (1 + n, D)
        A position for each row. The replicates were drawn at the last n.
    optimality_gap : float
        About how many nats the best fit may lie above the best that the exploration has found.
    suspicious_misfit : float
        The nats of misfit above which the search is to blame, and not the model.
    """

    rows: dict[str, Array]
    series: dict[str, Series]
    positions: Array
    optimality_gap: float
    suspicious_misfit: float = np.inf

    @classmethod
    @sampler_arithmetic()
    def of(cls, exploration: Exploration, trace: Any = None) -> "PredictiveCheck":
        """Return the check at draws of `trace`, or else of q, using the emulator's outputs.

        The check is empty if the model has no data that can be replicated, or too many.
        """
        rng = np.random.default_rng(0)
        q = exploration.q
        factorisation = exploration.factorisation
        data = factorisation.observed
        size = sum(each.size for each in data.values())
        if not 0 < size <= MAX_DATA_POINTS:
            return cls({}, {}, np.empty(0), 0.0)
        positions = rng.permutation(q.pooled_draws(min(_N_REPLICATES, _MAX_NUMBERS // size), rng))
        if trace is not None:
            positions = factorisation.positions_in(trace, positions, rng)
        drawn = factorisation.replicates(positions, q.density.rows_of_outputs(positions), rng)
        rows = {
            name: np.r_[[each.ravel()], drawn[name].reshape(-1, each.size)]
            for name, each in data.items()
            if each.size
        }
        kept = {name: each for name, each in rows.items() if np.isnan(each).mean() < 0.5}
        series = {name: Series.of(factorisation.model, name, data[name].shape) for name in kept}
        # The data get a position too, or a refit would favour the replicates that gave its slopes.
        positions = np.r_[positions[:1], positions]
        gap = optimality_gap(exploration)
        return cls(kept, series, positions, gap, suspicious_misfit(exploration.searches, q))

    def residuals(self, name: str) -> Array:
        """Return the data's residuals, in standard deviations of the posterior predictive."""
        return _z_scores(self.rows[name], self.rows[name][1:])[0]

    def misfits(self) -> list[Misfit]:
        """Return the `suspects` whose lack of fit is too large for further search to remove."""
        suspects = [] if self.blames_search else self.suspects
        return [each for each in suspects if self.optimality_gap < max(1, each.nats / _GAP_FACTOR)]

    @property
    def blames_search(self) -> bool:
        """Return whether the fit is so poor that the search has probably missed the optimum."""
        return any(each.nats > self.suspicious_misfit for each in self.suspects)

    @cached_property
    @sampler_arithmetic()
    def suspects(self) -> list[Misfit]:
        """The series that fail the check through their own fault, the worst first.

        One wrong series pulls the parameters, and so spoils the fit of the others. Each of the
        others is therefore judged again, as if the parameters had been fitted without the wrong
        one. Normal scores detect a misfit even under noise with heavy tails, but they are too far
        from linear in the parameters to be used in that second test. Residuals that are all next to
        zero are no misfit, whatever their signs.
        """
        blamed: list[Misfit] = []
        remaining = {name: _z_scores(rows, rows) for name, rows in self.rows.items()}
        scores = {name: _normal_scores(rows) for name, rows in remaining.items()}
        suspects = self._failing_series(remaining, _NOISE_REFIT_SD)
        suspects |= self._failing_series(scores, _NOISE_REFIT_SD)
        alone = {
            name: self._test_statistics({name: remaining[name]}, _LEAVE_OUT_REFIT_SD)[0].max()
            for name in suspects
        }
        while suspects:
            worst = max(sorted(suspects), key=alone.__getitem__)
            blamed.append(Misfit(self.series[worst], self.residuals(worst)))
            suspects.remove(worst)
            del remaining[worst]
            suspects &= self._failing_series(remaining, _LEAVE_OUT_REFIT_SD)
        return [each for each in blamed if each.residuals @ each.residuals > 1]

    def _failing_series(self, residuals: Mapping[str, Array], prior_sd: float) -> set[str]:
        """Return the series with a discrepancy that few replicates reach in any series.

        Comparing with each replicate's largest discrepancy keeps the rate of false alarms, however
        many series there are and whatever the discrepancies' tails (Westfall and Young 1993).
        """
        if not residuals:
            return set()
        tests = self._test_statistics(residuals, prior_sd)
        limits = np.quantile(tests.max(axis=1), 1 - _FALSE_ALARM_RATE / 4, axis=0, method="higher")
        return set(compress(residuals, (tests[0] > limits).any(axis=1)))

    def _test_statistics(self, residuals: Mapping[str, Array], prior_sd: float) -> Array:
        """Return the discrepancies (1 + n, series, 2) of the residuals that a refit leaves."""
        refitted = self._residuals_after_refit(residuals, prior_sd).items()
        return np.stack([_discrepancies(rows, self.series[name]) for name, rows in refitted], 1)

    @cached_property
    def _directions(self) -> Array:
        """Each row's scores (1 + n, k) on the leading principal components of the positions."""
        return np.linalg.svd(scale(self.positions), full_matrices=False)[0][:, :_N_DIRECTIONS]

    def _residuals_after_refit(
        self, residuals: Mapping[str, Array], prior_sd: float
    ) -> dict[str, Array]:
        """Return each row's residuals after the parameters are refitted to it by ridge regression.

        The residuals' slopes along the `_directions` are estimated from the replicates. `prior_sd`
        is how far the parameters may move, in posterior standard deviations.
        """
        rows = np.hstack([*residuals.values()])
        slopes = self._directions.T @ rows / np.sqrt(len(rows))
        precision = slopes @ slopes.T + np.eye(len(slopes)) / prior_sd**2
        rows -= rows @ slopes.T @ np.linalg.solve(precision, slopes)
        parts = np.split(rows, np.cumsum([each[0].size for each in residuals.values()]), axis=1)
        return dict(zip(residuals, parts, strict=False))


@sampler_arithmetic()
def misfit_of_runs(factorisation: Factorisation, runs: Evaluations) -> tuple[float, int]:
    """Return the real runs' median sum of squared standardised residuals, and the count of data.

    The data's means and standard deviations are estimated from replicates, so any noise model will
    do. The result is (NaN, 0) if there are no data that can be replicated, or too many.
    """
    rng = np.random.default_rng(0)
    data = flat(factorisation.observed.values())
    if not 0 < data.size <= MAX_DATA_POINTS:
        return np.nan, 0
    n_runs = min(len(runs), _N_FITTED, max(1, _MAX_NUMBERS // _N_PER_RUN // data.size))
    rows = np.repeat(rng.choice(len(runs), n_runs, replace=False), _N_PER_RUN)
    some = Evaluations(runs[row] for row in rows)
    drawn = factorisation.replicates(some.positions, (each.outputs for each in some), rng)
    replicates = np.hstack([each.reshape(len(rows), -1) for each in drawn.values()])
    replicates = replicates.reshape(n_runs, _N_PER_RUN, -1)
    variances = replicates.var(axis=1, ddof=1).mean(axis=0)
    squares = np.nan_to_num((data - replicates.mean(axis=1)) ** 2 / variances, posinf=0)
    return float(np.median(squares.sum(axis=1)) - data.size / _N_PER_RUN), data.size


def optimality_gap(state: LoopState) -> float:
    """Return roughly how many nats the best fit may lie above q's best fit.

    The gap is infinite if the search is incomplete, or if no round of a campaign has tested a
    field.
    """
    is_untested = state.n_batches and state.is_field and not state.validations
    if is_untested or not state.search_status.is_complete:
        return np.inf
    errors = np.abs(state.validations[-1].residuals) if state.validations else [0.0]
    return float(np.median(np.nan_to_num(errors, posinf=0)))


@np.errstate(all="ignore")
def _z_scores(rows: Array, reference: Array) -> Array:
    """Return `rows` as z-scores under the `reference`, using their own scale where it has none."""
    sd = np.nanstd(reference, axis=0)
    sd = np.where(sd > 0, sd, np.nanstd(rows, axis=0))
    return np.nan_to_num((rows - np.nanmean(reference, axis=0)) / sd)


def _normal_scores(rows: Array) -> Array:
    return ndtri((rankdata(rows, axis=0) - 0.5) / len(rows))


def _discrepancies(residuals: Array, series: Series) -> Array:
    """Return two statistics for each row: its residuals' norm, and their serial correlation.

    The second is minus the log of the statistic of Durbin and Watson (1950). Both are standardised
    over the rows, so that series can be compared.
    """
    earlier, later = series.neighbours
    sizes = np.sum(residuals**2, axis=1) + 1e-300
    steps = np.sum((residuals[:, later] - residuals[:, earlier]) ** 2, axis=1) + 1e-300
    both = np.c_[np.sqrt(sizes), np.log(sizes / steps) if len(later) else 0 * sizes]
    return _z_scores(both, both)


def _worst_stretch(residuals: Array, series: Series) -> Array:
    """Return the indices of the stretch of residuals of one sign with the largest sum of squares.

    Residuals under half of the stretch's largest are trimmed from its ends.
    """
    stretches = [
        list(stretch)
        for sequence in series.sequences
        for _, stretch in groupby(sequence, lambda index: residuals[index] > 0)
    ]
    stretch = np.array(max(stretches, key=lambda stretch: np.sum(residuals[stretch] ** 2)))
    sizes = np.abs(residuals[stretch])
    large = np.flatnonzero(sizes >= sizes.max() / 2)
    return stretch[large[0] : large[-1] + 1]
