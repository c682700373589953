"""An SIR epidemic model, solved by SciPy, fitted to the 1978 boarding-school influenza outbreak.

Run it with ``python -m pymc_gphmc.demo``. The counts are from "Influenza in a boarding school",
British Medical Journal, 4 March 1978.
"""

import arviz as az
import numpy as np
import pymc as pm
from scipy.integrate import odeint

from pymc_gphmc import GPHMC, blackbox
from pymc_gphmc.common.types import Array

BOYS = 763
IN_BED = [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]  # on days 1 to 14


def infected(beta: Array, gamma: Array) -> Array:
    """How many boys are infected on days 1 to 14, if one is on day 0."""

    def rates(state: Array, day: float) -> list[Array]:
        susceptible, ill = state
        infections = beta * susceptible * ill / BOYS
        return [-infections, infections - gamma * ill]

    return odeint(rates, [BOYS - 1, 1], np.arange(15))[1:, 1]


def influenza_model() -> pm.Model:
    with pm.Model() as model:
        beta = pm.TruncatedNormal("beta", 2, 1, lower=0)
        gamma = pm.TruncatedNormal("gamma", 0.4, 0.5, lower=0)
        inverse_alpha = pm.Exponential("inverse_alpha", 5)
        expected = blackbox(infected, shape=(14,))(beta, gamma)
        pm.NegativeBinomial("in_bed", mu=expected, alpha=1 / inverse_alpha, observed=IN_BED)
    return model


def main() -> None:
    with influenza_model():
        step = GPHMC()
        trace = pm.sample(step=step, chains=4, random_seed=1978)
    summary = az.summary(trace, round_to=3)
    n_calls = step.surrogate.n_calls + int(trace.sample_stats["total_calls"][:, -1].sum())
    ess = summary[["ess_bulk", "ess_tail"]].min(axis=None)
    print(summary.to_string())
    print(f"{n_calls} calls of the solver, {step.surrogate.n_calls} of them to explore")
    print(f"ESS per call: {ess / n_calls:.2f}")


if __name__ == "__main__":
    main()
