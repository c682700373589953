"""The model's true log density, at the price of one call a point."""

from typing import NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.simulator.errors import ResultError
from pymc_gphmc.simulator.evaluator import Evaluator
from pymc_gphmc.simulator.runs import Run


class Evaluation(NamedTuple):
    """A position, its true log density, and the call behind it: none where the prior is zero."""

    position: Array
    logp: float
    call: Run | None

    @property
    def inputs(self) -> Array:
        assert self.call is not None
        return self.call.inputs

    @property
    def outputs(self) -> Array:
        assert self.call is not None
        assert self.call.outputs is not None
        return self.call.outputs

    @property
    def jacobian(self) -> Array | None:
        """The call's Jacobian, if it gave a finite one."""
        jacobian = self.call.jacobian if self.call else None
        return jacobian if jacobian is not None and np.isfinite(jacobian).all() else None

    @property
    def failure(self) -> str | None:
        return self.call.failure if self.call else None


class ExactDensity(NamedTuple):
    """Joins the cheap sides of `factorisation` to the simulator, which it reaches through `evaluator`."""

    factorisation: Factorisation
    evaluator: Evaluator

    def __call__(
        self, positions: Array, phase: str, *, jacobian: bool = False, repeat: bool = False
    ) -> list[Evaluation]:
        inputs, before = self.factorisation.before(positions)
        possible = np.isfinite(before) & np.isfinite(inputs).all(axis=1)
        calls = iter(
            self.evaluator.evaluate(inputs[possible], phase, jacobian=jacobian, repeat=repeat)
        )
        return [
            self._completed(position, logp, next(calls) if is_possible else None)
            for position, logp, is_possible in zip(positions, before, possible, strict=True)
        ]

    def recall(self, position: Array, call: Run | None) -> Evaluation | None:
        """The evaluation at `position`, for free, if `call` was made at the same inputs."""
        [inputs], [before] = self.factorisation.before(position[None])
        if call is None or not np.allclose(inputs, call.inputs, rtol=1e-14, atol=0):
            return None
        return self._completed(position, before, call)

    def assume(self, position: Array, call: Run) -> Evaluation:
        """The evaluation at `position`, taking the outputs there to be those of `call`."""
        return self._completed(position, self.factorisation.before(position[None])[1][0], call)

    def gradient(self, evaluation: Evaluation) -> Array:
        """The true gradient by the chain rule; NaN unless the call gave a Jacobian."""
        position = evaluation.position[None]
        if evaluation.jacobian is None:
            return np.full(position.size, np.nan)
        _, direct, by_outputs = self.factorisation.after(position, evaluation.outputs[None])
        return sum(self.factorisation.pullback(position, by_outputs @ evaluation.jacobian), direct)[
            0
        ]

    def _completed(self, position: Array, before: float, call: Run | None) -> Evaluation:
        if call is None or call.outputs is None:
            return Evaluation(position, -np.inf, call)
        if self.factorisation.output_shapes is None:
            self.factorisation.bind(call.shapes)
        if call.shapes != self.factorisation.output_shapes:
            raise ResultError(
                f"The simulator returned shapes {call.shapes} at inputs {call.inputs}, but "
                f"{self.factorisation.output_shapes} before. If a solver stops early, raise or return NaN."
            )
        logp = float(before + self.factorisation.after(position[None], call.outputs[None])[0][0])
        return Evaluation(position, logp if logp < np.inf else -np.inf, call)
