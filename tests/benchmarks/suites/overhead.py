"""The sampler's own cost."""

import timeit
from functools import partial

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

from pymc_gphmc import GradientGPR
from tests.benchmarks import footprint
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems import PROBLEMS
from tests.benchmarks.running import Runs
from tests.benchmarks.samplers import scored

WHOLE_RUNS = """Wall seconds on one core for a default GPHMC run, exploration and compilation
included, against DEMetropolisZ's 4 x 20,000 iterations on the same nearly free model. The target
is a ratio of at most 1 up to 10 parameters, and 2 beyond."""

PREDICTOR = """One point, from 500 training points in 10 dimensions: scikit-learn's `predict` for
the mean, against our predictor for the mean and its gradient.
Chains ask for 32 points or more at a time, which shares out Python's cost of a call."""

MORE_DRAWS = """Ten times the draws of the gaussian simulator should take at most ten times as long,
and no more memory than the trace needs."""


def run(options):
    whole_runs(options)
    predictor(options)
    more_draws(options)


def whole_runs(options):
    def seconds(name, problem, form):
        runs = Runs(partial(scored, name, problem, form), options.seeds)
        return runs.median(lambda each: each.seconds)

    paragraph(WHOLE_RUNS)
    table("Problem", "D", "Form", "GPHMC (s)", "DEMetropolisZ (s)", "Ratio")
    for title, problem in options.problems.items():
        theirs = seconds("demetropolisz", problem, "loglik")
        for form in options.forms:
            ours = seconds("gphmc", problem, form)
            row(title, problem.dimension, form, ours, theirs, ours / theirs)


def predictor(options):
    paragraph(PREDICTOR)
    table("scikit-learn (µs)", "Ours (µs)", "Ratio", "A point among 32 (µs)", "Same mean")
    runs = Runs(race_predictors, options.seeds)
    row(
        runs.median(lambda each: each["stock"]),
        runs.median(lambda each: each["single"]),
        runs.median(lambda each: each["stock"] / each["single"]),
        runs.median(lambda each: each["batched"]),
        runs.tally(lambda each: each["agree"]),
    )


def race_predictors(seed):
    rng, kernel = np.random.default_rng(seed), ConstantKernel() * RBF(np.full(10, 3.0))
    X, point, cotangent = rng.normal(size=(500, 10)), rng.normal(size=(1, 10)), np.ones((1, 1))
    y, fixed = np.sin(X).sum(axis=1), {"alpha": 1e-6, "optimizer": None}
    stock = partial(GaussianProcessRegressor(kernel, **fixed).fit(X, y).predict, point)
    ours = GradientGPR(kernel, trend=None, **fixed).fit(X, y).predictor()
    single = partial(ours.mean_and_gradient, point, cotangent)
    batched = partial(ours.mean_and_gradient, rng.normal(size=(32, 10)), np.ones((32, 1)))
    return {
        "agree": np.allclose(single()[0], stock()),
        "stock": microseconds(stock),
        "single": microseconds(single),
        "batched": microseconds(batched) / 32,
    }


def microseconds(function, number=200):
    return 1e6 * min(timeit.repeat(function, number=number, repeat=7)) / number


def more_draws(options):
    paragraph(MORE_DRAWS, footprint.METHOD)
    table("Draws", *footprint.COLUMNS)
    problem = PROBLEMS["gaussian"]()
    measure = partial(footprint.measure, problem, "simulator", time_limit=options.time_limit)
    for draws in (1000, 10_000):
        runs = Runs(partial(measure, draws=draws), options.seeds)
        row(f"4 x {draws:,}", *footprint.figures(runs))
