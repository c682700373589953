"""Positions drawn from a surrogate, as the trace that `pm.sample` would have returned."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends import NDArray
from pymc.backends.base import MultiTrace

from pymc_gphmc._compat import compile_function
from pymc_gphmc._types import Array, GPHMCWarning
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.opaque import opaque_nodes

_CHUNK = 2**21  # outputs that are held at once


def surrogate_trace(
    factorisation: Factorisation,
    positions: Array,
    outputs_at: Callable[[Array], Array],
    stats: Mapping[str, Array],
    attrs: Mapping[str, Any],
) -> Any:
    """A trace of `positions` (chain, draw, D), with `outputs_at` in the simulator's place."""
    names, quantities_at = compile_quantities(factorisation, outputs_at)
    if left_out := [name for name in factorisation.graph.quantities if name not in names]:
        warnings.warn(
            f"The trace leaves out {', '.join(left_out)}, which would cost a call for each draw. "
            "Use pm.compute_deterministics on a few of the draws.",
            GPHMCWarning,
            stacklevel=3,
        )
    chains = [
        _chain(factorisation.model, names, quantities_at(draws), i)
        for i, draws in enumerate(positions)
    ]
    trace = pm.to_inference_data(MultiTrace(chains), model=factorisation.model)
    dims = "chain", "draw"
    coords = {dim: trace.posterior[dim].values for dim in dims}
    trace["sample_stats"] = xr.Dataset({k: (dims, v) for k, v in stats.items()}, coords)
    trace.posterior.attrs.update(attrs)
    return trace


def compile_quantities(
    factorisation: Factorisation, outputs_at: Callable[[Array], Array]
) -> tuple[list[str], Callable[[Array], list[Array]]]:
    """The traced quantities that need no call, and a function from positions (B, D) to them."""
    x, z, tensors = factorisation.of_position_and_outputs(
        list(factorisation.graph.quantities.values())
    )
    free = {
        n: t
        for n, t in zip(factorisation.graph.quantities, tensors, strict=True)
        if not opaque_nodes([t])
    }
    function = compile_function([x, z], list(free.values()))

    def rows(positions: Array) -> Iterator[list[Array]]:
        n_chunks = min(len(positions), len(positions) * z.type.shape[0] // _CHUNK + 1)
        for chunk in np.array_split(positions, n_chunks):
            for values in map(function, chunk, outputs_at(chunk)):
                yield [value.copy() for value in values]  # A view would keep the chunk alive.

    return list(free), lambda positions: list(map(np.array, zip(*rows(positions), strict=True)))


def _chain(model: pm.Model, names: list[str], values: list[Array], index: int) -> NDArray:
    samples = dict(zip(names, values, strict=True))
    chain = NDArray(
        model=model,
        vars=[model[name] for name in names],
        fn=tuple,  # nothing is recorded point by point, and PyMC's own would call the simulator
        var_shapes={name: value.shape[1:] for name, value in samples.items()},
        var_dtypes={name: value.dtype for name, value in samples.items()},
    )
    chain.setup(0, index)
    chain.samples, chain.draw_idx = samples, len(values[0])
    return chain
