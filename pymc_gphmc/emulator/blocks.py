"""An emulator for a simulator whose outputs fall into blocks that each depend on a few inputs.

One call gives a run to every block at once, so a hundred subjects cost no more calls than ten.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.stats import chi, chi2

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.expert import Expert, Experts, Hyperparameters, Prediction
from pymc_gphmc.emulator.inputs import InputMap
from pymc_gphmc.emulator.outputs import IDENTITY, Link
from pymc_gphmc.emulator.selection import select
from pymc_gphmc.emulator.stack import Stack
from pymc_gphmc.emulator.training import ModeDraws, PosteriorSummary, plausible_warps
from pymc_gphmc.emulator.training_set import Scales, TrainingSet
from pymc_gphmc.runs.run import Run, Runs

# About this many blocks are tuned. Blocks are alike, so the rest borrow their scales and kernel.
_N_TUNED = 4
_RUNS_PER_INPUT = 60  # the most runs that a block learns from, for each of its inputs
_TARGET_ERROR = 0.03  # nats of error in all blocks together, below which more runs only cost time


class Block(NamedTuple):
    """The columns of a group of outputs, and the columns of all the inputs that they depend on."""

    inputs: Array
    outputs: Array

    def of(self, runs: Runs) -> Runs:
        """Return a view of the runs that has only this block's inputs and outputs."""
        view = _BlockView(runs)
        view.block = self
        return view


class _BlockView(Runs):
    """Runs whose `take` returns only one block's columns, and leaves out failed runs.

    Selecting the columns of all runs in advance, for every block, would take seconds.
    """

    block: Block

    def take(self, rows: Iterable[int]) -> Runs:
        inputs, outputs = self.block
        return Runs(
            Run(run.inputs[inputs], run.outputs[outputs], (), None, None, 0.0, run.phase)
            for run in super().take(rows)
            if run.outputs is not None
        )


@dataclass(frozen=True)
class BlockEmulator(Experts):
    """An emulator with one expert for each block, and with no ceiling or failure classifier.

    A method that `Emulator` also has means the same here.
    """

    blocks: Sequence[Block]

    @classmethod
    def fit(
        cls,
        blocks: Sequence[Block],
        runs: Runs,
        posterior: PosteriorSummary,
        mode_draws: ModeDraws,
        last: "BlockEmulator | None",
    ) -> "BlockEmulator":
        """Return an emulator fitted to the good runs, starting from the choices of `last`."""
        good = np.flatnonzero(posterior.logp > -np.inf)[::-1]
        _, by_outputs = posterior.loglik(good, runs.take(good).outputs)
        inputs = runs.take(good).inputs
        error = min(posterior.error, 3) / math.sqrt(len(blocks))
        experts = []
        tuned = dict[int, Hyperparameters]()
        for index, block in enumerate(blocks):
            own = block.of(runs)
            draws = mode_draws.inputs[:, block.inputs]
            size = len(block.inputs)
            is_tuned = size not in tuned or index % math.ceil(len(blocks) / _N_TUNED) == 0
            earlier = last.experts[index].hyper if last else None
            like = earlier if is_tuned else tuned[size]
            most = _RUNS_PER_INPUT * size if is_tuned else len(tuned[size].rows)
            rows, deficits = _nearby_rows(inputs[:, block.inputs], draws, like, most)
            nugget = np.hypot(0.01 * np.maximum(deficits, 0), 0.03 * error)
            slopes = by_outputs[np.ix_(rows, block.outputs)]
            data = TrainingSet(
                own.take(good[rows]), draws, 0 * nugget, slopes, deficits, nugget, False
            )
            hyper = _hyperparameters(data, good[rows], like, is_tuned)
            if is_tuned:
                hyper = tuned[size] = _with_fewer_runs(
                    hyper, own, draws, _TARGET_ERROR / math.sqrt(len(blocks))
                )
            experts.append(Expert.conditioned(hyper, own))
        return cls(experts, blocks)

    @property
    def n_learnt(self) -> int:
        return max(len(expert.hyper.rows) for expert in self.experts)

    @cached_property
    def row_size(self) -> int:
        return sum(len(expert.predictor.weights) for expert in self.experts)

    @property
    def structure(self) -> str:
        """Return a description of the blocks, for the user."""
        most = max(len(block.inputs) for block in self.blocks)
        return f"{len(self.blocks)} blocks of outputs, each reading at most {most} inputs"

    def seen_by_each(self, runs: Runs) -> list[Runs]:
        return [block.of(runs) for block in self.blocks]

    def untuned(self) -> "BlockEmulator":
        return self  # Every fit of blocks chooses its scales and kernels again anyway.

    def output_std(self, inputs: Array, runs: Runs) -> Array:
        spread = np.empty((len(inputs), self._link[1]))
        for block, expert in zip(self.blocks, self.experts, strict=True):
            spread[:, block.outputs] = expert.output_std(inputs[:, block.inputs], block.of(runs))
        return spread

    def predict(self, inputs: Array) -> Prediction:
        link, n_outputs = self._link
        linked = np.empty((len(inputs), n_outputs))
        parts = [s.predict(inputs) for s in self._stacks]
        for stack, (values, _, _) in zip(self._stacks, parts, strict=True):
            linked[:, stack.outputs] = values
        outputs = link.invert(linked)

        def pullback(by_outputs: Array) -> Array:
            by_linked = link.pullback(outputs, by_outputs)
            return np.sum([part_pullback(by_linked) for _, _, part_pullback in parts], axis=0)

        log_penalty = np.sum([part[1] for part in parts], axis=0)
        return Prediction(outputs, np.full(len(inputs), np.inf), log_penalty, pullback)

    def uncertainty(self, inputs: Array) -> Array:
        pairs = zip(self.blocks, self.experts, strict=True)
        return np.sqrt(sum(expert.uncertainty(inputs[:, b.inputs]) ** 2 for b, expert in pairs))

    @cached_property
    def _stacks(self) -> list[Stack]:
        """Return the experts in stacks, one for each shape of input map."""
        groups: dict[tuple[int, ...], list[tuple[Array, Array, Expert]]] = {}
        for block, expert in zip(self.blocks, self.experts, strict=True):
            groups.setdefault(expert.hyper.input_map.whiten.shape, []).append((*block, expert))
        return [Stack.of(*zip(*group, strict=True)) for group in groups.values()]

    @cached_property
    def _link(self) -> tuple[Link, int]:
        """Return the link of all the blocks' outputs together, and the number of outputs."""
        pairs = zip(self.blocks, self.experts, strict=True)
        links = [[b.outputs[kind] for kind in expert.hyper.output_map.link] for b, expert in pairs]
        link = Link(*map(np.concatenate, zip(*links, strict=True)))
        return link, sum(len(block.outputs) for block in self.blocks)


def _nearby_rows(
    inputs: Array, draws: Array, like: Hyperparameters | None, most: int
) -> tuple[Array, Array]:
    """Return the rows of the runs that a block learns from, and their deficits.

    The deficits come from a normal approximation in the block's own inputs, because the other
    blocks' terms would swamp this block's in the true log density.
    """
    features = InputMap.fit(plausible_warps(like, draws, inputs), draws, inputs)(inputs)
    k = features.shape[1]
    deficits = (np.sum(features**2, axis=1) - chi2.isf(1e-3, k)) / 2
    rows = np.argsort(np.maximum(deficits, 20), kind="stable")
    rows = rows[: np.clip(np.sum(deficits < 20), (k + 1) * (k + 2), most)]
    return rows, deficits[rows]


def _with_fewer_runs(
    hyper: Hyperparameters, runs: Runs, draws: Array, error: float
) -> Hyperparameters:
    """Return `hyper` with only enough runs to keep the uncertainty at `draws` under `error`.

    The newest runs are kept, and all are kept if no smaller number is enough.
    """
    for n in np.linspace(0, len(hyper.rows), 7)[2:].astype(int):
        fewer = hyper._replace(rows=hyper.rows[:n], nugget=hyper.nugget[:n])
        if n and np.mean(Expert.conditioned(fewer, runs).uncertainty(draws[-128:]) ** 2) < error**2:
            break
    return fewer


def _hyperparameters(
    data: TrainingSet, rows: Array, like: Hyperparameters | None, is_tuned: bool
) -> Hyperparameters:
    """Return one block's hyperparameters, borrowed from `like` if they fit and not `is_tuned`."""
    links = int(np.bincount(like.output_map.kinds).argmax()) if like else IDENTITY
    scales = Scales(plausible_warps(like, data.draws, data.runs.inputs), links)
    k = data.n_features(scales.warps)
    kernel = like.kernel if like and like.input_map.n_features == k else None
    if is_tuned or kernel is None:
        scales, kernel = select(data, scales, kernel, is_thorough=False)
    design = data.design(scales)
    return Hyperparameters(design, kernel, rows, data.nugget, 0, float(chi.isf(1e-8, k)), np.inf)
