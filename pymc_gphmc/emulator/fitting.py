"""Fit the kind of emulator that suits a simulator: blocks, local experts, or a network."""

from collections.abc import Sequence

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.blocks import Block, BlockEmulator
from pymc_gphmc.emulator.emulator import Emulator
from pymc_gphmc.emulator.expert import Expert
from pymc_gphmc.emulator.network_expert import train_with_network
from pymc_gphmc.emulator.training import ACCURATE, ModeDraws, PosteriorSummary, deficits_of
from pymc_gphmc.mcmc.swap import surrogate_error
from pymc_gphmc.runs.run import Runs

AnyEmulator = Emulator | BlockEmulator

_LEAST_TYPICAL = 100  # runs inside the posterior, before a network is tried
_HELD_OUT_SHARE = 0.2
_WORTH_GRADIENTS = 1.0  # the error, in nats, from which it pays to give up gradients for a network


def fit_emulator(
    runs: Runs,
    posterior: PosteriorSummary,
    draws_by_mode: Sequence[ModeDraws],
    last: AnyEmulator | None,
    blocks: Sequence[Block],
) -> AnyEmulator:
    """Return a `BlockEmulator` if there are `blocks`, and otherwise an `Emulator`.

    The fit starts from `last`, the previous emulator, if that is of the same class. The emulator
    has local experts until one expert with a network predicts held-out runs better. A network gains
    more from further runs than a kernel does, so that choice then stands.
    """
    pooled = ModeDraws(*map(np.concatenate, zip(*draws_by_mode, strict=True)))
    if blocks:
        earlier = last if isinstance(last, BlockEmulator) else None
        return BlockEmulator.fit(blocks, runs, posterior, pooled, earlier)
    last = last if isinstance(last, Emulator) else None
    if last and last.has_network:
        start = last.experts[0]
    else:
        local = Emulator.fit(runs, posterior, draws_by_mode, last)
        if not (winner := _better_network(local, runs, posterior, pooled)):
            return local
        start = winner
    return Emulator([train_with_network(runs, posterior, len(runs), pooled, start.hyper)], None)


def _better_network(
    local: Emulator, runs: Runs, posterior: PosteriorSummary, draws: ModeDraws
) -> Expert | None:
    """Return an expert with a network, if it predicts the newest runs better than `local` does.

    The newest typical runs are held out, and neither rival learns from those or from later ones. No
    network is tried if there are few runs, or if `local` is accurate. The search's runs of a
    log-likelihood do not count: they are finite differences, and cannot show invented mass.
    """
    is_native = ~np.isin(np.arange(len(runs)), posterior.foreign)
    is_typical = is_native & (deficits_of(posterior, is_native, draws) < 0)
    if local.row_size == 1:
        is_typical &= [run.phase != "search" for run in runs]
    typical = np.flatnonzero(is_typical)
    held_out = typical[-round(_HELD_OUT_SHARE * len(typical)) :]
    if len(typical) < _LEAST_TYPICAL or posterior.is_noisy or local.structure:
        return None
    tests = runs.take(held_out)
    actual = posterior.logp[held_out] - posterior.log_prior[held_out]

    def errors(emulator: Emulator | Expert) -> Array:
        return actual - posterior.loglik(held_out, emulator.predict(tests.inputs).outputs)[0]

    to_beat = errors(local.without(np.arange(held_out[0], len(runs)), runs))
    if surrogate_error(to_beat) < (_WORTH_GRADIENTS if posterior.trusts_jacobians else ACCURATE):
        return None
    rival = train_with_network(runs, posterior, held_out[0], draws, None)
    # Some held-out runs may lie where neither rival has learnt anything, so the median decides.
    misses = np.nan_to_num(np.abs([errors(rival), to_beat]), nan=np.inf)
    return rival if np.median(misses[0]) < np.median(misses[1]) else None
