"""Build the trace that `pm.sample` would have returned, from draws that it did not make."""

from collections.abc import Mapping, Sequence
from typing import Any

import pymc as pm
import xarray as xr
from pymc.backends import NDArray
from pymc.backends.base import MultiTrace

from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation


def trace_of(
    factorisation: Factorisation,
    samples: Sequence[dict[str, Array]],
    stats: Mapping[str, Array],
    attrs: Mapping[str, Any],
) -> Any:
    """Return a trace of each chain's `quantities`, with sample statistics (chain, draw, ...)."""
    if left_out := factorisation.quantities_needing_calls:
        warn(
            f"The trace leaves out {', '.join(left_out)}, which would cost a call for each draw. "
            "Use pm.compute_deterministics on a few of the draws."
        )
    chains = [_chain(factorisation.model, each, index) for index, each in enumerate(samples)]
    trace = pm.to_inference_data(MultiTrace(chains), model=factorisation.model)
    coords = {dim: trace.posterior[dim].values for dim in ("chain", "draw")}
    arrays = {k: ([*coords, f"{k}_dim_0"][: v.ndim], v) for k, v in stats.items()}
    trace["sample_stats"] = xr.Dataset(arrays, coords)
    trace.posterior.attrs.update(attrs)
    return trace


def _chain(model: pm.Model, samples: dict[str, Array], index: int) -> NDArray:
    chain = NDArray(
        model=model,
        vars=[model[name] for name in samples],
        fn=tuple,  # No point is recorded singly, and PyMC's default would call the simulator.
        var_shapes={name: value.shape[1:] for name, value in samples.items()},
        var_dtypes={name: value.dtype for name, value in samples.items()},
    )
    chain.setup(0, index)
    chain.samples = samples
    chain.draw_idx = len(next(iter(samples.values())))
    return chain
