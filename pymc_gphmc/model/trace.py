"""Positions drawn from a surrogate, as the trace that `pm.sample` would have returned."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import pymc as pm
import xarray as xr
from pymc.backends import NDArray
from pymc.backends.base import MultiTrace

from pymc_gphmc._types import Array, GPHMCWarning
from pymc_gphmc.model.factorisation import Factorisation


def surrogate_trace(
    factorisation: Factorisation,
    positions: Array,
    quantities_at: Callable[[Array], dict[str, Array]],
    stats: Mapping[str, Array],
    attrs: Mapping[str, Any],
) -> Any:
    """A trace of `positions` (chain, draw, D), with the variables that `quantities_at` gives."""
    samples = list(map(quantities_at, positions))
    if left_out := factorisation.unlearnt:
        warnings.warn(
            f"The trace leaves out {', '.join(left_out)}, which would cost a call for each draw. "
            "Use pm.compute_deterministics on a few of the draws.",
            GPHMCWarning,
            stacklevel=3,
        )
    chains = [_chain(factorisation.model, each, index) for index, each in enumerate(samples)]
    trace = pm.to_inference_data(MultiTrace(chains), model=factorisation.model)
    dims = "chain", "draw"
    coords = {dim: trace.posterior[dim].values for dim in dims}
    trace["sample_stats"] = xr.Dataset({k: (dims, v) for k, v in stats.items()}, coords)
    trace.posterior.attrs.update(attrs)
    return trace


def _chain(model: pm.Model, samples: dict[str, Array], index: int) -> NDArray:
    chain = NDArray(
        model=model,
        vars=[model[name] for name in samples],
        fn=tuple,  # nothing is recorded point by point, and PyMC's own would call the simulator
        var_shapes={name: value.shape[1:] for name, value in samples.items()},
        var_dtypes={name: value.dtype for name, value in samples.items()},
    )
    chain.setup(0, index)
    chain.samples = samples
    chain.draw_idx = len(next(iter(samples.values())))
    return chain
