"""The worth of new measurements, and the Sobol indices of groups."""

from time import process_time

import numpy as np

from pymc_gphmc import GPHMC, data_worth, explore, forecast, sensitivity
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems.designs import FieldAndTwo, LinearGaussian, ZonedAquifer, dataset
from tests.support import sample

N_MODELS, N_TRUTHS = 30, 20

LINEAR = f"""Each seed has {N_MODELS} random linear Gaussian models, with 20 candidates and 4,000
draws, which are independent or have an autocorrelation. Three candidates are picked. Covered is the
share of the exact worths inside their 95% intervals."""
MANY = """Among 500 candidates and 4,000 draws, the square of one is the target, and the others are
noise. The time is that of three picks among 500 linear candidates."""
AQUIFER = """An aquifer of ten parameters is fitted to four boreholes. Each truth is a draw from
that posterior. A new well is read, with noise, and GPHMC fits the model again. The figures are the
share of the drawdown's variance that is removed, as the mean over the truths."""
GROUPS = """A correlated field and two scalars are the inputs of ten outputs, whose first-order and
total indices have a closed form. After explore, sensitivity makes 300 calls."""


def run(options):
    paragraph(LINEAR)
    table("Autocorrelation", "Of", "RMS error", "Largest error", "Within 0.03", "Covered")
    for rho in 0.0, 0.8:
        rngs = [
            rng for seed in options.seeds for rng in np.random.default_rng(seed).spawn(N_MODELS)
        ]
        results = [linear(rng, rho) for rng in rngs]
        for name in results[0]:
            errors, covered = np.hstack([each[name] for each in results])
            rms = np.sqrt(np.mean(errors**2))
            row(rho, name, rms, errors.max(), np.mean(errors < 0.03), covered.mean())
    paragraph(MANY)
    table("Seed", "Worth of the root", "Largest worth of noise", "Seconds")
    for seed in options.seeds:
        row(str(seed), *many(np.random.default_rng(seed)))
    paragraph(GROUPS)
    table("Cells", "Seed", "Calls", "Largest error", "Covered")
    for side in 6, 10:
        for seed in options.seeds:
            row(side**2, str(seed), *grouped(side, seed))
    paragraph(AQUIFER)
    table("Seed", "Well", "Promised", "Removed", "Standard error")
    for seed in options.seeds:
        for cells in refitted(seed, options.runs or N_TRUTHS):
            row(str(seed), *cells)


def compared(result, name, exact):
    """The errors of a result's variable, and whether its intervals cover the exact values."""
    is_covered = (result[f"{name}_lower"] <= exact) & (exact <= result[f"{name}_upper"])
    return np.array([abs(result[name] - exact), is_covered]).reshape(2, -1)


def linear(rng, rho):
    case = LinearGaussian(rng, 20, rho=rho)
    result = data_worth(case.draws, "reading", "target", n=3)
    exact = {"worth": case.worths, "cumulative_worth": case.cumulative(result["best"].values)}
    return {name: compared(result, name, values) for name, values in exact.items()}


def many(rng):
    readings = rng.normal(size=(4000, 500))
    draws = dataset(reading=readings, target=readings[:, 0] ** 2)
    root, *noise = data_worth(draws, "reading", "target")["worth"].values
    draws = LinearGaussian(rng, 500).draws
    began = process_time()
    data_worth(draws, "reading", "target", n=3)
    return root, max(noise), process_time() - began


def grouped(side, seed):
    case = FieldAndTwo(np.random.default_rng(seed), side)
    surrogate = explore(case.model(), rng=seed, progressbar=False)
    indices = sensitivity(surrogate, max_calls=300, random_seed=seed)
    errors, covered = np.hstack(
        [compared(indices, k, getattr(case, k)) for k in ("first", "total")]
    )
    return surrogate.n_calls, errors.max(), covered.mean()


def refitted(seed, n_truths):
    """For the best well and the median one, the share that was promised and that was removed."""
    rng = np.random.default_rng(seed)
    aquifer = ZonedAquifer()

    def read(cells, log_t, recharge):
        return rng.normal(aquifer.solve(log_t, recharge)[0][cells], aquifer.NOISE)

    def fit(cells, readings, n_draws):
        with aquifer.model(cells, readings):
            step = GPHMC(rng=rng, progressbar=False)
            return sample(step, n_draws, chains=2, random_seed=rng)

    old = read(aquifer.BOREHOLES, rng.normal(0, 0.4, 9), 0.05)
    trace = fit(aquifer.BOREHOLES, old, 2000)
    names = ["reading", "drawdown"]
    draws = forecast(trace, aquifer.model(aquifer.CANDIDATES), var_names=names, random_seed=seed)
    worth = data_worth(draws, *names)["worth"].to_series().sort_values()
    posterior = {k: np.concatenate(v.values) for k, v in trace.posterior.data_vars.items()}
    truths = rng.choice(len(posterior["recharge"]), n_truths, replace=False)
    for title, cell in ("best", worth.index[-1]), ("median", worth.index[len(worth) // 2]):
        left = []
        for truth in truths:
            new = read(cell, posterior["log_t"][truth], posterior["recharge"][truth])
            refit = fit(np.r_[aquifer.BOREHOLES, cell], np.r_[old, new], 300)
            left.append(refit.posterior["drawdown"].values.var() / posterior["drawdown"].var())
        yield title, worth[cell], 1 - np.mean(left), np.std(left, ddof=1) / np.sqrt(n_truths)
