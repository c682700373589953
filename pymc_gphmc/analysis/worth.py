"""Find which new measurements would remove the most of a target's variance."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import stats

from pymc_gphmc.analysis.sobol import LEVEL
from pymc_gphmc.analysis.worth_candidates import Candidates, standardised
from pymc_gphmc.analysis.worth_draws import JointDraws
from pymc_gphmc.analysis.worth_regression import Fit, regress, rough_error, summary
from pymc_gphmc.common.arguments import as_list, count
from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.messages import listed, warn
from pymc_gphmc.common.types import Array

_MIN_DRAWS = 20
_MIN_EFFECTIVE_DRAWS = 400
_MAX_EMULATOR_EFFECT = 0.03  # on a worth, beyond its Monte Carlo error
_N_FINALISTS = 8  # the candidates that are regressed in full, for each choice after the first
_CHANCE = 16  # Noise seldom explains more of a variance than this many over the effective draws.


def data_worth(
    draws: Any,
    measure: str | Sequence[str],
    target: str | Sequence[str] | None = None,
    *,
    n: int = 1,
    series: str | Sequence[str] = (),
    cost: Any = 1.0,
    model: pm.Model | None = None,
) -> xr.Dataset:
    """Return the share of a target's variance that each new measurement is expected to remove.

    That share, the measurement's *worth*, is Var(E[target | measurement]) / Var(target). It is
    estimated by regressing the target on the simulated measurement, and judging the regression on
    held-out draws (Strong et al. 2015). No call is made.

    Parameters
    ----------
    draws : InferenceData, DataTree, xarray.Dataset or DataFrame
        Joint draws of the measure and the target: what `forecast` returns, a trace, a dataset with
        the dims `chain` and `draw`, `draw` alone or `sample`, or a row for each draw.
    measure : str or list of str
        The variables that could be measured, with their noise. Each element is a *candidate*. A
        parameter gives the worth of knowing it exactly.
    target : str or list of str, optional
        The variables to learn about, by default the parameters. The worth is the mean of the shares
        of all their numbers, so that units do not matter.
    n : int
        How many candidates to choose.
    series : str or list of str, optional
        Dims along which a candidate is measured whole, such as the times of a logger's record.
    cost : array, dict, Series or DataArray, optional
        Each candidate's cost. Each choice then adds the most worth for its cost. A candidate whose
        cost is infinite is never chosen.
    model : pymc.Model, optional
        Tells which of a trace's variables are the parameters. By default it is the model of the
        enclosing ``with`` block. With neither, all the variables but the measure count.

    Returns
    -------
    xarray.Dataset
        On the measure's dims, or on `candidate` for several measures: ``worth``, and its 95%
        interval ``worth_lower`` and ``worth_upper``, and ``picked``, a candidate's place among the
        best, or 0. On `pick`: ``best``, the labels of the chosen candidates in the order to take
        them; ``cumulative_worth``, the worth of each together with those before it;
        ``cumulative_worth_lower``, ``cumulative_worth_upper`` and ``cumulative_cost``. Candidates
        on a grid also have ``best_x`` for each dim `x`.
    """
    joint = JointDraws(draws, model or pm.Model.get_context(error_if_none=False))
    measures = as_list(measure)
    targets = joint.parameters(measures) if target is None else as_list(target)
    if not measures or not targets:
        raise ValueError("measure and target must each name at least one variable.")
    arrays, *with_error = joint.read([*measures, *targets])
    if len(arrays[0]) < _MIN_DRAWS:
        raise ValueError(
            f"The variables share {len(arrays[0])} draws, and data_worth needs {_MIN_DRAWS}."
        )
    goal = Target.of(arrays[len(measures) :])
    candidates = Candidates.of(arrays[: len(measures)], as_list(series))
    costs = candidates.costs(cost)
    n = count("n", n, most=int(np.isfinite(costs).sum()))
    with sampler_arithmetic():
        alone = [goal.worth_of(each) for each in candidates.draws]
        chosen, together = _greedy(candidates.draws, goal, alone, costs, n)
        cumulative = _intervals(together, len(costs))
        for version in with_error:
            noisy = goal._replace(values=_target_values(version[len(measures) :]))
            measured = Candidates.of(version[: len(measures)], as_list(series)).draws
            sets = accumulate((measured[i] for i in chosen), lambda a, b: np.c_[a, b])
            cumulative = _with_emulators_doubt(cumulative, _intervals([*map(noisy.worth_of, sets)]))
    grid = candidates.grid
    picks = np.arange(1, n + 1)
    ranks = pd.Series(picks, chosen).reindex(range(grid.size), fill_value=0).to_numpy()
    by_candidate = _named("worth", _intervals(alone)) | {"picked": ranks}
    by_pick = candidates.named(chosen) | {"cumulative_cost": costs[chosen].cumsum()}
    by_pick |= _named("cumulative_worth", np.maximum.accumulate(cumulative, axis=1))
    variables = {name: (grid.dims, each.reshape(grid.shape)) for name, each in by_candidate.items()}
    variables |= {name: (("pick",), each) for name, each in by_pick.items()}
    result = xr.Dataset(variables, {**grid.coords, "pick": picks})
    return result.assign_attrs(
        target=listed([*map(str, targets)]), effective_draws=goal.n_effective, interval_level=LEVEL
    )


class Worth(NamedTuple):
    """A `share` of the target's variance, its standard `error`, and what the regression may miss.

    The `shortfall` is the part of the true share that so few draws may have left unlearnt.
    """

    share: float
    error: float
    shortfall: float


class Target(NamedTuple):
    """The target's numbers (n, m), each centred, with variances that add up to 1."""

    values: Array
    n_effective: float

    @classmethod
    def of(cls, arrays: Sequence[xr.DataArray]) -> Self:
        """Return the target, and warn if too few effective draws carry its variance."""
        values = _target_values(arrays)
        names = listed([str(each.name) for each in arrays])
        if not values.size:
            raise ValueError(f"No draw varies {names}, so there is no variance to remove.")
        n_independent = stats.hmean([min(_ess(each), _ess(each**2)) for each in values.T])
        # A heavy tail or a rare event leaves most of the variance to a few of the draws.
        kurtosis = np.sum(np.mean(values**4, axis=0) / values.var(axis=0))
        n_effective = n_independent * min(3 / kurtosis, 1)
        if n_effective < _MIN_EFFECTIVE_DRAWS:
            remedy = "Take more draws or, for a forecast from real runs, raise max_calls."
            if n_effective < n_independent / 2:
                remedy += " A few extreme draws carry its variance: its logarithm may suit better."
            warn(
                f"The variance of {names} rests on {n_effective:.0f} effective draws, and should "
                f"on {_MIN_EFFECTIVE_DRAWS}, so the worths and their order are uncertain. {remedy}"
            )
        return cls(values, n_effective)

    def worth_of(self, measured: Array) -> Worth:
        """Return the worth of the numbers `measured` (n, p), or NaN if there are none."""
        if not measured.size:
            return Worth(np.nan, np.nan, np.nan)
        return self.worth(regress(measured, self.values))

    def worth(self, fit: Fit) -> Worth:
        """Return the held-out R squared of a regression, with its error by the delta method."""
        squares = np.sum(fit.residuals**2, axis=1)
        influence = squares - squares.mean() * np.sum(self.values**2, axis=1)
        error = influence.std() / np.sqrt(_ess(influence))
        # The error vanishes with the share, though a share of z^2 / n cannot be told from none.
        unseen = stats.chi2.ppf(LEVEL, 1) / self.n_effective * squares.mean()
        return Worth(max(1 - squares.mean(), 0), error, unseen + fit.overfit / 2)


def _target_values(arrays: Sequence[xr.DataArray]) -> Array:
    """Return the numbers (n, m) that vary in `arrays`, with equal shares of a variance of 1."""
    values = np.hstack([standardised(a.values.reshape(len(a), -1), a.name) for a in arrays])
    values = values[:, values.any(axis=0)]
    return values / np.sqrt(values.var(axis=0).sum())


def _greedy(
    candidates: list[Array], target: Target, alone: list[Worth], costs: Array, n: int
) -> tuple[list[int], list[Worth]]:
    """Return `n` candidates, each the best beside those before it, and their cumulative worth.

    A candidate that is worthless alone may be the best beside another, so every one is ranked
    afresh for each choice, by a quick regression of what the chosen ones leave unexplained.
    """

    def ranked(gains: dict[int, float], left: float) -> list[int]:
        """Sort by gain for cost, but put last, however cheap, what may be no more than chance."""
        chance = _CHANCE * left / target.n_effective
        keys = {i: (g > chance, g / costs[i] if g > chance else g) for i, g in gains.items()}
        return sorted(keys, key=keys.__getitem__, reverse=True)

    available = np.flatnonzero(np.isfinite(costs)).tolist()
    chosen = ranked({i: alone[i].share for i in available}, 1)[:1]
    together = [alone[chosen[0]]]
    known = candidates[chosen[0]]
    while len(chosen) < n:
        known = summary(known, target.values)[0]
        residuals = regress(known, target.values).residuals
        left = np.sum(residuals**2) / len(residuals)
        finalists = [i for i in available if i not in chosen]
        if len(finalists) > _N_FINALISTS:
            gains = {
                i: left - rough_error(np.c_[known, candidates[i]], residuals) for i in finalists
            }
            finalists = ranked(gains, left)[:_N_FINALISTS]
        worths = {i: target.worth_of(np.c_[known, candidates[i]]) for i in finalists}
        best = ranked({i: worth.share - (1 - left) for i, worth in worths.items()}, left)[0]
        chosen.append(best)
        together.append(max(worths[best], alone[best]))
        known = np.c_[known, candidates[best]]
    return chosen, together


def _with_emulators_doubt(plain: Array, noisy: Array) -> Array:
    """Return the `plain` intervals (3, n), widened to hold those with the emulator's added error.

    An error that is small beside a forecast's spread can be large beside an instrument's noise. If
    the two intervals are far apart, only more runs can tell which is right, and a warning says so.
    """
    gaps = np.maximum(plain[1] - noisy[2], noisy[1] - plain[2])
    if gaps[k := gaps.argmax()] > _MAX_EMULATOR_EFFECT:
        warn(
            "The worth may be wrong, as it rests on details that the forecast has not learnt. That "
            f"of the best {k + 1} is {plain[0, k]:.2f} if its emulator is exact, and "
            f"{noisy[0, k]:.2f} if that errs as its held-out runs suggest. Forecast again with a "
            "larger max_calls."
        )
    return np.array([plain[0], np.minimum(plain[1], noisy[1]), np.maximum(plain[2], noisy[2])])


def _intervals(worths: list[Worth], n_rivals: int = 1) -> Array:
    """Return the shares, and the lower and upper ends of their intervals (3, n).

    The best of `n_rivals` is partly the luckiest, which Bonferroni's correction allows for.
    """
    share, error, shortfall = np.transpose(worths)
    tail = (1 - LEVEL) / 2
    lower = share - stats.norm.isf(tail / n_rivals) * error
    upper = share + stats.norm.isf(tail) * error + shortfall
    return np.clip([share, lower, upper], 0, 1)


def _named(name: str, intervals: Array) -> dict[str, Array]:
    return dict(zip((name, f"{name}_lower", f"{name}_upper"), intervals, strict=True))


def _ess(draws: Array) -> float:
    """Return the effective number of `draws`, which are chain after chain, for their mean."""
    return float(np.fmin(az.ess(draws[None], method="mean"), len(draws)))
