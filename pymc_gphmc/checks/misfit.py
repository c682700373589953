"""Whether the model can fit its data: a posterior predictive check of each observed variable.

The data are compared with replicates from the model itself, so any noise model will do (Gelman,
Meng and Stern 1996).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn.preprocessing import scale

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc.checks.verdict import printable
from pymc_gphmc.design.exploration import Exploration
from pymc_gphmc.simulator.names import labels

MAX_OBSERVATIONS = 50_000
_MAX_NUMBERS = 10_000_000  # in all the replicates together
_N_REPLICATES = 1000
_FALSE_ALARMS = 0.04  # at most, of all the tests of one model together
_N_DIRECTIONS = 30
# How many posterior deviations a refit may move: for other noise, and without a wrong series.
_SCATTER = 2.0
_PULL = 30.0
_MARGIN = 5.0  # by which a misfit must exceed the search's headroom


class Misfit(NamedTuple):
    """A series that the model cannot fit, and its `residuals` in predictive deviations."""

    name: str
    residuals: Array

    def __str__(self) -> str:
        flat = self.residuals.ravel()
        run = _heaviest_run(np.atleast_1d(self.residuals))
        names = labels([printable(self.name)], [self.residuals.shape])
        where = f"from {names[run[0]]} to {names[run[-1]]}" if run[1:] else f"at {names[run[0]]}"
        return (
            f"The model does not fit {printable(self.name)}. It is worst {where}, where the data "
            f"lie {'above' if flat[run[0]] > 0 else 'below'} its predictions by up to "
            f"{np.abs(flat[run]).max():.1f} standard deviations. The parameters may be absorbing "
            "the error, and so be biased and too sure. Before you spend more calls, look at "
            "plots.fit, and check the data, the simulator and the noise model, or add a term for "
            "their discrepancy."
        )


@dataclass(frozen=True)
class PredictiveCheck:
    """For each observed variable its `rows` (1 + n, ...): the data, and then n replicates.

    Those were made at the last n of the `positions`. A replicate that could not be drawn is NaN.
    The `headroom` is the exploration's.
    """

    rows: dict[str, Array]
    positions: Array
    headroom: float

    @classmethod
    @own_algebra()
    def of(cls, exploration: Exploration, trace: Any = None) -> "PredictiveCheck":
        """With the emulator's outputs, at draws of the trace or else of q."""
        rng = np.random.default_rng(0)
        q = exploration.q
        factorisation = exploration.factorisation
        data = factorisation.observed
        size = sum(each.size for each in data.values())
        if not 0 < size <= MAX_OBSERVATIONS:
            return cls({}, np.empty(0), 0.0)
        positions = rng.permutation(q.pooled_draws(min(_N_REPLICATES, _MAX_NUMBERS // size), rng))
        if trace is not None:
            positions = factorisation.positions_in(trace, positions, rng)
        drawn = factorisation.replicates(positions, q.density.rows_of_outputs(positions), rng)
        rows = {name: np.r_[data[name][None], drawn[name]] for name in data}
        kept = {name: each for name, each in rows.items() if np.isnan(each).mean() < 0.5}
        # The data get a position too, or a refit would favour the replicates that gave its slopes.
        return cls(kept, np.r_[positions[:1], positions], exploration.headroom)

    def residuals(self, name: str) -> Array:
        """The data's, in standard deviations of the posterior predictive distribution."""
        return _standardised(self.rows[name], self.rows[name][1:])[0]

    def misfits(self) -> list[Misfit]:
        """The `suspects` that lack far more nats than the search may yet find."""
        return [
            each
            for each in self.suspects
            if self.headroom < max(1, np.sum(each.residuals**2 - 1) / 2 / _MARGIN)
        ]

    @cached_property
    @own_algebra()
    def suspects(self) -> list[Misfit]:
        """The series that are to blame, the worst first.

        One wrong series pulls the parameters, and so spoils the fit of the others. Each of those
        is therefore judged again, as if the parameters had been fitted without it. Normal scores
        see through a noise with heavy tails, but are too far from linear for that.
        """
        blamed: list[Misfit] = []
        left = {name: _standardised(rows, rows) for name, rows in self.rows.items()}
        scores = {name: _normal_scores(rows) for name, rows in left.items()}
        suspects = list(left)
        limit = -ndtri(_FALSE_ALARMS / max(1, 4 * len(left)))
        while left:
            views = [(left, _PULL)] if blamed else [(left, _SCATTER), (scores, _SCATTER)]
            refits = [self._refitted(*view) for view in views]
            suspects = [n for n in suspects if any(_surprise(each[n]) > limit for each in refits)]
            if not suspects:
                break
            alone = [self._refitted({name: left[name]}, _PULL)[name] for name in suspects]
            worst = suspects.pop(np.argmax(list(map(_surprise, alone))))
            blamed.append(Misfit(worst, self.residuals(worst)))
            del left[worst]
        return blamed

    @cached_property
    def _directions(self) -> Array:
        """Where each row lies (1 + n, k) along the posterior's main directions."""
        return np.linalg.svd(scale(self.positions), full_matrices=False)[0][:, :_N_DIRECTIONS]

    def _refitted(self, residuals: Mapping[str, Array], freedom: float) -> dict[str, Array]:
        """What is left of each row, once the parameters are fitted to it by ridge regression.

        The slopes are those that the replicates show, along the `_directions`.
        """
        rows = np.hstack([each.reshape(len(each), -1) for each in residuals.values()])
        slopes = self._directions.T @ rows / np.sqrt(len(rows))
        precision = slopes @ slopes.T + np.eye(len(slopes)) / freedom**2
        rows -= rows @ slopes.T @ np.linalg.solve(precision, slopes)
        parts = np.split(rows, np.cumsum([each[0].size for each in residuals.values()]), axis=1)
        pairs = zip(residuals.items(), parts, strict=False)
        return {name: part.reshape(each.shape) for (name, each), part in pairs}


@np.errstate(all="ignore")
def _standardised(rows: Array, reference: Array) -> Array:
    """In the units of the `reference` or, where that never varies, in those of the `rows`."""
    sd = np.nanstd(reference, axis=0)
    sd = np.where(sd > 0, sd, np.nanstd(rows, axis=0))
    return np.nan_to_num((rows - np.nanmean(reference, axis=0)) / sd)


def _normal_scores(rows: Array) -> Array:
    return ndtri((rankdata(rows, axis=0) - 0.5) / len(rows))


def _discrepancies(residuals: Array) -> Array:
    """Each row's size, and how far its residuals run in one sign (Durbin and Watson 1950)."""

    def squares(rows: Array) -> Array:
        return np.sum(rows.reshape(len(rows), -1) ** 2, axis=1) + 1e-300

    steps = sum(squares(np.diff(residuals, axis=axis)) for axis in range(1, residuals.ndim))
    sizes = squares(residuals)
    return np.array([np.sqrt(sizes), np.log(sizes / steps) if residuals[0].size > 1 else 0 * sizes])


def _surprise(residuals: Array) -> float:
    """The data's larger discrepancy, as a normal deviate.

    Its rank among the replicates' bounds that. Beyond them all, their mean and spread must serve.
    """
    data, replicates = np.hsplit(_discrepancies(residuals), [1])
    deviates = (data[:, 0] - replicates.mean(axis=1)) / (replicates.std(axis=1) + 1e-300)
    return float(np.minimum(deviates, -ndtri(np.mean(replicates >= data, axis=1))).max())


def _heaviest_run(residuals: Array) -> list[int]:
    """The flat indices of the run of one sign, along any axis, with the largest sum of squares."""
    flat = residuals.ravel()
    places = np.arange(flat.size).reshape(residuals.shape)
    runs = [
        list(run)
        for axis, length in enumerate(residuals.shape)
        for line in np.moveaxis(places, axis, -1).reshape(-1, length)
        for _, run in groupby(line, lambda place: flat[place] > 0)
    ]
    return max(runs, key=lambda run: np.sum(flat[run] ** 2))
