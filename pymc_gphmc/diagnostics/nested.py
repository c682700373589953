"""Judge many short chains by nested R-hat (Margossian et al. 2024).

A *superchain* is a group of chains that started at one point. The superchains' means differ by
more than chance for as long as the chains remember their starts, or hold few effective draws.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.stats import chi2, rankdata, t, zscore

from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.verdict import ENOUGH_ESS
from pymc_gphmc.mcmc.annealing import N_POPULATIONS
from pymc_gphmc.mcmc.convergence import nested_r_hat

N_SUPERCHAINS = N_POPULATIONS
_FALSE_DRIFT = 0.05  # the chance that settled chains are taken to be drifting


class NestedCheck(NamedTuple):
    """The convergence of many short chains, judged on the ranks of each quantity and their squares.

    Attributes
    ----------
    r_hat : float
        The largest nested R-hat.
    limit : float
        The median of that largest value for `ENOUGH_ESS` independent draws. It grows with the
        number of quantities, as the largest of more noisy values does.
    ess : float
        The effective sample size of a typical quantity, from the spread of the superchains' means.
    is_drifting : bool
        Whether the chains as a whole still move or spread out, which R-hat cannot see.
    autocorrelation_time : float
        The steps that a chain takes for each effective draw of the slower quantities.
    """

    r_hat: float = math.inf
    limit: float = 1.0
    ess: float = 0.0
    is_drifting: bool = False
    autocorrelation_time: float = math.nan

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, values: Array, thinning: int = 1) -> "NestedCheck":
        """Return the check of `values` (chain, draw, quantity), which are `thinning` steps apart.

        The chains of a superchain are adjacent. Quantities that are constant are left out. The
        first third of the draws ends the warm-up, and serves only to show a drift.
        """
        n_chains, n_draws, _ = values.shape
        values = values[..., np.ptp(values, axis=(0, 1)) > 0]
        if n_draws < 3 or not (n := values.shape[-1]):
            return cls()
        ranks = zscore(rankdata(values.reshape(-1, n), axis=0)).reshape(values.shape)
        earlier, kept = np.split(np.dstack([ranks, ranks**2]), [n_draws // 3], axis=1)
        changes = kept.mean(axis=1) - earlier.mean(axis=1)
        scores = np.abs(changes.mean(axis=0)) / (changes.std(axis=0, ddof=1) + 1e-9)
        spread = chi2.ppf(0.5 ** (1 / n), N_SUPERCHAINS - 1) / (N_SUPERCHAINS - 1)
        means = kept[..., :n].reshape(N_SUPERCHAINS, -1, n).mean(axis=1)
        lag = math.ceil(n_draws / 4)
        jumps = np.mean((ranks[:, lag:] - ranks[:, :-lag]) ** 2, axis=(0, 1))
        correlation = np.clip(1 - np.quantile(jumps, 0.1) / 2, 0.01, 1 - 1e-9)
        return cls(
            nested_r_hat(np.concatenate(kept)),
            math.sqrt(1 + spread * N_SUPERCHAINS / ENOUGH_ESS),
            float(N_SUPERCHAINS / (means.var(axis=0, ddof=1).mean() + 1e-9)),
            bool(scores.max() * n_chains**0.5 > t.isf(_FALSE_DRIFT / (4 * n), n_chains - 1)),
            float(-2 * lag * thinning / np.log(correlation)),
        )

    @property
    def has_passed(self) -> bool:
        return self.r_hat < self.limit and not self.is_drifting
