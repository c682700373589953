"""Which outputs read which inputs, by group testing: O(k log d) calls if each reads k of d."""

from collections.abc import Callable

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.history import Asking, History
from pymc_gphmc.design.local_model import input_slopes
from pymc_gphmc.emulator.blocks import Block
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluation

FEW_INPUTS = 12
"""With no more inputs than this, blocks would save fewer calls than finding them costs."""

_MAX_BLOCK = 24
_N_SINGLE, _N_GROUPS, _MAX_ROUNDS = 4, 16, 40

Probe = Callable[[Array], Asking[list[Array | None]]]
"""Gives the outputs at some positions, or None where there are none."""


def find_blocks(
    history: History, start: Evaluation, draws: Array, rng: np.random.Generator
) -> Asking[list[Block]]:
    """From the graph if it shows them, which is free, or else by real calls."""
    factorisation = history.factorisation
    if factorisation.simulator.n_inputs <= FEW_INPUTS or start.outputs.size == 1:
        return []
    last_call = history.n_calls + history.remaining / 2

    def rehearsed(positions: Array) -> Asking[list[Array | None]]:
        yield from ()
        return [*map(factorisation.simulator.rehearse, factorisation.before(positions)[0])]

    def called(positions: Array) -> Asking[list[Array | None]]:
        if history.n_calls + len(positions) > last_call:
            return [None] * len(positions)
        answers = yield from history.evaluate(positions, "search")
        return [each.run.outputs if each.run else None for each in answers]

    base = start.position
    if factorisation.simulator.can_rehearse:
        [outputs] = yield from rehearsed(base[None])
        if blocks := (yield from _group_test(rehearsed, factorisation, base, outputs, draws, rng)):
            return blocks
    return (yield from _group_test(called, factorisation, base, start.outputs, draws, rng))


def _group_test(
    probe: Probe,
    factorisation: Factorisation,
    base: Array,
    outputs: Array | None,
    draws: Array,
    rng: np.random.Generator,
) -> Asking[list[Block]]:
    """An output that stays as it was at `base` reads none of the inputs that were changed.

    There are no blocks if outputs read most inputs.
    """
    if outputs is None:
        return []
    levers, [inputs] = _levers(factorisation, draws[0]), factorisation.before(base[None])[0]
    most = min(_MAX_BLOCK, len(inputs) // 3)

    def change(is_pulled: Array) -> Asking[tuple[Array, Array]]:
        """Which inputs moved (B, d), and each output's relative change (B, m)."""
        positions = np.tile(base, (len(is_pulled), 1))
        halfway = (base + rng.permutation(draws)[: len(is_pulled)])[:, levers] / 2
        positions[:, levers] = np.where(is_pulled, halfway, base[levers])
        answers = yield from probe(positions)
        new = np.array([np.nan * outputs if z is None else z for z in answers])
        with np.errstate(all="ignore"):
            sizes = np.nan_to_num(np.abs(new - outputs) / (np.abs(new) + np.abs(outputs) + 1e-300))
        worked = np.isfinite(new).any(axis=1)
        is_moved = ~np.isclose(factorisation.before(positions)[0], inputs, rtol=1e-13, atol=0)
        return is_moved[worked], sizes[worked]

    _, sizes = yield from change(rng.permutation(np.eye(len(levers), dtype=bool))[:_N_SINGLE])
    # One adaptive solver for all subjects disturbs every output a little.
    quiet = [np.median(row) for row in sizes if np.median(row) < 1e-3 * row.max()]
    if not quiet:
        return []
    tolerance, share = 100 * np.median(quiet) + 1e-13, 0.25
    reads, varies = np.ones((outputs.size, len(inputs)), bool), np.zeros(outputs.size, bool)
    for _ in range(_MAX_ROUNDS):
        is_moved, sizes = yield from change(rng.random((_N_GROUPS, len(levers))) < share)
        is_same, n_before = sizes <= tolerance, reads.sum()
        reads &= is_same.T.astype(np.float32) @ is_moved == 0
        varies |= ~is_same.all(axis=0)
        if not varies.any():
            return []
        n_read = np.log(is_same[:, varies].mean() + 0.02) / np.log1p(-share) if len(sizes) else most
        if n_read > most:
            return []
        if reads.sum() == n_before and reads.sum(axis=1).max() <= most:
            return _blocks(reads)
        share = 1 / (max(n_read, 1) + 1)
    return []


def _levers(factorisation: Factorisation, position: Array) -> Array:
    """For each input, the coordinate that moves it and the fewest others."""
    moves = input_slopes(factorisation, position, np.eye(len(position))) != 0
    return np.unique(np.where(moves, moves.sum(axis=0), np.inf).argmin(axis=1))


def _blocks(reads: Array) -> list[Block]:
    """An output joins any block that has all its inputs: it may be numb to one at the base."""
    patterns, labels = np.unique(reads, axis=0, return_inverse=True)
    patterns[0, 0] |= not patterns.any()
    overlaps, sizes = patterns.astype(np.float32) @ patterns.T, patterns.sum(axis=1)
    hosts = np.where(overlaps == sizes[:, None], sizes, -1).argmax(axis=1)[labels]
    blocks = [
        Block(np.flatnonzero(patterns[i]), np.flatnonzero(hosts == i)) for i in np.unique(hosts)
    ]
    return sorted(blocks, key=lambda block: block.outputs[0])
