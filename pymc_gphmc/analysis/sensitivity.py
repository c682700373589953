"""Find which inputs the outputs depend on, and which parameters the data have informed."""

from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gphmc.analysis.sensitivity_groups import Groups, grouped
from pymc_gphmc.analysis.sobol import LEVEL, sobol
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.arguments import count, independent_rng
from pymc_gphmc.common.messages import listed, warn
from pymc_gphmc.common.types import Array, Seed
from pymc_gphmc.emulator.global_emulator import MAX_RUNS, GlobalEmulator, is_constant
from pymc_gphmc.emulator.space_filling import Levels, nearest, space_filling
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.levels import categorical_variables, nominal_inputs
from pymc_gphmc.model.priors import dependent_groups, is_accepted, parameters, strict_prior_draws
from pymc_gphmc.posterior.draws import surrogate_draws
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.runs.names import labels
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.search.screening import prior_coverage
from pymc_gphmc.state.prior import Prior, is_allowed

_N_DRAWS = 8192
_INDICES = [f"{order}{end}" for order in ("first", "total") for end in ("", "_lower", "_upper")]
_MIN_KEPT = 1 / 16  # the share of the draws that the constraints, and the Potentials, must allow
_MAX_INPUTS = 1000
_MAX_INDICES = 50_000  # pairs of a group and an output
_MIN_COVERAGE = 20  # the size of a sample from the prior that the runs must be as dense as
_MIN_R2 = 0.8  # the held-out R squared below which an output's indices are withheld
_MAX_FAILURE_SHARE = 0.1  # the share of the prior over which the simulator may fail


def sensitivity(
    surrogate: Surrogate,
    *,
    groups: Groups | None = None,
    trace: Any = None,
    max_calls: int = 0,
    random_seed: Seed = None,
) -> xr.Dataset:
    """Return the outputs' Sobol indices over the prior, and each parameter's contraction.

    A Sobol index is the share of an output's variance that is due to an input, or to a group of
    inputs. Inputs that depend on each other under the prior always form a group. The contraction
    says how much the data have narrowed a parameter.

    The indices are computed on an emulator that is fitted to the runs. An index is NaN if the runs
    cannot support it or if there are over 64 groups, and a warning says why. The contraction needs
    no emulator.

    Parameters
    ----------
    surrogate : Surrogate
    groups : str, list or dict, optional
        Names of variables, each of whose inputs are to have one index together. A list of names
        within the list forms one group, and a dict gives each group a label of your own. A name can
        be that of a variable in the model, of an argument of the simulator or of one input.
    trace : InferenceData or DataTree, optional
        Draws from the posterior, for the contraction. By default they are the surrogate's own or,
        for a campaign whose members have converged, theirs.
    max_calls : int
        How many more calls to spread over the prior, in one round. The surrogate keeps them.
    random_seed : int or numpy.random.Generator, optional
        The default is a fixed seed.

    Returns
    -------
    xarray.Dataset
        On the dims `output` and `input`, where a group counts as one input: ``first``, the share of
        an output's variance that an input explains alone; ``total``, the share in which it has any
        part; their 95% intervals, ``first_lower``, ``first_upper``, ``total_lower`` and
        ``total_upper``; and ``withheld``, the reason for a NaN. On `output`: ``r2``, the emulator's
        held-out R squared. On `parameter`: ``contraction``, one minus the ratio of the posterior
        variance to the prior variance, on the scale of the prior's quantiles. On `member`, which
        has the label of every single input: ``group``, its label along `input`.
    """
    if not isinstance(surrogate, Surrogate):
        raise TypeError(
            "sensitivity needs a Surrogate, such as step.surrogate or campaign.surrogate(), not "
            f"{type(surrogate).__name__}."
        )
    max_calls = count("max_calls", max_calls or 0, least=0, most=MAX_RUNS)
    rng = independent_rng(random_seed)
    factorisation = surrogate.true_density.factorisation
    n_inputs = factorisation.simulator.n_inputs
    can_emulate = 0 < n_inputs <= _MAX_INPUTS
    n_draws = _N_DRAWS if can_emulate else _N_DRAWS // 2
    draws, is_kept = _prior_draws(factorisation, n_draws, rng)
    prior = Prior(factorisation, draws[is_kept])
    at_prior, parameter_labels, variables = parameters(factorisation, prior.draws)
    is_category = np.isin(variables, categorical_variables(factorisation.model))
    numbers = np.arange(n_inputs)
    if can_emulate:
        others = np.r_[draws[~is_kept], prior.draws[::-1]]
        numbers = dependent_groups(factorisation, prior.draws, others)
    numbers, members = grouped(prior, numbers, groups or ())
    n_groups = len(set(numbers))
    n_outputs = surrogate.exploration.n_outputs
    rows = is_accepted(factorisation, prior.draws, deepcopy(rng))
    reason = ""
    if not can_emulate or n_groups > MAX_DENSE or n_groups * n_outputs > _MAX_INDICES:
        reason = (
            f"They allow {_MAX_INPUTS:,} inputs, {MAX_DENSE} groups and {_MAX_INDICES:,} pairs of "
            f"a group and an output. The simulator has {n_inputs:,} inputs in {n_groups:,} "
            f"groups, and {n_outputs:,} outputs. groups= makes fewer groups."
        )
    elif rows.mean() < _MIN_KEPT:
        reason = (
            f"The model's Potentials accept only {rows.sum()} of {len(rows)} draws from the prior. "
            "Build them into the priors."
        )
    if reason:
        warn(f"All the Sobol indices are withheld, which leaves the contraction. {reason}")
        unknown = np.broadcast_to(np.nan, (len(_INDICES), n_outputs, n_groups))
        reasons = np.full(n_outputs, reason, object)
        result = _dataset(factorisation, unknown, reasons, np.full(n_outputs, np.nan))
    else:
        prior = Prior(factorisation, prior.draws[rows])
        result = _indices(surrogate, prior, numbers, at_prior[rows][:, is_category], max_calls, rng)
    at_posterior = parameters(factorisation, _posterior_draws(surrogate, trace, n_draws, rng))[0]
    contraction = [*map(_contraction, at_prior.T, at_posterior.T, is_category)]
    result = result.assign(contraction=("parameter", contraction), group=("member", [*members]))
    return result.assign_coords(
        input=[*pd.unique(members)],
        member=factorisation.simulator.names.input_labels,
        parameter=parameter_labels,
    )


def _indices(
    surrogate: Surrogate,
    prior: Prior,
    groups: Array,
    categories: Array,
    max_calls: int,
    rng: np.random.Generator,
) -> xr.Dataset:
    """Return the Sobol indices of the `groups` (d,) of inputs, over the prior's draws."""
    levels = Levels.of(prior.inputs, nominal_inputs(prior.inputs, categories))
    if max_calls:
        n_calls = max_calls - (0 if surrogate.is_verified else surrogate.verify())
        rows = space_filling(prior.inputs, _informative_runs(surrogate).inputs, n_calls, levels)
        surrogate.call(Batch(prior.draws[rows], "sensitivity"), f"sensitivity {rows.tolist()}")
    runs = _informative_runs(surrogate)
    good = Runs(run for run in runs if not run.failure)
    shares = 1 / np.bincount(groups)[groups]
    emulator = GlobalEmulator.fit(good, levels, MAX_RUNS // 2 + max_calls // 2, shares)
    some = prior.inputs[: _N_DRAWS // 4]
    with np.errstate(all="ignore"):
        unexplained = emulator.error(some) ** 2 / emulator.mean(some).var(axis=0)
    unexplained[is_constant(good.outputs)] = np.nan
    reasons = _reasons_to_withhold(prior, runs, levels, unexplained)
    indices = np.concatenate(sobol(emulator, prior.inputs, groups, unexplained, rng))
    indices[:, reasons != ""] = np.nan
    result = _dataset(prior.factorisation, indices, reasons, 1 - unexplained)
    for reason in filter(None, np.unique(reasons)):
        withheld = [*result["output"].values[reasons == reason]]
        warn(f"The indices of {listed(withheld)} are withheld. {reason}")
    return result


def _dataset(factorisation: Factorisation, indices: Array, reasons: Array, r2: Array) -> xr.Dataset:
    """Return the `indices` (6, m, g), in the order of `_INDICES`, with each output's label."""
    dims = "output", "input"
    named = {name: (dims, each) for name, each in zip(_INDICES, indices, strict=True)}
    withheld = np.broadcast_to(reasons[:, None], indices[0].shape)
    others = {"withheld": (dims, withheld), "r2": ("output", r2)}
    names = factorisation.simulator.names
    shapes = factorisation.output_shapes or ()
    outputs = names.output_labels(shapes) or labels(names.results, shapes)
    return xr.Dataset(named | others, {"output": outputs}, {"interval_level": LEVEL})


def _posterior_draws(surrogate: Surrogate, trace: Any, n: int, rng: np.random.Generator) -> Array:
    """Return positions from the `trace`, or a campaign's converged members, or else from q."""
    exploration = surrogate.exploration
    if trace is not None:
        return exploration.factorisation.positions_in(trace, exploration.q.walkers(n, rng), rng)
    if surrogate.real_draws is not None:
        return surrogate.real_draws
    if exploration.is_poor:
        warn(
            "The contraction is approximate, as it comes from a poor surrogate. Pass trace= with "
            "exact draws, or go on with the campaign until it is done."
        )
    return surrogate_draws(exploration.q, n, rng).position


def _informative_runs(surrogate: Surrogate) -> Runs:
    """Return the real runs, without the lost calls, which say nothing about their inputs."""
    return Runs(
        run for run in surrogate.exploration.evaluations.real.runs if not run.has_failed_elsewhere
    )


def _prior_draws(
    factorisation: Factorisation, n: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return `n` positions from the prior, and a mask of those that satisfy the constraints."""
    draws = strict_prior_draws(factorisation, n, rng)
    is_drawn = np.isfinite(draws).sum(axis=0) > 0
    layout = factorisation.layout
    if names := [
        name for name in factorisation.read_variables if not is_drawn[layout.mask([name])].all()
    ]:
        raise ValueError(
            f"Sobol indices are over the prior, and that of {', '.join(names)} cannot be drawn "
            "from: it is flat, has no `random`, or depends on the simulator. Give a proper one."
        )
    draws = np.where(is_drawn, draws, factorisation.initial)
    is_kept = is_allowed(factorisation, draws)
    if is_kept.mean() < _MIN_KEPT:
        raise ValueError(
            f"The model's constraints allow only {is_kept.sum()} of {n} draws from the "
            "prior, too few for Sobol indices. Build the constraints into the priors."
        )
    return draws, is_kept


def _reasons_to_withhold(prior: Prior, runs: Runs, levels: Levels, unexplained: Array) -> Array:
    """Return the reason (m,) for withholding each output's indices, or "" where there is none."""
    unknown = np.full(len(unexplained), np.nan)
    outputs = np.array([unknown if run.failure else run.outputs for run in runs])
    weights = np.bincount(nearest(prior.inputs, runs.inputs, levels), minlength=len(runs))
    failures = weights @ ~np.isfinite(outputs) / weights.sum()
    good = runs.inputs[np.isfinite(outputs).any(axis=1)]
    untried = levels.untried(good, prior.factorisation.simulator.names.input_labels)
    more = "Allow more with max_calls."
    causes = {
        f"Too few of the runs are spread over the prior. {more}": (
            np.median(prior_coverage(prior, runs.inputs)) < _MIN_COVERAGE
        ),
        f"The simulator fails over more than {_MAX_FAILURE_SHARE:.0%} of the prior. Narrow it.": (
            failures > _MAX_FAILURE_SHARE
        ),
        f"No good run has {listed(untried)}. {more}": bool(untried),
        "The output is the same in every run, but for rounding.": is_constant(outputs),
        f"The runs leave the held-out R squared under {_MIN_R2}. {more}": (
            ~(unexplained < 1 - _MIN_R2)
        ),
    }
    return np.select([*causes.values()], [*causes], "").astype(object)


def _contraction(prior: Array, posterior: Array, is_category: bool) -> float:
    """Return one minus the ratio of posterior to prior variance, on the prior's quantile scale.

    Categories have no quantiles, so their indicators' variances are summed (Gini's impurity).
    """
    if not np.ptp(prior) > 0:  # The parameter could not be drawn from its prior.
        return np.nan
    ordered = np.sort(prior)

    def variance(draws: Array) -> float:
        if is_category:
            return 1 - np.sum((np.unique(draws, return_counts=True)[1] / len(draws)) ** 2)
        return np.var(ordered.searchsorted(draws, "left") + ordered.searchsorted(draws, "right"))

    return 1 - variance(posterior) / variance(prior)
