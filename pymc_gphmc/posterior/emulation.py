"""Answer a model's blackboxes from its emulator, for the checks that follow a fit."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array, GPHMCWarning
from pymc_gphmc.model.layout import split
from pymc_gphmc.model.sites import Site, find_sites, flat, invocations
from pymc_gphmc.posterior.density import SurrogateDensity
from pymc_gphmc.simulator.errors import EvaluationError
from pymc_gphmc.simulator.runs import Runs

_UNSURE = 2.0  # nats
_STRAYS = 0.05  # the share of far inputs that is let pass: any posterior has a few in its tails


class Emulation:
    """A stand-in for blackboxes. `density` has uncertainties, and `inputs` (n, d) are typical."""

    def __init__(self, density: SurrogateDensity, inputs: Array) -> None:
        self._density, self._centre = density, np.median(inputs, axis=0)
        self._scale = inputs.std(axis=0) + 1e-300
        self._usual = np.median(density.emulator.uncertainty(inputs[:64])[0])
        self._sites, self._has_warned = find_sites(density.factorisation, self._centre), False
        self._initial = density.factorisation.before(density.factorisation.initial[None])[0][0]
        self._n_seen = self._n_far = 0
        if not (self._sites and all(site.is_emulated for site in self._sites)):
            raise ValueError(
                f"This surrogate stands in for {density.factorisation.subject}. Only one "
                "of the outputs of blackboxes can answer for them: wrap the function in blackbox."
            )

    @own_algebra()
    def __call__(self, op: Any, args: Sequence[Array]) -> Array | None:
        """None for a blackbox that is no part of this simulator."""
        if not (sites := [site for site in self._sites if site.op.token == op.token]):
            return None
        values = flat(args)
        if not (sites := [site for site in sites if _has_same_data(site, args, values)]):
            raise EvaluationError(
                f"{op.name} was emulated for other data in its arguments. To predict for new data, "
                "leave surrogate.emulated(), and call the simulator on a thinned trace."
            )
        options = [(self._inputs(site, values), site) for site in sites]
        inputs, site = min(
            options, key=lambda o: np.sum(((o[0] - self._centre) / self._scale) ** 2)
        )
        outputs, _, log_trust, _ = self._density.emulator.predict(inputs[None])
        self._warn_if_far(inputs, log_trust[0])
        return outputs[0][site.outputs]

    def _inputs(self, site: Site, values: Array) -> Array:
        """Those that give these arguments. The inputs of other sites stay at their centre."""
        inputs = self._centre.copy()
        if site.is_direct:
            inputs[site.inputs[~site.is_fixed]] = values[~site.is_fixed]
            return inputs
        number = [each is site for each in self._sites].index(True)

        def misses(inputs: Array) -> Array:
            seen, _ = invocations(self._density.factorisation.simulator, inputs)
            return flat(seen[number][1]) - values

        return least_squares(misses, inputs, x_scale=self._scale).x

    def _warn_if_far(self, inputs: Array, log_trust: float) -> None:
        if self._has_warned or np.allclose(inputs, self._initial):  # PyMC's probe of the shapes
            return
        [sigma], _ = self._density.emulator.uncertainty(inputs[None])
        is_far = log_trust < -3 or sigma > max(_UNSURE, 5 * self._usual)
        self._n_seen, self._n_far = self._n_seen + 1, self._n_far + is_far
        if is_far and self._n_far > _STRAYS * self._n_seen:
            self._has_warned = True
            warnings.warn(
                f"The inputs {inputs} are far from the runs, so the emulator's answers may be "
                "badly wrong. It is good where the posterior lies, and not at prior draws.",
                GPHMCWarning,
                stacklevel=1,
            )


def _has_same_data(site: Site, args: Sequence[Array], values: Array) -> bool:
    is_alike = [arg.shape for arg in args] == [arg.shape for arg in site.args]
    return is_alike and np.allclose(
        values[site.is_fixed], flat(site.args)[site.is_fixed], equal_nan=True
    )


@own_algebra()
def predict(density: SurrogateDensity, runs: Runs, args: Sequence[Any]) -> tuple[Any, Any]:
    """The outputs' means and standard deviations, for arguments with any leading axes."""
    partition, shapes = density.factorisation.partition, density.factorisation.output_shapes or ()
    own = partition.outputs[0].owner.inputs
    if len(args) == len(own) > len(partition.inputs) and set(own) >= set(partition.inputs):
        args = [args[own.index(tensor)] for tensor in partition.inputs]  # The rest are data.
    arrays, wanted = [np.asarray(arg, float) for arg in args], partition.input_shapes
    tails = [
        array.shape[max(0, array.ndim - len(shape)) :]
        for array, shape in zip(arrays, wanted, strict=False)
    ]
    if len(arrays) != len(wanted) or tails != wanted:
        raise ValueError(
            f"predict takes {len(wanted)} arguments, of shapes {wanted} after any leading axes, "
            f"and was given shapes {[array.shape for array in arrays]}."
        )
    rows = [a.reshape(*a.shape[: a.ndim - len(s)], -1) for a, s in zip(arrays, wanted, strict=True)]
    batch = np.broadcast_shapes(*(row.shape[:-1] for row in rows))
    inputs = np.concatenate(
        [np.broadcast_to(row, (*batch, row.shape[-1])) for row in rows], axis=-1
    )
    inputs = inputs.reshape(-1, inputs.shape[-1])

    def shaped(table: Array) -> Any:
        columns = split(np.arange(table.shape[1]), shapes)
        parts = [table[:, each].reshape((*batch, *each.shape)) for each in columns]
        return parts[0] if len(parts) == 1 else parts

    emulator = density.emulator
    return shaped(emulator.predict(inputs).outputs), shaped(emulator.spread(inputs, runs))
