"""Measure a summit's width, since a search knows the curvature only where it has stepped."""

import numpy as np

from pymc_gphmc.search.climb import Summit
from pymc_gphmc.search.ledger import Ledger, logps_of
from pymc_gphmc.search.local import felt_subspace, input_slopes


def survey(ledger: Ledger, summit: Summit, max_calls: float) -> Summit:
    """Rescale each axis that the simulator feels until the density falls by about 1/2 along it."""
    top, factor = summit
    felt = felt_subspace(input_slopes(ledger.factorisation, top.position, factor))
    axes = (factor @ felt).T
    scales, pending, last_call = (
        np.ones(len(axes)),
        np.arange(len(axes)),
        ledger.n_calls + max_calls,
    )
    for _ in range(5):
        if not pending.size or ledger.n_calls + 2 * pending.size > last_call:
            break
        steps = scales[pending, None] * axes[pending]
        probes = ledger.evaluate(top.position + np.r_[steps, -steps], "explore")
        if len(probes) < 2 * len(steps):
            break
        falls = top.logp - logps_of(probes).reshape(2, -1)
        # A cliff on one side says nothing about the width of the other.
        fall = np.minimum(falls.mean(axis=0), 4 * np.abs(falls).min(axis=0))
        scales[pending] /= np.sqrt(2 * np.clip(fall, 0.02, 500))
        pending = pending[(fall < 0.02) | (fall > 10)]
    return Summit(top, factor + (axes.T * (scales - 1)) @ felt.T)
