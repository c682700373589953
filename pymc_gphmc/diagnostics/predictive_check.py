"""Whether the model can fit its data: a posterior predictive check of each observed variable.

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
from pymc_gphmc.model.series import Series
from pymc_gphmc.state.exploration import Exploration

MAX_DATA_POINTS = 50_000
_MAX_NUMBERS = 10_000_000  # in all the replicates together
_N_REPLICATES = 1000
_FALSE_ALARMS = 0.04  # at most, shared by two discrepancies of residuals and two of normal scores
_N_DIRECTIONS = 30
# How many posterior deviations a refit may move: for other noise, and without a wrong series.
_SCATTER = 2.0
_PULL = 30.0
_MARGIN = 5.0  # by which a misfit must exceed the search's headroom


class Misfit(NamedTuple):
    """A series that the model cannot fit, and its `residuals` in predictive deviations."""

    series: Series
    residuals: Array

    @property
    def name(self) -> str:
        return self.series.name

    def __str__(self) -> str:
        stretch = _worst_stretch(self.residuals, self.series)
        peak = stretch[np.abs(self.residuals[stretch]).argmax()]
        first, last, worst = self.series.labels[[stretch[0], stretch[-1], peak]]
        size = f"{abs(self.residuals[peak]):.1f} standard deviations"
        where = f"at {worst}"
        if len(stretch) > 1:
            where, size = f"from {first} to {last}", f"up to {size}, {where}"
        return printable(
            f"The model does not fit {self.name}. It is worst {where}, where the data lie "
            f"{'above' if self.residuals[peak] > 0 else 'below'} its predictions by {size}. The "
            "parameters may be absorbing the error, and so be biased and too sure. Before you "
            "spend more calls, check those data, the simulator and the noise model, or add a term "
            "for their discrepancy."
        )


@dataclass(frozen=True)
class PredictiveCheck:
    """For each observed variable its `rows` (1 + n, size): the data, and then n replicates.

    Those were made at the last n of the `positions`. A replicate that could not be drawn is NaN.
    The `optimality_gap` is the exploration's.
    """

    rows: dict[str, Array]
    series: dict[str, Series]
    positions: Array
    optimality_gap: float

    @classmethod
    @sampler_arithmetic()
    def of(cls, exploration: Exploration, trace: Any = None) -> "PredictiveCheck":
        """With the emulator's outputs, at draws of the trace or else of q."""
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
        return cls(kept, series, np.r_[positions[:1], positions], exploration.optimality_gap)

    def residuals(self, name: str) -> Array:
        """The data's, in standard deviations of the posterior predictive distribution."""
        return _standardised(self.rows[name], self.rows[name][1:])[0]

    def misfits(self) -> list[Misfit]:
        """The `suspects` that lack far more nats than the search may yet find."""
        return [
            each
            for each in self.suspects
            if self.optimality_gap < max(1, np.sum(each.residuals**2 - 1) / 2 / _MARGIN)
        ]

    @cached_property
    @sampler_arithmetic()
    def suspects(self) -> list[Misfit]:
        """The series that are to blame, the worst first.

        One wrong series pulls the parameters, and so spoils the fit of the others. Each of those
        is therefore judged again, as if the parameters had been fitted without it. Normal scores
        see through a noise with heavy tails, but are too far from linear for that.
        """
        blamed: list[Misfit] = []
        left = {name: _standardised(rows, rows) for name, rows in self.rows.items()}
        scores = {name: _normal_scores(rows) for name, rows in left.items()}
        suspects = self._rejected(left, _SCATTER) | self._rejected(scores, _SCATTER)
        alone = {name: self._tests({name: left[name]}, _PULL)[0].max() for name in suspects}
        while suspects:
            worst = max(sorted(suspects), key=alone.__getitem__)
            blamed.append(Misfit(self.series[worst], self.residuals(worst)))
            suspects.remove(worst)
            del left[worst]
            suspects &= self._rejected(left, _PULL)
        return blamed

    def _rejected(self, residuals: Mapping[str, Array], freedom: float) -> set[str]:
        """The series with a discrepancy that few replicates reach in any series at all.

        To compare with the largest holds the level however many series there are, and whatever
        the shape of the discrepancies' tails (Westfall and Young 1993).
        """
        if not residuals:
            return set()
        tests = self._tests(residuals, freedom)
        limits = np.quantile(tests.max(axis=1), 1 - _FALSE_ALARMS / 4, axis=0, method="higher")
        return set(compress(residuals, (tests[0] > limits).any(axis=1)))

    def _tests(self, residuals: Mapping[str, Array], freedom: float) -> Array:
        """The `_discrepancies` (1 + n, series, 2) of what a refit leaves."""
        refitted = self._refitted(residuals, freedom).items()
        return np.stack([_discrepancies(rows, self.series[name]) for name, rows in refitted], 1)

    @cached_property
    def _directions(self) -> Array:
        """Where each row lies (1 + n, k) along the posterior's main directions."""
        return np.linalg.svd(scale(self.positions), full_matrices=False)[0][:, :_N_DIRECTIONS]

    def _refitted(self, residuals: Mapping[str, Array], freedom: float) -> dict[str, Array]:
        """What is left of each row, once the parameters are fitted to it by ridge regression.

        The slopes are those that the replicates show, along the `_directions`.
        """
        rows = np.hstack([*residuals.values()])
        slopes = self._directions.T @ rows / np.sqrt(len(rows))
        precision = slopes @ slopes.T + np.eye(len(slopes)) / freedom**2
        rows -= rows @ slopes.T @ np.linalg.solve(precision, slopes)
        parts = np.split(rows, np.cumsum([each[0].size for each in residuals.values()]), axis=1)
        return dict(zip(residuals, parts, strict=False))


@np.errstate(all="ignore")
def _standardised(rows: Array, reference: Array) -> Array:
    """In the units of the `reference` or, where that never varies, in those of the `rows`."""
    sd = np.nanstd(reference, axis=0)
    sd = np.where(sd > 0, sd, np.nanstd(rows, axis=0))
    return np.nan_to_num((rows - np.nanmean(reference, axis=0)) / sd)


def _normal_scores(rows: Array) -> Array:
    return ndtri((rankdata(rows, axis=0) - 0.5) / len(rows))


def _discrepancies(residuals: Array, series: Series) -> Array:
    """Each row's size, and how far its residuals run in one sign (Durbin and Watson 1950).

    Both are standardised over the rows, so that series can be compared.
    """
    earlier, later = series.neighbours
    sizes = np.sum(residuals**2, axis=1) + 1e-300
    steps = np.sum((residuals[:, later] - residuals[:, earlier]) ** 2, axis=1) + 1e-300
    both = np.c_[np.sqrt(sizes), np.log(sizes / steps) if len(later) else 0 * sizes]
    return _standardised(both, both)


def _worst_stretch(residuals: Array, series: Series) -> Array:
    """The indices of the run of one sign with the largest sum of squares, less its shallow ends."""
    runs = [
        list(run)
        for sequence in series.sequences
        for _, run in groupby(sequence, lambda index: residuals[index] > 0)
    ]
    run = np.array(max(runs, key=lambda run: np.sum(residuals[run] ** 2)))
    depths = np.abs(residuals[run])
    deep = np.flatnonzero(depths >= depths.max() / 2)
    return run[deep[0] : deep[-1] + 1]
