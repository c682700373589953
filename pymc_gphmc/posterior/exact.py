"""The model's true log density, at the price of one call a point."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.simulator.errors import ResultError
from pymc_gphmc.simulator.evaluator import Evaluator, Plan
from pymc_gphmc.simulator.runs import SENTINEL, Run, Runs, suspicion


class Evaluation(NamedTuple):
    """A position, its true log density, and the run behind it: none where the prior is zero."""

    position: Array
    logp: float
    run: Run | None

    @property
    def inputs(self) -> Array:
        assert self.run is not None
        return self.run.inputs

    @property
    def outputs(self) -> Array:
        assert self.run is not None
        assert self.run.outputs is not None
        return self.run.outputs

    @property
    def jacobian(self) -> Array | None:
        return self.run.finite_jacobian if self.run else None

    @property
    def failure(self) -> str | None:
        return self.run.failure if self.run else None


class Evaluations(tuple[Evaluation, ...]):
    """Runs as one model sees them: each with a position and a log density."""

    @property
    def positions(self) -> Array:
        return np.array([each.position for each in self])

    @property
    def logp(self) -> Array:
        return np.array([each.logp for each in self])

    @property
    def runs(self) -> Runs:
        return Runs(each.run for each in self if each.run)

    @property
    def real(self) -> "Evaluations":
        return Evaluations(each for each in self if each.run and each.run.is_real)

    def extended(self, more: Iterable[Evaluation]) -> "Evaluations":
        """These, and then those of `more` that have a run."""
        return Evaluations([*self, *(each for each in more if each.run)])


class Batch(NamedTuple):
    """Positions (B, D) to evaluate, and the options of `Evaluator.evaluate`."""

    positions: Array
    phase: str
    jacobian: bool = False
    repeat: bool = False
    is_coarse: bool = False


class ExactDensity(NamedTuple):
    """Joins the cheap factors of a model to its simulator, which `evaluator` reaches."""

    factorisation: Factorisation
    evaluator: Evaluator

    def __call__(self, batch: Batch) -> Evaluations:
        positions, phase, jacobian, repeat, is_coarse = batch
        evaluator = Evaluator(self.factorisation.simulator.coarse) if is_coarse else self.evaluator
        positions = self.factorisation.layout.rounded(positions)
        inputs, before = self.factorisation.before(positions)
        possible = np.isfinite(before) & np.isfinite(inputs).all(axis=1)
        review = partial(reviewed, self.factorisation, positions[possible])
        options: dict[str, Any] = {"jacobian": jacobian, "repeat": repeat, "review": review}
        runs = iter(evaluator.evaluate(inputs[possible], phase, **options))
        return Evaluations(
            _completed(self.factorisation, position, logp, next(runs) if is_possible else None)
            for position, logp, is_possible in zip(positions, before, possible, strict=True)
        )

    def noting(self, key: str, plan: Plan) -> "ExactDensity":
        """See `Evaluator.noting`."""
        return self._replace(evaluator=self.evaluator.noting(key, plan))

    def recall(self, position: Array, run: Run | None) -> Evaluation | None:
        """The evaluation at `position`, for free, if `run` was made at the same inputs."""
        [inputs], [before] = self.factorisation.before(position[None])
        if run is None or not np.allclose(inputs, run.inputs, rtol=1e-14, atol=0):
            return None
        return _completed(self.factorisation, position, before, run)

    def gradient(self, evaluation: Evaluation) -> Array:
        """The true gradient by the chain rule; NaN unless the run gave a Jacobian."""
        position = evaluation.position[None]
        if evaluation.jacobian is None:
            return np.full(position.size, np.nan)
        _, direct, by_outputs = self.factorisation.after(position, evaluation.outputs[None])
        return sum(self.factorisation.pullback(position, by_outputs @ evaluation.jacobian), direct)[
            0
        ]


def nudged(positions: Array, rng: np.random.Generator) -> Array:
    """Move the last few digits."""
    return positions + 1e-9 * (np.abs(positions) + 1e-3) * rng.uniform(-1, 1, positions.shape)


def assumed(factorisation: Factorisation, position: Array, run: Run | None) -> Evaluation:
    """The evaluation at `position`, taking the outputs there to be those of `run`."""
    return _completed(factorisation, position, factorisation.before(position[None])[1][0], run)


def reviewed(factorisation: Factorisation, positions: Array, row: int, run: Run) -> Run:
    """The one place that decides whether a call that returned has failed.

    It has if its outputs make the log-likelihood undefined, or a sentinel. The size of a
    prediction is no fault in itself, and nor is a NaN that the model never reads. A stochastic
    simulator's estimate may be zero anywhere, and still be unbiased.
    """
    if run.outputs is None or not (cause := suspicion(run.outputs)):
        return run
    has_ndims = [len(shape) for shape in run.shapes] == factorisation.output_ndims
    is_whole = has_ndims and factorisation.output_shapes in (None, run.shapes)
    if is_whole and _completed(factorisation, positions[row], 0.0, run).logp > SENTINEL:
        return run
    failed = replace(run, outputs=None, shapes=(), jacobian=None, failure=cause)
    if factorisation.simulator.is_stochastic and not failed.has_crashed:
        return replace(run, outputs=np.full_like(run.outputs, -np.inf))
    return failed


def _completed(
    factorisation: Factorisation, position: Array, before: float, run: Run | None
) -> Evaluation:
    if run is None or run.outputs is None:
        return Evaluation(position, -np.inf, run)
    if factorisation.output_shapes is None:
        factorisation.bind(run.shapes)
    if run.shapes != factorisation.output_shapes:
        raise ResultError(
            f"The simulator returned shapes {run.shapes} at inputs {run.inputs}, but "
            f"{factorisation.output_shapes} before. If a solver stops early, raise or return NaN."
        )
    logp = float(before + factorisation.after(position[None], run.outputs[None])[0][0])
    return Evaluation(position, logp if logp < np.inf else -np.inf, run)
