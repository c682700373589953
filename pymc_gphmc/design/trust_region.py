"""One local search by a trust-region method: a generator, so that several can share a batch."""

from collections.abc import Generator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.design.history import History
from pymc_gphmc.design.laplace import Laplace
from pymc_gphmc.design.local_model import LocalModel, felt_subspace, input_slopes, secant_curvature
from pymc_gphmc.posterior.exact import Evaluation

T = TypeVar("T")
Searching = Generator[Array, list[Evaluation], T]
"""Yields positions (B, D) and is sent their evaluations."""

_NEGLIGIBLE_GAIN = 0.1
_DIFFERENCE = 0.01  # in local standard deviations: wide enough to step over a solver's noise
_MAX_ITERATIONS = 80


class TrustRegion:
    """Ascends from `start`; `laplace` is the best so far, and is complete once `run` ends.

    The columns of `basis` (D, k) are the prior's scales, the unit of the trust region.
    """

    def __init__(self, history: History, start: Evaluation, basis: Array) -> None:
        self.history, self.basis = history, basis
        self.laplace = Laplace(start, basis)
        self.is_complete = False
        self._radius = 1.0
        self._pairs: list[tuple[Array, Array]] = []
        self._favourite = 0

    def run(self) -> Searching[None]:
        here, model, heaviest, n_calm = self.laplace.optimum, None, None, 0
        for _ in range(_MAX_ITERATIONS):
            models = yield from self._linearise(here, model)
            model = models[self._favourite % len(models)]
            self.laplace = self._laplace(model)
            # Down a funnel the density rises without end, but the mass does not.
            rigid = self._laplace(replace(model, curvature=0 * model.curvature))
            if heaviest is None or rigid.log_mass > heaviest[0]:
                heaviest = rigid.log_mass, self.laplace
            elif rigid.log_mass < heaviest[0] - 10:
                self.laplace = heaviest[1]
                break
            here, hope = yield from self._advance(models)
            self.laplace = self.laplace._replace(optimum=here)
            # A search far below the best need not be polished.
            enough = max(_NEGLIGIBLE_GAIN, 0.01 * (self.history.best - here.logp - 10))
            if hope > enough and here is not model.centre and self._may_coast:
                here = yield from self._coast(models[self._favourite % len(models)], here, enough)
                self.laplace = self.laplace._replace(optimum=here)
            n_calm = n_calm + 1 if hope < enough else 0
            if n_calm > (here.outputs.size == 1):
                break
        self.is_complete = True

    def _laplace(self, model: LocalModel) -> Laplace:
        _, curvatures, axes = model.expand(np.zeros(self.basis.shape[1]))
        least = 0.1 / max(1.0, self._radius) ** 2
        return Laplace(model.centre, self.basis @ axes / np.sqrt(curvatures + least))

    def _linearise(self, here: Evaluation, last: LocalModel | None) -> Searching[list[LocalModel]]:
        """Rival models around `here`: with and without logs, with and without secant updates."""
        factorisation = self.history.factorisation
        by_step = input_slopes(factorisation, here.position, self.basis)
        if self.history.uses_jacobian and here.jacobian is not None:
            slopes = here.jacobian @ by_step
        else:
            slopes = yield from self._differences(here, by_step)
        if last is not None:
            step = np.linalg.lstsq(self.basis, here.position - last.centre.position)[0]
            [by_outputs] = factorisation.after(here.position[None], here.outputs[None])[2]
            self._pairs.append((step, by_outputs @ (last.slopes - slopes)))
        subspace = felt_subspace(by_step)
        curvature = secant_curvature(self._pairs[-2 * subspace.shape[1] - 2 :], subspace)
        secant = LocalModel(factorisation, here, self.basis, slopes, curvature, in_logs=False)
        if here.outputs.size == 1:
            return [secant]
        plain = replace(secant, curvature=0 * curvature)
        return [replace(plain, in_logs=not np.any(here.outputs <= 0)), plain, secant]

    def _differences(self, here: Evaluation, by_step: Array) -> Searching[Array]:
        """Forward differences, in only as many directions as the simulator can feel."""
        factor = np.linalg.lstsq(self.basis, self.laplace.factor)[0]
        factor /= np.maximum(1, np.linalg.norm(factor, axis=0) / self._radius)
        steps = _DIFFERENCE * (factor @ felt_subspace(by_step @ factor)).T
        changes = np.zeros((len(steps), here.outputs.size))
        missing = np.arange(len(steps))
        for sign in (1, -1):
            if missing.size:
                probes = yield here.position + sign * steps[missing] @ self.basis.T
                worked = np.array([probe.logp > -np.inf for probe in probes])
                for row, probe in zip(missing[worked], np.flatnonzero(worked), strict=True):
                    changes[row] = sign * (_finite(probes[probe].outputs) - _finite(here.outputs))
                missing = missing[~worked]
        # Only the felt part of each step can have caused its change.
        subspace = felt_subspace(by_step)
        return (subspace @ np.linalg.lstsq(steps @ subspace, changes)[0]).T

    def _advance(self, models: list[LocalModel]) -> Searching[tuple[Evaluation, float]]:
        """Try a few steps, at one call each. Return the best point and the last gain hoped for."""
        start = best = models[0].centre
        softening, hope, overshot = 1.0, 0.0, False
        for attempt in range(6):
            model = models[self._favourite % len(models)]
            model = replace(model, curvature=softening * model.curvature)
            step, gain = self._propose(model, may_widen=attempt == 0 and len(self._pairs) < 3)
            hope = gain if best is start else hope
            if gain < best.logp - start.logp + _NEGLIGIBLE_GAIN / 10:
                break
            [trial] = yield model.positions(step[None])
            length, ratio = float(np.linalg.norm(step)), (trial.logp - start.logp) / gain
            self._favourite = int(
                np.argmin([abs(m(step[None])[0][0] - trial.logp) for m in models])
            )
            if trial.logp <= best.logp:
                self._radius = length / 3
                if best is not start:
                    break
                overshot = True
                continue
            best, hope = trial, max(gain, trial.logp - start.logp)
            if overshot or ratio < 0.6:
                self._radius = length * (1 if ratio < 0.25 else 1.5)
                break
            if length > 0.9 * self._radius:
                self._radius *= 3
            elif ratio > 1.3 and model.curvature.any():
                softening /= 2.5
            else:
                break
        return best, hope

    @property
    def _may_coast(self) -> bool:
        """Only differences that wait on each other are worth saving, and one output is too few."""
        history, n_inputs = self.history, self.history.factorisation.simulator.n_inputs
        return not history.uses_jacobian and history.width < n_inputs and history.n_outputs > 1

    def _coast(self, model: LocalModel, here: Evaluation, enough: float) -> Searching[Evaluation]:
        """Step on with updated slopes in place of new differences, until two steps fail."""
        model, radius, n_failed = model.moved_to(here), self._radius, 0
        for _ in range(3 * self.basis.shape[1]):
            step, gain = model.best_step(radius)
            if gain < enough or n_failed == 2:
                break
            [trial] = yield model.positions(step[None])
            ratio, length = (trial.logp - here.logp) / gain, float(np.linalg.norm(step))
            n_failed += ratio < 0.1
            radius = length * (2 if ratio > 0.6 else 1 if ratio > 0.1 else 0.5)
            if trial.logp == -np.inf:
                break
            here = max(here, trial, key=lambda each: each.logp)
            model = model.moved_to(trial)
            model = model if here is trial else model.moved_to(here)
        return here

    def _propose(self, model: LocalModel, may_widen: bool) -> tuple[Array, float]:
        """The model's best step. A posterior far wider than the prior's scale widens the region."""
        step, gain = model.best_step(self._radius)
        while (
            may_widen and 0 < gain < _NEGLIGIBLE_GAIN and np.linalg.norm(step) > 0.9 * self._radius
        ):
            self._radius *= 4
            step, gain = model.best_step(self._radius)
        return step, gain


def _finite(outputs: Array) -> Array:
    """An output that the model never reads may be anything."""
    return np.nan_to_num(outputs, posinf=0, neginf=0)
