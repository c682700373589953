"""Fit the kind of emulator that suits a simulator: one of blocks, or one of local experts."""

from collections.abc import Sequence

import numpy as np

from pymc_gphmc.emulator.blocks import Block, BlockEmulator
from pymc_gphmc.emulator.emulator import Emulator
from pymc_gphmc.emulator.training import ModeDraws, PosteriorSummary
from pymc_gphmc.runs.run import Runs

AnyEmulator = Emulator | BlockEmulator


def fit_emulator(
    runs: Runs,
    posterior: PosteriorSummary,
    draws_by_mode: Sequence[ModeDraws],
    last: AnyEmulator | None,
    blocks: Sequence[Block],
) -> AnyEmulator:
    """Return a `BlockEmulator` if there are `blocks`, and otherwise an `Emulator`.

    The fit starts from `last`, the previous emulator, if that is of the same class.
    """
    if blocks:
        pooled = ModeDraws(*map(np.concatenate, zip(*draws_by_mode, strict=True)))
        earlier = last if isinstance(last, BlockEmulator) else None
        return BlockEmulator.fit(blocks, runs, posterior, pooled, earlier)
    return Emulator.fit(
        runs, posterior, draws_by_mode, last if isinstance(last, Emulator) else None
    )
