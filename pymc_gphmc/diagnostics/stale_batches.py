"""Which of a campaign's exact batches reach all of the posterior, as it is known now.

A batch that was drawn before a change of the model, or before a mode was found, may not. Chains
that took it would seem to mix, and would leave that part out.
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
_QUANTILES = 0.03, 0.2, 0.5, 0.8, 0.97
_LEAST_EFFECTIVE = 0.05  # of a batch
_MOST_ERRORS = 5.0


class _Estimate(NamedTuple):
    """The probabilities of some parts of q, and how many independent draws they are worth."""

    shares: Array
    n: float


@sampler_arithmetic()
def representative_batches(
    q: SurrogatePosterior, batches: Sequence[tuple[Array, Array]]
) -> list[int]:
    """The numbers of the `batches` that give q again, once they are weighted to it.

    Each has positions, and the log density from which they were drawn. They are judged alone and
    together with those before them, since a small one may miss a part by chance.
    """
    draws = surrogate_draws(q, _N_DRAWS, np.random.default_rng(0)).position
    edges = np.quantile(draws, _QUANTILES, axis=0)

    def parts(positions: Array) -> Array:
        """A mask of the modes, and of the sides of each coordinate's quantiles."""
        is_below = (positions[:, None] < edges)[..., q.modes[0].joint].reshape(len(positions), -1)
        return np.c_[q.regions(positions)[:, None] == np.arange(len(q.modes)), is_below]

    truth = _Estimate(parts(draws).mean(axis=0), _N_DRAWS)
    kept: list[tuple[int, _Estimate]] = []
    for number, (positions, logq) in enumerate(batches):
        log_weights = zero_if_undefined(q.density.target.logp(positions) - logq)
        weights = softmax(np.maximum(log_weights, -1e300))
        if (n := 1 / np.sum(weights**2)) < _LEAST_EFFECTIVE * len(weights):
            continue
        kept.append((number, _Estimate(weights @ parts(positions), n)))
        for first in reversed(range(len(kept))):
            if _differs([each for _, each in kept[first:]], truth):
                del kept[first:]
                break
    return [number for number, _ in kept]


def _differs(estimates: Sequence[_Estimate], truth: _Estimate) -> bool:
    """On the scale of the arcsine, where a share's standard error does not depend on it."""
    sizes = [each.n for each in estimates]
    shares = np.average([each.shares for each in estimates], axis=0, weights=sizes)
    ours, true = (2 * np.arcsin(np.sqrt(each.clip(0, 1))) for each in (shares, truth.shares))
    return bool(np.abs(ours - true).max() > _MOST_ERRORS * np.sqrt(1 / sum(sizes) + 1 / truth.n))
