"""The approximate methods: our audited mode, PyVBMC and GPry."""

from functools import cache
from typing import NamedTuple

import numpy as np

from pymc_gphmc import explore
from tests.benchmarks.meter import metered
from tests.benchmarks.scoring import distance
from tests.benchmarks.unconstrained import unconstrained

N_DRAWS = 10_000

LADDERS = {"simulator": (8, 12, 20, 32, 50), "loglik": (8, 12, 20, 32, 50, 85, 150)}
"""Budgets, in units of D + 2 calls. PyVBMC's default is 50."""

BUDGETS = """GPHMC starts from the prior, in a separate run for each budget: 8, 12, 20, 32 and 50
times D + 2 calls, and as a log-likelihood also 85 and 150 times. A fifth of each budget goes to the
audit, but at least 20 calls and at most 100."""

EQUAL_HELP = """With equal help, GPHMC makes one search (`starts=1`), from the reference draw at
which PyVBMC starts (`initvals`)."""

PEER_SETTINGS = """The peers see the log posterior in unconstrained coordinates, have their default
options, and stop when they see fit. They are helped by reference draws: PyVBMC starts at one, with
plausible bounds at the mean +- 3 standard deviations; GPry has those as its reference bounds, in a
prior box of +- 8. GPry's draws are resampled from its own final nested sample."""


class Audited(NamedTuple):
    calls: int
    seconds: float
    distance: float
    passed: bool
    passed_in_full: bool


@cache
def audited(problem, form, rung, seed, is_helped=False):
    """One run within `rung` (D + 2) calls. A second audit, of the default size, is not billed."""
    budget = rung * (problem.dimension + 2)
    audit = min(max(budget // 5, 20), 100)
    hints = equal_help(problem, seed) if is_helped else {}
    with problem.model(form), metered() as usage:
        surrogate = explore(max_calls=budget - audit, rng=seed, progressbar=False, **hints)
        posterior = surrogate.sample(N_DRAWS // 4, audit=audit, random_seed=seed).posterior
    in_full = posterior if audit == 100 else surrogate.sample(1, random_seed=seed).posterior
    reached = distance(posterior["judged"].values.reshape(N_DRAWS, -1), problem.reference.draws)
    verdicts = (bool(trace.attrs["audit_passed"]) for trace in (posterior, in_full))
    return Audited(usage.calls, usage.seconds, reached, *verdicts)


def equal_help(problem, seed):
    """The arguments of `explore` that tell it where `pyvbmc` starts."""
    [start] = unconstrained(problem).initvals(1, np.random.default_rng(seed))
    return {"initvals": start, "starts": 1}


def pyvbmc(problem, seed):
    """Its seconds, and (calls, distance) after each iteration and for the final answer."""
    from pyvbmc import VBMC

    density = unconstrained(problem)
    (low, high), [start] = _box(density, 3).T, density.starts(1, np.random.default_rng(seed))
    with metered() as usage:
        options = {"display": "off", "show_tips": False}
        method = VBMC(density.logp, start, None, None, low, high, options=options, seed=seed)
        final, _ = method.optimize()
    history = method.iteration_history
    stages = [*[*zip(history["func_count"], history["vp"], strict=True)][:-1], (usage.calls, final)]
    return usage.seconds, [
        (calls, distance(density.judged(stage.sample(N_DRAWS)[0]), problem.reference.draws))
        for calls, stage in stages
    ]


def gpry(problem, seed):
    """Its seconds, and (calls, distance) for the final answer."""
    from gpry import Runner

    density = unconstrained(problem)
    with metered() as usage:
        runner = Runner(
            density.logp,
            bounds=_box(density, 8),
            ref_bounds=_box(density, 3),
            seed=seed,
            verbose=0,
        )
        runner.run()
        nested = runner.last_mc_samples() or runner.generate_mc_sample()
    weights = None if nested["w"] is None else nested["w"] / nested["w"].sum()
    draws = density.judged(np.random.default_rng(seed).choice(nested["X"], N_DRAWS, p=weights))
    return usage.seconds, [(usage.calls, distance(draws, problem.reference.draws))]


def _box(density, half_width):
    """Bounds (D, 2) at so many standard deviations from the posterior's mean."""
    mean, sd = density.hints.mean(axis=0), density.hints.std(axis=0)
    return np.column_stack([mean - half_width * sd, mean + half_width * sd])


PEERS = {"pyvbmc": pyvbmc, "gpry": gpry}
