"""Find which of a campaign's exact batches cover all of the posterior, as it is known now.

A batch that was drawn before a change of the model, or before a mode was found, may miss a part of
the posterior. Chains that used such a batch would seem to mix, and would leave that part out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.types import Array
from pymc_gphmc.mcmc.target import zero_if_undefined
from pymc_gphmc.posterior.draws import surrogate_draws
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior

_N_DRAWS = 2048
_QUANTILES = 0.03, 0.2, 0.5, 0.8, 0.97  # at which each coordinate divides q into parts
_MIN_ESS_SHARE = 0.05  # the least effective sample size, as a share of the batch
_MAX_STANDARD_ERRORS = 5.0  # by which a batch may misjudge the probability of a part


class _Estimate(NamedTuple):
    """The probabilities of some parts of q, and the effective sample size behind them."""

    shares: Array
    n: float


@sampler_arithmetic()
def representative_batches(
    q: SurrogatePosterior, batches: Sequence[tuple[Array, Array]]
) -> list[int]:
    """Return the indices of the `batches` that reproduce q after importance weighting.

    Each batch is a pair of positions and the log density from which they were drawn. A batch is
    judged both alone and together with those before it, since a small one may miss a part of q by
    chance.
    """
    draws = surrogate_draws(q, _N_DRAWS, np.random.default_rng(0)).position
    edges = np.quantile(draws, _QUANTILES, axis=0)

    def parts(positions: Array) -> Array:
        """Return a mask of each position's mode, and of the quantiles that it lies below."""
        is_below = (positions[:, None] < edges)[..., q.modes[0].joint].reshape(len(positions), -1)
        return np.c_[q.regions(positions)[:, None] == np.arange(len(q.modes)), is_below]

    truth = _Estimate(parts(draws).mean(axis=0), _N_DRAWS)
    kept: list[tuple[int, _Estimate]] = []
    for number, (positions, logq) in enumerate(batches):
        log_weights = zero_if_undefined(q.density.target.logp(positions) - logq)
        weights = softmax(np.maximum(log_weights, -1e300))
        if (n := 1 / np.sum(weights**2)) < _MIN_ESS_SHARE * len(weights):
            continue
        kept.append((number, _Estimate(weights @ parts(positions), n)))
        for first in reversed(range(len(kept))):
            if _differs([each for _, each in kept[first:]], truth):
                del kept[first:]
                break
    return [number for number, _ in kept]


def _differs(estimates: Sequence[_Estimate], truth: _Estimate) -> bool:
    """Return whether the pooled `estimates` differ significantly from `truth` in any part.

    Shares are compared on the arcsine scale, on which their standard error is constant.
    """
    sizes = [each.n for each in estimates]
    shares = np.average([each.shares for each in estimates], axis=0, weights=sizes)
    ours, true = (2 * np.arcsin(np.sqrt(each.clip(0, 1))) for each in (shares, truth.shares))
    return bool(
        np.abs(ours - true).max() > _MAX_STANDARD_ERRORS * np.sqrt(1 / sum(sizes) + 1 / truth.n)
    )
