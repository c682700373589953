"""Sobol indices over the prior."""

from functools import partial

import numpy as np
import pymc as pm
from scipy import stats

from pymc_gphmc import blackbox, explore, sensitivity
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems.studies import STUDIES
from tests.benchmarks.running import Runs

N_POINTS = 1024
AGREEMENT = 0.03
PLANS = {"60 + 140": (60, 140), "default + 0": (None, 0)}

METHOD = f"""The calls are those of explore, and then those of sensitivity. Total indices are
compared with scipy.stats.sobol_indices on the simulator itself, twice from {10 * N_POINTS:,} calls,
and for the function of Ishigami and Homma (1990) with their closed form. An output has no reference
if the two differ by over {AGREEMENT}. Its error is that of its worst input. The targets from 200
calls are 0.04, and 0.05 for Ishigami's. Covered is the share of the true indices inside their
95% intervals, and width is the median over an output's inputs. Each figure is over all the
seeds' outputs."""


def run(options):
    paragraph(METHOD)
    table(
        "Study",
        "Calls",
        "Outputs",
        "No reference",
        "Withheld",
        "Median error",
        "Largest error",
        "Covered",
        "Median width",
    )
    cases = {"ishigami": (ishigami_model, ISHIGAMI_TOTALS)}
    for title, study in STUDIES.items():
        cases[title] = lambda seed, study=study: study.model(study.case(seed)[0]), totals(study)
    for title, case in cases.items():
        for name, plan in PLANS.items():
            runs = Runs(partial(measure, *case, *plan), options.seeds)
            errors, covered, widths, is_withheld = map(np.concatenate, zip(*runs, strict=True))
            n_unknown = len(runs) * np.isnan(case[1]).any(axis=1).sum()
            is_given = np.isfinite(errors)
            figures = np.nanmedian(errors), np.nanmax(errors), covered[is_given].mean()
            row(
                title,
                name,
                len(errors),
                n_unknown,
                is_withheld.sum(),
                *figures,
                np.nanmedian(widths),
            )


def measure(build, true, n_exploring, n_more, seed):
    """For each output its error, its intervals' coverage and width, and whether it is withheld."""
    surrogate = explore(build(seed), max_calls=n_exploring, rng=seed, progressbar=False)
    indices = sensitivity(surrogate, max_calls=n_more, random_seed=seed)
    is_covered = (indices["total_lower"] <= true) & (true <= indices["total_upper"])
    errors = np.abs(indices["total"].values - true).max(axis=1)
    widths = (indices["total_upper"] - indices["total_lower"]).median("input").values
    return errors, is_covered.mean("input").values, widths, np.isnan(widths)


def totals(study):
    """The simulator's own indices (m, d), with the inputs in alphabetical order."""
    first, second = (
        stats.sobol_indices(
            func=lambda x: study.outputs(x.T, study.conditions[0]).T,
            n=N_POINTS,
            dists=[stats.lognorm(study.prior_sd)] * len(study.inputs),
            rng=rng,
        ).total_order[:, np.argsort(study.inputs)]
        for rng in np.random.default_rng(0).spawn(2)
    )
    return np.where(np.abs(first - second) < AGREEMENT, (first + second) / 2, np.nan)


def ishigami(x):
    return np.sin(x[:1]) * (1 + 0.1 * x[2] ** 4) + 7 * np.sin(x[1]) ** 2


def ishigami_model(seed):
    with pm.Model() as model:
        result = blackbox(ishigami, 1)(pm.Uniform("x", -np.pi, np.pi, shape=3))
        pm.Normal("y", result, 2.0, observed=np.random.default_rng(seed).normal(3.5, 2, 1))
    return model


_FIRST, _SECOND, _BOTH = (1 + np.pi**4 / 50) ** 2 / 2, 49 / 8, 0.08 * np.pi**8 / 225
ISHIGAMI_TOTALS = np.array([[_FIRST + _BOTH, _SECOND, _BOTH]]) / (_FIRST + _SECOND + _BOTH)
