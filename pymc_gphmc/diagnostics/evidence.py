"""Estimate the marginal likelihood, as the surrogate's integral corrected by real calls."""

from typing import NamedTuple

import numpy as np
import pymc as pm

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.audit import Audit
from pymc_gphmc.diagnostics.bridge import log_bridge
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.model.starts import improper_variables
from pymc_gphmc.posterior.draws import surrogate_draws
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior

_N_DRAWS = 10_000


class Evidence(NamedTuple):
    """The log marginal likelihood of a model, and the standard error of that estimate."""

    log_z: float
    standard_error: float


def check_proper(model: pm.Model) -> None:
    """Raise if any prior is flat, since the marginal likelihood is then undefined."""
    if names := ", ".join(variable.name for variable in improper_variables(model)):
        raise ValueError(
            f"The evidence is undefined: the prior of {names} is improper (flat), so it has no "
            "normalising constant and any value of log Z would do. Give it a proper prior."
        )


@sampler_arithmetic()
def log_evidence(q: SurrogatePosterior, audit: Audit, rng: np.random.Generator) -> Evidence:
    """Return the log marginal likelihood and its standard error.

    Bridge sampling between q and a normalised mixture that approximates q gives Z_q. The audit's
    estimate of Z_p / Z_q then corrects that to Z_p.
    """
    draws = surrogate_draws(q, _N_DRAWS, rng).position
    joint = q.modes[0].joint
    target = q.density.target
    mixture = Mixture.of([mode.mixture for mode in q.modes], q.shares)
    # Integers outside the mixture are drawn independently, with their frequencies under q.
    reference_draws = rng.permuted(draws, axis=0)
    reference_draws[:, joint] = mixture.sample(_N_DRAWS, rng)

    def log_ratio(positions: Array) -> Array:
        log_reference = mixture.logpdf(positions[:, joint])
        for column in np.flatnonzero(~joint):
            values, counts = np.unique(draws[:, column], return_counts=True)
            rows = np.searchsorted(values, positions[:, column])
            log_reference += np.log(counts / _N_DRAWS)[rows]
        logq = [target.logp(chunk) for chunk in np.array_split(positions, 20)]
        return np.concatenate(logq) - log_reference

    log_z, error = log_bridge(log_ratio(draws), log_ratio(reference_draws))
    return Evidence(log_z + audit.log_ratio, float(np.hypot(error, audit.log_ratio_error)))
