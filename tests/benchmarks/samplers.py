"""The exact samplers. Each maps (problem, form, seed) to its draws and to what they cost."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pymc as pm

from pymc_gphmc import GPHMC, HMC, MetropolisHastings, report
from tests.benchmarks.meter import metered
from tests.benchmarks.problems import FORMS
from tests.benchmarks.scoring import score
from tests.benchmarks.unconstrained import unconstrained

CHAINS = 4

SETTINGS = """GPHMC has its defaults and starts from the prior: 4 x 1,000 draws, with search and
exploration counted. Every peer starts, free of charge, at draws from the reference. NUTS (with a
diagonal or a dense metric), nutpie (low-rank) and HMC (dense) make 4 x (1,000 + 1,000) iterations,
and a value with its gradient is one call. MetropolisHastings and DEMetropolisZ make
4 x (5,000 + 15,000); the latter asks again for the current point's density, and is not charged for
that. emcee makes 4,000 steps with 4 D walkers, and at least 32, of which the first 200 are
dropped; its walkers are scored as chains."""


def sample_trace(seed, **options):
    """The trace from `pm.sample`, on one core."""
    quiet = {"progressbar": False, "compute_convergence_checks": False}
    return pm.sample(chains=CHAINS, cores=1, random_seed=seed, **quiet, **options)


def sample(seed, **options):
    """The judged draws (chain, draw, quantity)."""
    return sample_trace(seed, **options).posterior["judged"].values


def gphmc(problem, form, seed, draws=1000, **options):
    with problem.model(form), metered() as usage:
        step = GPHMC(rng=seed, progressbar=False, **options)
        return sample(seed, draws=draws, step=step), usage


def gphmc_with_verdict(model, seed, draws=1000):
    """A default run's draws, their cost, and whether its report is ok, which is not timed."""
    with model, metered() as usage:
        step = GPHMC(rng=seed, progressbar=False)
        trace = sample_trace(seed, draws=draws, step=step)
    return trace.posterior["judged"].values, usage, report(trace, step.surrogate).ok


def reported_gphmc(problem, form, seed):
    return gphmc_with_verdict(problem.model(form), seed)


def pymc_peer(problem, form, seed, *, step=None, memory=0, **options):
    initvals = unconstrained(problem).initvals(CHAINS, np.random.default_rng(seed))
    if options.get("nuts_sampler") == "nutpie":
        initvals = initvals[0]  # It takes one point, and jitters it for each chain.
    with problem.model(form, memory=memory), metered() as usage:
        return sample(seed, initvals=initvals, step=step and step(), **options), usage


def ensemble(problem, form, seed):
    import emcee

    density, n_walkers = unconstrained(problem), max(32, 4 * problem.dimension)
    start = emcee.State(
        density.starts(n_walkers, np.random.default_rng(seed)),
        random_state=np.random.RandomState(seed).get_state(),
    )
    with metered() as usage:
        sampler = emcee.EnsembleSampler(n_walkers, problem.dimension, density.logp)
        sampler.run_mcmc(start, 4000)
    return density.judged(sampler.get_chain(discard=200).swapaxes(0, 1)), usage


class Sampler(NamedTuple):
    run: Callable
    forms: tuple[str, ...]
    package: str = "pymc"

    @property
    def is_installed(self):
        return find_spec(self.package) is not None


_walk = partial(pymc_peer, tune=5000, draws=15_000)
_nuts = partial(pymc_peer, nuts_sampler="pymc")
_nutpie = partial(pymc_peer, nuts_sampler="nutpie", nuts={"adaptation": "low_rank"})

SAMPLERS = {
    "gphmc": Sampler(reported_gphmc, FORMS),
    "metropolis": Sampler(partial(_walk, step=MetropolisHastings), ("loglik",)),
    "demetropolisz": Sampler(partial(_walk, step=pm.DEMetropolisZ, memory=4), ("loglik",)),
    "emcee": Sampler(ensemble, ("loglik",), "emcee"),
    "hmc": Sampler(partial(pymc_peer, step=partial(HMC, metric="dense")), ("gradient",)),
    "nuts": Sampler(partial(_nuts, init="adapt_diag"), ("gradient",)),
    "nuts_dense": Sampler(partial(_nuts, init="adapt_full"), ("gradient",)),
    "nutpie": Sampler(_nutpie, ("gradient",), "nutpie"),
}


@cache
def scored(name, problem, form, seed):
    """One run's `Score`. Suites that need the same run share it."""
    draws, usage, *verdict = SAMPLERS[name].run(problem, form, seed)
    return score(draws, problem.reference.draws, usage, *verdict)
