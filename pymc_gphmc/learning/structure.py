"""Detection of which outputs read which inputs, by group testing.

A probe changes some inputs of one base run, and an output that stays the same reads none of those
inputs. If each output reads k of the d inputs, this takes O(k log d) calls.
"""

from dataclasses import replace

import numpy as np
from scipy.stats import binom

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
_MAX_IN_BLOCKS = 5000  # the limit on inputs and on parameters, for a model that has blocks
_MAX_BLOCK = 24  # the most inputs that one block may read
_N_SINGLE = 4  # initial probes, each of which changes a single input
_N_GROUPS = 16  # the fewest probes in a batch that changes random groups of inputs
_MOST_PROBES = 640


def check_dimensions(factorisation: Factorisation, *, has_blocks: bool) -> None:
    """Raise a ValueError if the model has too many inputs or parameters.

    The limits are lower without blocks, because the metric and the emulator are then dense.
    """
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
    """Return the next calls that look for blocks, or none once the blocks are known."""
    if state.blocks is not None or prior.factorisation.simulator.n_inputs <= FEW_INPUTS:
        return Request.joined()
    base = prior.factorisation.initial
    tests = None
    if made := state.probes:
        base = made[0].position
        tests = _ProbeResults(made.runs.inputs, made.runs.outputs)
    # The first fit also learns from the probes, so they span the prior unless calls have failed.
    reach = 0.5 if state.evaluations.runs.failures else 1.0
    return Request.of(
        base + reach * (_probe_positions(prior, base, tests, n_parallel, rng) - base), Role.BLOCKS
    )


def update_blocks(
    prior: Prior, state: LoopState, runs: Evaluations, rng: np.random.Generator
) -> LoopState:
    """Return the state with what the probes among `runs`, or free dry runs, show of the blocks."""
    factorisation = prior.factorisation
    if state.blocks is not None:
        return state
    if factorisation.simulator.n_inputs <= FEW_INPUTS or state.n_outputs == 1:
        return replace(state, blocks=())
    answers = list(state.request.answers(runs, Role.BLOCKS).good)
    if not state.probes:
        if factorisation.simulator.has_many_invocations and (
            shown := _blocks_from_dry_runs(prior, rng)
        ):
            return replace(state, blocks=shown)
        good = state.evaluations.good
        base = good[np.linalg.norm(good.positions - factorisation.initial, axis=1).argmin()]
        is_same_base = np.array_equal(base.position, factorisation.initial)
        answers = [base, *(each for each in answers if is_same_base and each is not base)]
    made = state.probes.extended(answers)
    if state.probes and not answers and Role.BLOCKS in state.request.roles:  # They all failed.
        return replace(state, blocks=(), probes=Evaluations())
    blocks = _ProbeResults(made.runs.inputs, made.runs.outputs).blocks()
    return replace(state, blocks=blocks, probes=made if blocks is None else Evaluations())


class _ProbeResults:
    """The results of the probes. The first row of `inputs` and of `outputs` is the base run."""

    def __init__(self, inputs: Array, outputs: Array) -> None:
        self.is_moved = ~np.isclose(inputs[1:], inputs[0], rtol=1e-13, atol=0)
        sizes = np.abs(outputs[1:]) + np.abs(outputs[0]) + 1e-300
        changes = np.nan_to_num(np.abs(outputs[1:] - outputs[0]) / sizes)
        # An adaptive solver that all subjects share disturbs every output a little, so the
        # single-input probes set the size of change that counts as none.
        singles = changes[:_N_SINGLE]
        quiet = [np.median(row) for row in singles if np.median(row) < 1e-3 * row.max()]
        self.is_sparse = bool(quiet)
        self.is_same = changes <= (100 * np.median(quiet) + 1e-13 if quiet else 0)

    def __len__(self) -> int:
        return len(self.is_moved)

    def reads(self, n: int | None = None) -> Array:
        """Return a mask (m, d) of the inputs each output may read, given the first `n` probes."""
        return self.is_same[:n].T.astype(np.float32) @ self.is_moved[:n] == 0

    @property
    def n_read(self) -> int:
        """Return the maximum-likelihood estimate of how many inputs a typical output reads."""
        may_vary = ~self.is_same.all(axis=0) | (len(self) < _N_GROUPS)
        same = self.is_same[:, may_vary].mean(axis=1)
        counts = np.arange(1, 2 * _MAX_BLOCK)
        chances = (1 - self.is_moved.mean(axis=1).clip(1e-9, 0.99)) ** counts[:, None]
        return int(counts[np.argmax(np.log(chances) @ same + np.log1p(-chances) @ (1 - same))])

    def blocks(self) -> list[Block] | None:
        """Return the blocks: none if outputs read many inputs, or None if more probes are due."""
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
        is_dense = len(self) > _N_GROUPS and (self.n_read > most or self._has_wider_output(most))
        return [] if is_complete or is_dense else None

    def _has_wider_output(self, most: int) -> bool:
        """Return whether some output has changed too often to read only `most` inputs."""
        chance = np.mean((1 - self.is_moved.mean(axis=1)) ** most)
        counts = self.is_same.sum(axis=0)
        return bool(binom.cdf(counts.min(), len(self), chance) < 1e-3 / len(counts))


def _probe_positions(
    prior: Prior,
    base: Array,
    tests: _ProbeResults | None,
    n_parallel: int,
    rng: np.random.Generator,
) -> Array:
    """Return the positions of the next probes around `base`.

    A probe changes a single input at first, or if one round can cover all the remaining inputs.
    Otherwise it changes a random group of inputs.
    """
    moves = prior.moves
    # Each input is changed through the coordinate that moves the fewest other inputs.
    coordinates = np.where(moves, moves.sum(axis=0), np.inf).argmin(axis=1)
    singles = coordinates[:, None] == np.arange(len(base))
    if tests is not None:
        singles = singles[~tests.is_moved[tests.is_moved.sum(axis=1) == 1].any(axis=0)]
    if tests is None or len(tests) < _N_SINGLE:
        is_changed = rng.permutation(singles)[:_N_SINGLE]
    elif len(singles) <= n_parallel and len(tests) < len(coordinates):
        is_changed = singles
    else:
        share = 1 / (tests.n_read + 1)
        # The first groups may show that there are no blocks, so they do not fill a wide round.
        n = n_parallel if len(tests) > _N_GROUPS else n_parallel // 4
        is_changed = rng.random((max(_N_GROUPS, n), len(base))) < share
        is_changed &= np.isin(np.arange(len(base)), coordinates)
    return np.where(is_changed, rng.choice(prior.draws, len(is_changed)), base)


def _blocks_from_dry_runs(prior: Prior, rng: np.random.Generator) -> list[Block]:
    """Return the blocks found by running the graph with stand-ins for its blackboxes."""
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
        tests = _ProbeResults(np.array(inputs), np.array(outputs))
        if (blocks := tests.blocks()) is not None:
            return blocks
        positions = _probe_positions(prior, prior.centre, tests, 1, rng)


def _blocks(reads: Array) -> list[Block]:
    """Return the blocks that the mask `reads` (m, d) implies.

    An output joins the largest block that has all its inputs, because at the base run it may happen
    to be insensitive to an input that it reads.
    """
    patterns, labels = np.unique(reads, axis=0, return_inverse=True)
    patterns[0, 0] |= not patterns.any()
    overlaps = patterns.astype(np.float32) @ patterns.T
    sizes = patterns.sum(axis=1)
    hosts = np.where(overlaps == sizes[:, None], sizes, -1).argmax(axis=1)[labels]
    blocks = [
        Block(np.flatnonzero(patterns[i]), np.flatnonzero(hosts == i)) for i in np.unique(hosts)
    ]
    return sorted(blocks, key=lambda block: block.outputs[0])
