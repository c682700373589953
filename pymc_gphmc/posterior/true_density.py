"""The model's true log density, at the price of one call a point."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.common.errors import ResultError
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.inverse import locate
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.runs.run import EMULATED, SENTINEL, Run, failure_cause
from pymc_gphmc.runs.store.journal import Plan


class Batch(NamedTuple):
    """Positions (B, D) to evaluate, with the options of `Evaluator.evaluate`.

    `phase` and `repeat` hold either one value for all rows, or one for each.
    """

    positions: Array
    phase: str | Sequence[str]
    jacobian: bool = False
    repeat: bool | Array = False


class TrueDensity(NamedTuple):
    """The true density p: a model's cheap factors, and an `evaluator` that calls its simulator."""

    factorisation: Factorisation
    evaluator: Evaluator

    def __call__(self, batch: Batch) -> Evaluations:
        """Return an evaluation for each position, with no call where the prior rules it out."""
        positions = self.factorisation.layout.rounded(batch.positions)
        inputs, log_prior = self.factorisation.before(positions)
        possible = np.isfinite(log_prior) & np.isfinite(inputs).all(axis=1)
        phases = np.broadcast_to(batch.phase, len(positions))[possible].tolist()
        repeat = np.broadcast_to(batch.repeat, len(positions))[possible]
        called = positions[possible]

        def review(row: int, run: Run) -> Run:
            run = replace(run, phase=phases[row])
            return mark_if_failed(self.factorisation, called[row], run)

        runs = iter(
            self.evaluator.evaluate(
                inputs[possible], "", jacobian=batch.jacobian, repeat=repeat, review=review
            )
        )
        return Evaluations(
            _evaluation(self.factorisation, position, logp, next(runs) if is_possible else None)
            for position, logp, is_possible in zip(positions, log_prior, possible, strict=True)
        )

    def with_plan(self, key: str, plan: Plan) -> "TrueDensity":
        """Return a copy whose evaluator records `plan` under `key`: see `Evaluator.with_plan`."""
        return self._replace(evaluator=self.evaluator.with_plan(key, plan))

    def recall(self, position: Array, run: Run | None) -> Evaluation | None:
        """Return the evaluation at `position` for no call, or None if `run` has other inputs."""
        [inputs], [log_prior] = self.factorisation.before(position[None])
        if run is None or not np.allclose(inputs, run.inputs, rtol=1e-14, atol=0):
            return None
        return _evaluation(self.factorisation, position, log_prior, run)


def true_gradient(factorisation: Factorisation, evaluation: Evaluation) -> Array:
    """Return the gradient (D,) of the true log density, or NaN if the run has no Jacobian."""
    position = evaluation.position[None]
    if evaluation.jacobian is None:
        return np.full(position.size, np.nan)
    _, direct, by_outputs = factorisation.after(position, evaluation.outputs[None])
    return sum(factorisation.pullback(position, by_outputs @ evaluation.jacobian), direct)[0]


def true_state(factorisation: Factorisation, evaluation: Evaluation) -> State:
    """Return the state of one walker on the true density, whose force is the `true_gradient`."""
    force = true_gradient(factorisation, evaluation)
    return State(evaluation.position[None], np.r_[evaluation.logp], force[None])


def call_counts(evaluations: Iterable[Evaluation]) -> dict[str, Any]:
    """Return the calls and time that `evaluations` took, as entries of a trace's `sample_stats`."""
    calls = [each.run for each in evaluations if each.run and each.run.phase != EMULATED]
    fresh = [call for call in calls if not call.replayed]
    return {
        "n_calls": len(fresh),
        "n_reused": len(calls) - len(fresh),
        "n_failures": sum(call.failure is not None for call in calls),
        "n_crashes": sum(call.has_crashed for call in calls),
        "model_seconds": math.fsum(call.seconds for call in fresh),
    }


def nudged(positions: Array, rng: np.random.Generator) -> Array:
    """Return `positions` with their last few digits changed at random, so as to give new runs."""
    return positions + 1e-9 * (np.abs(positions) + 1e-3) * rng.uniform(-1, 1, positions.shape)


def evaluation_from(factorisation: Factorisation, position: Array, run: Run | None) -> Evaluation:
    """Return the evaluation at `position`, taking the outputs there to be those of `run`."""
    return _evaluation(factorisation, position, factorisation.before(position[None])[1][0], run)


def evaluations_of(factorisation: Factorisation, runs: Sequence[Run], guess: Array) -> Evaluations:
    """Return evaluations, at positions near `guess`, of the `runs` that the model can reach."""
    return Evaluations(
        evaluation_from(factorisation, *each) for each in locate(factorisation, runs, guess)
    )


def mark_if_failed(factorisation: Factorisation, position: Array, run: Run) -> Run:
    """Return `run`, marked as failed if its outputs give no usable log-likelihood.

    This is the one place that decides whether a call that returned has failed. A call has failed if
    its outputs make the log-likelihood undefined, or as low as `SENTINEL`. The size of a prediction
    is no fault in itself, and nor is a NaN that the model never reads. A stochastic simulator's
    estimate of zero is no failure either, since an unbiased estimate may be zero anywhere.
    """
    if run.outputs is None or not (cause := failure_cause(run.outputs)):
        return run
    has_ndims = [len(shape) for shape in run.shapes] == factorisation.output_ndims
    is_whole = has_ndims and factorisation.output_shapes in (None, run.shapes)
    if is_whole and _evaluation(factorisation, position, 0.0, run).logp > SENTINEL:
        return run
    failed = replace(run, outputs=None, shapes=(), jacobian=None, failure=cause)
    if factorisation.simulator.is_stochastic and not failed.has_crashed:
        return replace(run, outputs=np.full_like(run.outputs, -np.inf))
    return failed


def _evaluation(
    factorisation: Factorisation, position: Array, log_prior: float, run: Run | None
) -> Evaluation:
    """Return the evaluation whose log density is `log_prior` plus the log-likelihood of `run`."""
    if run is None or run.outputs is None:
        return Evaluation(position, -np.inf, run)
    if factorisation.output_shapes is None:
        factorisation.bind(run.shapes)
    if run.shapes != factorisation.output_shapes:
        raise ResultError(
            f"The simulator returned shapes {run.shapes} at inputs {run.inputs}, but "
            f"{factorisation.output_shapes} before. If a solver stops early, raise or return NaN."
        )
    logp = float(log_prior + factorisation.after(position[None], run.outputs[None])[0][0])
    return Evaluation(position, logp if logp < np.inf else -np.inf, run)
