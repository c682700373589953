"""Which outputs read which inputs, by group testing: O(k log d) calls if each reads k of d.

A probe changes some inputs of one base run. An output that stays as it was reads none of them.
"""

from dataclasses import replace

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.blocks import Block
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.request import Request, Role

FEW_INPUTS = 12
"""With no more inputs than this, blocks would save fewer calls than finding them costs."""

_MAX_INPUTS = 1000
_MAX_PARAMETERS = 1200
_MAX_IN_BLOCKS = 5000
_MAX_BLOCK = 24
_N_SINGLE = 4
_N_GROUPS = 16
_MOST_PROBES = 640


def check_dimensions(factorisation: Factorisation, *, has_blocks: bool) -> None:
    """Refuse a model that is too large. Without blocks, the metric and the emulator are dense."""
    n_parameters = factorisation.layout.size
    n_inputs = min(factorisation.simulator.n_inputs, n_parameters)
    sizes = {"inputs": (n_inputs, _MAX_INPUTS), "parameters": (n_parameters, _MAX_PARAMETERS)}
    for noun, (size, limit) in sizes.items():
        if size > (_MAX_IN_BLOCKS if has_blocks else limit):
            raise ValueError(
                f"The model has {size} {noun}, and the limit is {limit}, or {_MAX_IN_BLOCKS} for a "
                "population whose outputs each read a few inputs. Use NUTS with a gradient."
            )


def probes(prior: Prior, state: LoopState, n_parallel: int, rng: np.random.Generator) -> Request:
    """The next calls that look for blocks, while it is open whether there are any."""
    if state.blocks is not None or prior.factorisation.simulator.n_inputs <= FEW_INPUTS:
        return Request.joined()
    base, tests = prior.factorisation.initial, None
    if made := state.probes:
        base, tests = made[0].position, _Tests(made.runs.inputs, made.runs.outputs)
    # The first fit learns from them too, so they span the prior unless that makes calls fail.
    reach = 0.5 if state.evaluations.runs.failures else 1.0
    return Request.of(
        base + reach * (_changed(prior, base, tests, n_parallel, rng) - base), Role.BLOCKS
    )


def update_blocks(
    prior: Prior, state: LoopState, runs: Evaluations, rng: np.random.Generator
) -> LoopState:
    """The state that has learnt from the `probes` among `runs`, or for free from the graph."""
    factorisation = prior.factorisation
    if state.blocks is not None:
        return state
    if factorisation.simulator.n_inputs <= FEW_INPUTS or state.n_outputs == 1:
        return replace(state, blocks=())
    answers = list(state.request.answers(runs, Role.BLOCKS).good)
    if not state.probes:
        if factorisation.simulator.can_dry_run and (shown := _blocks_from_dry_runs(prior, rng)):
            return replace(state, blocks=shown)
        good = state.evaluations.good
        base = good[np.linalg.norm(good.positions - factorisation.initial, axis=1).argmin()]
        is_same_base = np.array_equal(base.position, factorisation.initial)
        answers = [base, *(each for each in answers if is_same_base and each is not base)]
    made = state.probes.extended(answers)
    if state.probes and not answers and Role.BLOCKS in state.request.roles:  # They all failed.
        return replace(state, blocks=(), probes=Evaluations())
    blocks = _Tests(made.runs.inputs, made.runs.outputs).blocks()
    return replace(state, blocks=blocks, probes=made if blocks is None else Evaluations())


class _Tests:
    """What the probes show. The first row of `inputs` and of `outputs` is that of the base."""

    def __init__(self, inputs: Array, outputs: Array) -> None:
        self.is_moved = ~np.isclose(inputs[1:], inputs[0], rtol=1e-13, atol=0)
        sizes = np.abs(outputs[1:]) + np.abs(outputs[0]) + 1e-300
        changes = np.nan_to_num(np.abs(outputs[1:] - outputs[0]) / sizes)
        # One adaptive solver for all subjects disturbs every output a little, even in these.
        singles = changes[:_N_SINGLE]
        quiet = [np.median(row) for row in singles if np.median(row) < 1e-3 * row.max()]
        self.is_sparse = bool(quiet)
        self.is_same = changes <= (100 * np.median(quiet) + 1e-13 if quiet else 0)

    def __len__(self) -> int:
        return len(self.is_moved)

    def reads(self, n: int | None = None) -> Array:
        """A mask (m, d) of the inputs that each output may read, after the first `n` probes."""
        return self.is_same[:n].T.astype(np.float32) @ self.is_moved[:n] == 0

    @property
    def n_read(self) -> int:
        """How many inputs a typical output most likely reads, from how often it stays as it was."""
        may_vary = ~self.is_same.all(axis=0) | (len(self) < _N_GROUPS)
        same = self.is_same[:, may_vary].mean(axis=1)
        counts = np.arange(1, 2 * _MAX_BLOCK)
        chances = (1 - self.is_moved.mean(axis=1).clip(1e-9, 0.99)) ** counts[:, None]
        return int(counts[np.argmax(np.log(chances) @ same + np.log1p(-chances) @ (1 - same))])

    def blocks(self) -> list[Block] | None:
        """Empty if outputs read most inputs, and None if it takes more probes to say."""
        if len(self) < _N_SINGLE:
            return None
        if not self.is_sparse or len(self) > _MOST_PROBES:
            return []
        most = min(_MAX_BLOCK, self.is_moved.shape[1] // 3)
        reads = self.reads()
        is_complete = self.is_moved[self.is_moved.sum(axis=1) == 1].any(axis=0).all()
        is_steady = len(self) > _N_GROUPS and np.array_equal(reads, self.reads(-_N_GROUPS))
        if (is_complete or is_steady) and reads.sum(axis=1).max() <= most:
            return _blocks(reads)
        return [] if is_complete or (len(self) > _N_GROUPS and self.n_read > most) else None


def _changed(
    prior: Prior, base: Array, tests: _Tests | None, n_parallel: int, rng: np.random.Generator
) -> Array:
    """Probes around `base`: of single inputs at first, or if a round holds all; else of many."""
    moves = prior.moves
    # For each input, the coordinate that moves it and the fewest others.
    levers = np.where(moves, moves.sum(axis=0), np.inf).argmin(axis=1)
    singles = levers[:, None] == np.arange(len(base))
    if tests is not None:
        singles = singles[~tests.is_moved[tests.is_moved.sum(axis=1) == 1].any(axis=0)]
    if tests is None or len(tests) < _N_SINGLE:
        is_pulled = rng.permutation(singles)[:_N_SINGLE]
    elif len(singles) <= n_parallel and len(tests) < len(levers):
        is_pulled = singles
    else:
        share = 1 / (tests.n_read + 1)
        is_pulled = rng.random((max(_N_GROUPS, n_parallel), len(base))) < share
        is_pulled &= np.isin(np.arange(len(base)), levers)
    return np.where(is_pulled, rng.choice(prior.draws, len(is_pulled)), base)


def _blocks_from_dry_runs(prior: Prior, rng: np.random.Generator) -> list[Block]:
    """The blocks that the graph shows, when it runs with stand-ins for its blackboxes."""
    factorisation = prior.factorisation
    positions = prior.centre[None]
    inputs: list[Array] = []
    outputs: list[Array] = []
    while True:
        for row in factorisation.before(positions)[0]:
            if (result := factorisation.simulator.dry_run(row)) is None:
                return []
            inputs.append(row)
            outputs.append(result)
        tests = _Tests(np.array(inputs), np.array(outputs))
        if (blocks := tests.blocks()) is not None:
            return blocks
        positions = _changed(prior, prior.centre, tests, 1, rng)


def _blocks(reads: Array) -> list[Block]:
    """An output joins any block that has all its inputs: it may be numb to one at the base."""
    patterns, labels = np.unique(reads, axis=0, return_inverse=True)
    patterns[0, 0] |= not patterns.any()
    overlaps = patterns.astype(np.float32) @ patterns.T
    sizes = patterns.sum(axis=1)
    hosts = np.where(overlaps == sizes[:, None], sizes, -1).argmax(axis=1)[labels]
    blocks = [
        Block(np.flatnonzero(patterns[i]), np.flatnonzero(hosts == i)) for i in np.unique(hosts)
    ]
    return sorted(blocks, key=lambda block: block.outputs[0])
