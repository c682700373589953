"""Forecast by real runs at a few random draws, where there are too many inputs to emulate."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_gphmc.analysis.forecast_runs import AskedDraws
from pymc_gphmc.common.messages import warn
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.model.scenario import Scenario
from pymc_gphmc.runs.run import Runs


def real_forecast(
    model: pm.Model,
    scenario: Scenario,
    asked: AskedDraws,
    runs: Runs,
    posterior: xr.Dataset,
    rng: np.random.Generator,
) -> Any:
    """Return the forecast at those draws of `posterior` that the successful `runs` were made at.

    They form one chain, and the coords `source_chain` and `source_draw` say which they were.
    """
    draws, rows = asked.answered(runs)
    if not len(draws):
        raise ValueError(
            f"With over {MAX_DENSE} inputs, a forecast needs runs at the draws that ask=True "
            "chooses from this trace, and none of these runs is at one."
        )
    outputs = runs.take(rows).outputs
    variables = scenario.variables(outputs, outputs, runs[0].shapes, rng, draws)
    arrays = {name: each[None] for name, each in variables.items()}
    result = pm.predictions_to_inference_data(arrays, model=model)
    chain, draw = np.divmod(draws, posterior.sizes["draw"])
    sources = {
        "source_chain": ("draw", posterior["chain"].values[chain]),
        "source_draw": ("draw", posterior["draw"].values[draw]),
    }
    result.predictions.coords.update(sources)
    places = {"chain": xr.Variable("draw", chain), "draw": xr.Variable("draw", draw)}
    parameters = posterior.drop_vars(places, errors="ignore").isel(places).expand_dims(chain=[0])
    result["parameters"] = parameters.assign_coords(sources | {"draw": range(len(draws))})
    n_runs = len(set(rows))
    probability = 1 - 0.05 ** (1 / n_runs)
    result.predictions.attrs.update(
        approximate=int(posterior.attrs.get("approximate", 0)),
        n_runs=n_runs,
        smallest_probability=probability,
    )
    if len(draws) < len(scenario.inputs):
        warn(
            f"The simulator has {scenario.simulator.n_inputs} inputs, too many to emulate, so the "
            f"forecast holds real runs at {len(draws):,} of the {len(scenario.inputs):,} draws. "
            f"They cannot rule out an event with a probability under {probability:.2g}. For more "
            "draws, raise max_calls."
        )
    return result
