"""Run a model forwards from a trace's draws, one at a time and with no compiler."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
from pymc.pytensorf import find_rng_nodes
from pytensor import shared
from pytensor.compile.mode import Mode
from pytensor.graph import Variable

from pymc_gphmc._types import Array
from pymc_gphmc.model.graph import cut_at, plain
from pymc_gphmc.model.layout import Layout
from pymc_gphmc.model.opaque import opaque_nodes
from pymc_gphmc.simulator.names import Shape, fits


def interpreted(
    inputs: Sequence[Variable], outputs: Sequence[Variable], rng: np.random.Generator | None = None
) -> Any:
    """A function whose random variables are drawn afresh in every call.

    It has generators of its own, as PyMC would reseed those of the user's model.
    """
    own = {each: shared(np.random.default_rng(0)) for each in find_rng_nodes(outputs)}
    options = {"mode": Mode("py", "fast_compile"), "on_unused_input": "ignore"}
    seed = rng and int(rng.integers(2**62))
    return pm.compile(
        list(inputs), cut_at(outputs, own), seed, allow_input_downcast=True, **options
    )


def tolerant(function: Any, shape: Shape) -> Callable[..., Array]:
    """`function`, whose one result has this shape, or is NaN where it cannot be drawn."""

    def draw(*args: Array) -> Array:
        with suppress(Exception):  # A CustomDist may have no `random`, or a rate may be negative.
            return np.broadcast_to(function(*args)[0], shape).astype(float)
        return np.full(shape, np.nan)

    return draw


def forward(
    tensors: Sequence[Variable], given: Mapping[Variable, Array], rng: np.random.Generator
) -> list[Array]:
    """The values (n, ...) of `tensors`, at each of n values of the variables that are `given`."""
    stand_ins = {variable: variable.type() for variable in given}
    function = interpreted([*stand_ins.values()], cut_at([*map(plain, tensors)], stand_ins), rng)
    return list(map(np.array, zip(*map(function, *given.values()), strict=True)))


def posterior_of(trace: Any) -> Any:
    """The draws of a trace, or `trace` itself if it is such a dataset; otherwise None."""
    posterior = getattr(trace, "posterior", trace)
    return posterior if {"chain", "draw"} <= set(getattr(posterior, "dims", ())) else None


def draws_of(variables: Iterable[Variable], trace: Any) -> dict[Variable, Array]:
    """The draws (n, ...) of those `variables` that the trace has by name, chain after chain."""
    posterior = posterior_of(trace)
    arrays = {
        variable: posterior[variable.name].transpose("chain", "draw", ...).values
        for variable in variables
        if variable.name in posterior.data_vars
    }
    return {variable: np.concatenate(array) for variable, array in arrays.items()}


def positions_in(
    trace: Any, model: pm.Model, layout: Layout, others: Array, rng: np.random.Generator
) -> Array:
    """Positions (n, D) at n random draws of a trace, which may be that of another model.

    The rows of `others` (n, D) fill in any variable that it lacks, or has in another shape, and
    any value that the prior now rules out.
    """
    draws = draws_of(model.free_RVs, trace)
    draws = {rv: each for rv, each in draws.items() if fits(each.shape[1:], rv.type.shape)}
    rows = np.resize(rng.permutation(len(next(iter(draws.values()), ()))), len(others))
    values = {model.rvs_to_values[rv].name: _transformed(rv, model) for rv in draws}
    values = {name: value for name, value in values.items() if not opaque_nodes([value], draws)}
    with np.errstate(all="ignore"):
        arrays = values and forward([*values.values()], {v: draws[v][rows] for v in draws}, rng)
    positions = np.full_like(others, np.nan)
    for name, array in zip(values, arrays, strict=True):
        if array.shape[1:] == layout.shapes[layout.names.index(name)]:
            positions[:, layout.mask([name])] = array.reshape(len(others), -1)
    if not np.isfinite(positions).any():
        raise ValueError(
            "The trace has no draws that this model allows, of any of its variables: "
            f"{', '.join(rv.name for rv in model.free_RVs[:20])}. They go by name and shape."
        )
    return np.where(np.isfinite(positions), positions, others)


def _transformed(rv: Variable, model: pm.Model) -> Variable:
    transform = model.rvs_to_transforms[rv]
    return transform.forward(rv, *rv.owner.inputs) if transform else rv
