"""Evaluate a model forwards from a trace's draws, one at a time and with no compiler."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.pytensorf import find_rng_nodes
from pytensor import shared
from pytensor.compile.mode import Mode
from pytensor.graph import Variable

from pymc_gphmc.common.types import Array
from pymc_gphmc.model.graph import cut_at, plain
from pymc_gphmc.model.layout import Layout
from pymc_gphmc.model.opaque import opaque_nodes
from pymc_gphmc.runs.names import Shape, fits


def interpreted(
    inputs: Sequence[Variable], outputs: Sequence[Variable], rng: np.random.Generator | None = None
) -> Any:
    """Return an uncompiled function of `inputs` that draws its random variables at every call.

    The function has generators of its own, as PyMC would reseed those of the user's model.
    """
    own = {each: shared(np.random.default_rng(0)) for each in find_rng_nodes(outputs)}
    options = {"mode": Mode("py", "fast_compile"), "on_unused_input": "ignore"}
    seed = rng and int(rng.integers(2**62))
    return pm.compile(
        list(inputs), cut_at(outputs, own), seed, allow_input_downcast=True, **options
    )


def tolerant(function: Any, shape: Shape) -> Callable[..., Array]:
    """Return a wrapper that gives `function`'s one result in this `shape`, or NaN if it raises."""

    def draw(*args: Array) -> Array:
        with suppress(Exception):  # A CustomDist may have no `random`, or a rate may be negative.
            return np.broadcast_to(function(*args)[0], shape).astype(float)
        return np.full(shape, np.nan)

    return draw


def forward(
    tensors: Sequence[Variable], given: Mapping[Variable, Array], rng: np.random.Generator
) -> list[Array]:
    """Return the values (n, ...) of `tensors`, at each of n values of the `given` variables."""
    rows = map(row_function(tensors, given, rng), *given.values())
    return list(map(np.array, zip(*rows, strict=True)))


def row_function(
    tensors: Sequence[Variable], given: Iterable[Variable], rng: np.random.Generator
) -> Any:
    """Return a function from one value of each `given` variable to the values of `tensors`."""
    stand_ins = {variable: variable.type() for variable in given}
    return interpreted([*stand_ins.values()], cut_at([*map(plain, tensors)], stand_ins), rng)


def posterior_of(trace: Any) -> Any:
    """Return a trace's posterior group, `trace` itself if it is such a group, or else None."""
    posterior = getattr(trace, "posterior", trace)
    return posterior if {"chain", "draw"} <= set(getattr(posterior, "dims", ())) else None


def draws_of(model: pm.Model, trace: Any) -> dict[Variable, Array]:
    """Return the draws (n, ...) of each free variable that the trace has, chain after chain."""
    posterior = posterior_of(trace)
    return {
        rv: np.concatenate(by_label(posterior[rv.name].transpose("chain", "draw", ...), model))
        for rv in model.free_RVs
        if rv.name in posterior.data_vars
    }


def by_label(array: xr.DataArray, model: pm.Model) -> Array:
    """Return the values of a trace's `array`, ordered by its variable's dims and coords in `model`.

    An axis is matched by label if both have labels for it, and the array has all of the model's.
    Any other axis is matched by position.
    """
    array = _transposed(array, model)
    for dim, places in _label_indices(array, model).items():
        array = array if -1 in places else array.isel({dim: places})
    return array.values


def lacks_labels(array: xr.DataArray, model: pm.Model) -> list[str]:
    """Return the dims along which a trace's `array` lacks some of the labels in `model`."""
    return [
        dim
        for dim, places in _label_indices(_transposed(array, model), model).items()
        if -1 in places
    ]


def _transposed(array: xr.DataArray, model: pm.Model) -> xr.DataArray:
    dims = model.named_vars_to_dims.get(array.name, ())
    return array.transpose(..., *dims) if set(dims) <= set(array.dims) else array


def _label_indices(array: xr.DataArray, model: pm.Model) -> dict[str, Array]:
    """Return, by dim, the index in `array` of each of the model's labels, or -1 if it is absent."""
    places: dict[str, Array] = {}
    dims = model.named_vars_to_dims.get(array.name, ())
    for own, dim in zip(reversed(array.dims), reversed(dims), strict=False):
        ours = array.get_index(own)
        theirs = pd.Index(model.coords.get(dim) or ())
        if len(theirs) and not ours.equals(theirs):
            found = ours.get_indexer(theirs) if ours.is_unique else np.array([-1])
            is_unlabelled = ours.equals(pd.RangeIndex(len(ours))) and (own != dim or max(found) < 0)
            places |= {} if is_unlabelled else {str(own): found}
    return places


def positions_in(
    trace: Any, model: pm.Model, layout: Layout, others: Array, rng: np.random.Generator
) -> Array:
    """Return positions (n, D) at n random draws of a trace, which may be that of another model.

    The rows of `others` (n, D) fill in any variable that the trace lacks or has in another shape,
    and any value that the prior now rules out.
    """
    draws = draws_of(model, trace)
    draws = {rv: each for rv, each in draws.items() if fits(each.shape[1:], rv.type.shape)}
    rows = np.resize(rng.permutation(len(next(iter(draws.values()), ()))), len(others))
    values = {model.rvs_to_values[rv].name: transformed(rv, model) for rv in draws}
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


def transformed(rv: Variable, model: pm.Model) -> Variable:
    """Return a free variable on its unconstrained scale."""
    transform = model.rvs_to_transforms[rv]
    return transform.forward(rv, *rv.owner.inputs) if transform else rv
