"""Answer a model's blackboxes from its emulator, for the checks that follow a fit."""

from functools import cached_property

import numpy as np
from scipy.optimize import least_squares

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.errors import EvaluationError
from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.invocations import Invocation
from pymc_gphmc.model.sites import NOWHERE, find_sites, site_arguments
from pymc_gphmc.posterior.prediction import FAR_SHARE, Predictions
from pymc_gphmc.runs.run import flat


class Emulation:
    """A substitute for a model's blackboxes, which answers them from the emulator.

    It finds the simulator's inputs from a blackbox's arguments, and predicts the outputs there. A
    site is one place in the model at which a blackbox is applied. Each number in a site's arguments
    is data, or a copy of an input, or is computed from inputs and from other blackboxes' results.
    """

    @sampler_arithmetic()
    def __init__(self, predictions: Predictions) -> None:
        factorisation = predictions.density.factorisation
        simulator = factorisation.simulator
        self._predictions = predictions
        self._centre = np.quantile(predictions.typical, 0.5, axis=0, method="lower")
        self._scale = np.where(simulator.is_integer, 1, predictions.typical.std(axis=0) + 1e-300)
        self._initial = factorisation.before(factorisation.initial[None])[0][0]
        self._n_seen = 0
        self._n_far = 0
        self._has_warned = False
        # Remembering one run tells the blackboxes any lengths that they do not declare.
        run = next(run for run in predictions.runs if run.is_real and run.outputs is not None)
        simulator.remember(run.inputs, run.outputs, run.shapes)
        self._sites = find_sites(simulator, self._centre)
        if not (self._sites and all(site.is_emulated for site in self._sites)):
            raise ValueError(
                f"This surrogate stands in for {factorisation.subject}, and emulated() needs the "
                "results of every blackbox. Wrap the function in blackbox, and leave emulate= out. "
                "If one feeds another and the runs came from a table, name its results."
            )
        self._arguments_at = site_arguments(simulator, self._sites, self._outputs_at)
        self._trace_arguments(simulator.is_integer)

    @sampler_arithmetic()
    def __call__(self, invocation: Invocation) -> list[Array] | None:
        """Return the emulated results, or None for a blackbox that is no part of this simulator."""
        op, args, _ = invocation
        if not any(site.op.box.memo.token == op.box.memo.token for site in self._sites):
            return None
        values = flat(args)
        guesses = {
            number: self._guess(number, values)
            for number in range(len(self._sites))
            if self._has_same_data(number, invocation, values)
        }
        if not guesses:
            raise EvaluationError(
                f"{op.name} was emulated for other data in its arguments. To predict for new data, "
                "leave surrogate.emulated(), and call the simulator on a thinned trace."
            )
        number = min(guesses, key=lambda number: self._distance(guesses[number]))
        inputs, residual = self._solve_for_inputs(number, values, guesses[number])
        self._warn_if_far(inputs, residual)
        [outputs] = self._outputs_at(inputs[None])
        return self._sites[number].results_in(outputs)

    def _outputs_at(self, inputs: Array) -> Array:
        return self._predictions.density.emulator.predict(inputs).outputs

    def _distance(self, inputs: Array) -> float:
        """Return the squared distance of `inputs` from the posterior's centre, in deviations."""
        return float(np.sum(((inputs - self._centre) / self._scale) ** 2))

    def _trace_arguments(self, is_integer: Array) -> None:
        """Find which of each site's arguments are data or copies of inputs, by varying inputs."""
        size = len(self._centre)
        shares = np.random.default_rng(0).uniform(1e-3, 1e-2, size)
        steps = np.where(
            is_integer, np.arange(size) + 1, shares * (abs(self._centre) + self._scale)
        )
        points = [(self._centre + k * steps).astype(np.float32).astype(float) for k in (1, 2)]
        column_of = {pair: column for column, pair in enumerate(zip(*points, strict=True))}
        self._central = self._arguments_at(self._centre)
        self._is_data = []
        self._copies = []
        self._is_computed = []  # neither data nor copies of inputs
        for central, *moved in zip(self._central, *map(self._arguments_at, points), strict=True):
            self._is_data.append(np.isclose(moved, central, 0, 0, equal_nan=True).all(axis=0))
            pairs = zip(*moved, strict=True)
            self._copies.append(np.array([column_of.get(pair, NOWHERE) for pair in pairs]))
            self._is_computed.append(~self._is_data[-1] & (self._copies[-1] == NOWHERE))

    def _has_same_data(self, number: int, invocation: Invocation, values: Array) -> bool:
        """Return whether `invocation` has the blackbox, shapes and data of site `number`."""
        site = self._sites[number]
        shapes = [arg.shape for arg in invocation.args]
        if (invocation.op.identity, shapes) != (site.op.identity, site.shapes):
            return False
        is_same = np.isclose(values, self._central[number], rtol=1e-6, atol=0, equal_nan=True)
        return bool(is_same[self._is_data[number]].all())

    def _guess(self, number: int, values: Array) -> Array:
        """Return inputs that give these arguments, to first order. Unread ones stay central."""
        inputs = self._centre.copy()
        if (is_computed := self._is_computed[number]).any():
            _, spread, inverse = self._linearisations[number]
            change = (values - self._central[number])[is_computed]
            inputs += self._scale * (inverse @ np.nan_to_num(change / spread))
        is_copy = self._copies[number] != NOWHERE
        inputs[self._copies[number][is_copy]] = values[is_copy]
        return inputs

    def _solve_for_inputs(self, number: int, values: Array, guess: Array) -> tuple[Array, float]:
        """Return inputs that give these arguments, and their residual in posterior deviations."""
        if not (is_computed := self._is_computed[number]).any() or not np.isfinite(values).all():
            return guess, 0.0
        columns, spread, _ = self._linearisations[number]
        columns = np.setdiff1d(columns, self._copies[number])

        def moved(steps: Array) -> Array:
            inputs = guess.copy()
            inputs[columns] += self._scale[columns] * steps
            return inputs

        def residuals(steps: Array) -> Array:
            miss = (self._arguments_at(moved(steps))[number] - values)[is_computed] / spread
            return np.nan_to_num(miss, nan=1e6)

        steps = np.zeros(len(columns))
        if len(columns):
            steps = least_squares(residuals, steps, xtol=1e-5, ftol=1e-4, gtol=1e-5, max_nfev=30).x
        return moved(steps), float(np.sqrt(np.mean(residuals(steps) ** 2)))

    @cached_property
    def _linearisations(self) -> list[tuple[Array, Array, Array]]:
        """Return a linearisation of each site's computed arguments.

        Each holds the inputs that those arguments read, the arguments' standard deviations, and the
        pseudo-inverse of their scaled Jacobian.
        """
        moved = [self._arguments_at(self._centre + step) for step in np.diag(self._scale)]
        parts = []
        for number, central in enumerate(self._central):
            slopes = np.transpose([each[number] - central for each in moved])
            slopes = np.nan_to_num(slopes[self._is_computed[number]])
            spread = np.linalg.norm(slopes, axis=1) + 1e-300
            inverse = np.linalg.pinv(slopes / spread[:, None], rtol=1e-3)
            parts.append((np.flatnonzero(slopes.any(axis=0)), spread, inverse))
        return parts

    def _warn_if_far(self, inputs: Array, residual: float) -> None:
        # PyMC evaluates the initial point to learn the shapes, which deserves no warning.
        if self._has_warned or np.allclose(inputs, self._initial, atol=0):
            return
        is_far = residual > 0.5 or self._predictions.is_far(inputs[None])[0]
        self._n_seen += 1
        self._n_far += int(is_far)
        if is_far and self._n_far > FAR_SHARE * self._n_seen:
            self._has_warned = True
            warn(
                f"The inputs {inputs} are far from the runs, so the emulator's answers may be "
                "badly wrong. It is good where the posterior lies, and not at prior draws."
            )
