"""What each of the walkers' two moves is worth."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

from pymc_gphmc import GPHMC, explore
from pymc_gphmc.mcmc.kernel import Kernel
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.meter import metered
from tests.benchmarks.problems import Skewed
from tests.benchmarks.problems.awkward import Funnel, Ridge
from tests.benchmarks.running import Runs
from tests.benchmarks.samplers import sample
from tests.benchmarks.scoring import RIGHT, score

PROBLEMS = {"funnel": Funnel, "ridge": Ridge, "skewed": partial(Skewed, 50)}

METHOD = """GPHMC with its defaults, in the simulator form, on posteriors that a mixture fits badly:
a centred hierarchical model, a thin helix, and 50 inputs. Each seed explores once, and each variant
makes 4 x 1,000 draws from that surrogate and is charged for its calls. A move is removed before the
kernel tunes itself, so the other may make up for it. Seconds are those of the sampling alone."""


def crippled(change):
    """The kernel is changed before it tunes itself."""
    tuned = Kernel.tuned
    return patch.object(Kernel, "tuned", lambda kernel, *args: tuned(change(kernel), *args))


def without_hmc(kernel):
    return replace(kernel, dynamics=[each._replace(step_size=1e-9) for each in kernel.dynamics])


VARIANTS = {
    "both": nullcontext,
    "HMC alone": partial(crippled, partial(replace, proposal=None)),
    "resampling alone": partial(crippled, without_hmc),
}


def run(options):
    paragraph(METHOD, RIGHT)
    table("Problem", "D", "Moves", "Right", "Calls", "ESS", "ESS/call", "Seconds")
    for title, build in PROBLEMS.items():
        problem = build()
        for name, variant in VARIANTS.items():
            runs = Runs(partial(measure, problem, variant), options.seeds)
            row(title, problem.dimension, name, *figures(runs))
        explored.cache_clear()


@cache
def explored(problem, seed):
    """The model, its surrogate, and the calls that this took."""
    with problem.model("simulator") as model, metered() as usage:
        surrogate = explore(rng=seed, progressbar=False)
    return model, surrogate, usage.calls


def measure(problem, variant, seed):
    model, surrogate, calls = explored(problem, seed)
    with model, variant(), metered() as usage:
        step = GPHMC(surrogate=surrogate, rng=seed, progressbar=False)
        draws = sample(seed, draws=1000, step=step)
    return score(draws, problem.reference.draws, replace(usage, calls=usage.calls + calls))


def figures(runs):
    return (
        runs.tally(lambda each: each.is_right),
        runs.median(lambda each: each.calls),
        runs.median(lambda each: each.ess),
        runs.median(lambda each: each.ess_per_call),
        runs.median(lambda each: each.seconds),
    )
