"""Fit the kind of emulator that suits a simulator: one of blocks, or one of local experts."""

from collections.abc import Sequence

import numpy as np

from pymc_gphmc.emulator.blocks import Block, BlockEmulator
from pymc_gphmc.emulator.emulator import Emulator
from pymc_gphmc.emulator.training import Cloud, Relevance
from pymc_gphmc.runs.run import Runs

AnyEmulator = Emulator | BlockEmulator


def fit_emulator(
    runs: Runs,
    relevance: Relevance,
    clouds: Sequence[Cloud],
    last: AnyEmulator | None,
    blocks: Sequence[Block],
) -> AnyEmulator:
    if blocks:
        pooled = Cloud(*map(np.concatenate, zip(*clouds, strict=True)))
        earlier = last if isinstance(last, BlockEmulator) else None
        return BlockEmulator.fit(blocks, runs, relevance, pooled, earlier)
    return Emulator.fit(runs, relevance, clouds, last if isinstance(last, Emulator) else None)
