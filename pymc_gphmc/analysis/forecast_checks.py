"""Measure a forecast's emulation error, and warn of what its runs cannot show."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
import xarray as xr

from pymc_gphmc.analysis.forecast_outputs import EmulatedOutputs
from pymc_gphmc.common.messages import listed
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.output_errors import JITTER
from pymc_gphmc.emulator.global_emulator import is_constant
from pymc_gphmc.emulator.space_filling import Levels, nearest
from pymc_gphmc.model.scenario import Scenario
from pymc_gphmc.runs.run import Runs

POOR = 0.1  # the error, in posterior standard deviations, above which a forecast is poor
_MAX_SHARE_BEYOND = 0.1  # the share of draws that may lie beyond the runs on one side of an input


@np.errstate(all="ignore")
def relative_error(versions: EmulatedOutputs, *, is_step: bool = False) -> Array:
    """Return the root mean square error of each number (k,), over its standard deviation.

    A forecast value has two errors, which add in quadrature: that of the emulator's mean, for which
    the larger of two estimates is taken, and the random error that was added to the mean.

    A step function of the outputs (`is_step`) is wholly wrong in the few draws next to the step,
    however good the emulator. Its error is therefore the mean absolute error, over the mean
    absolute deviation or, if that is larger, over a multiple of the Monte Carlo error.
    """
    values = np.reshape(versions, (3, len(versions.mean), versions.mean[0].size)).astype(float)
    is_finite = np.isfinite(values)
    known = np.ma.array(np.where(is_finite, values, 0), mask=~is_finite)
    deviations = known[1:] - known[0]
    drawn = known[2]
    error = np.sqrt(np.mean(deviations**2, axis=1))
    spread = drawn.std(axis=0)
    if is_step:
        error = abs(deviations).mean(axis=1)
        sampling_floor = 2 * spread / np.sqrt(len(drawn)) / POOR
        spread = np.maximum(abs(drawn - drawn.mean(axis=0)).mean(axis=0), sampling_floor)
    spread = np.maximum(spread.filled(0), JITTER * abs(drawn.data).max(initial=1e-290))
    is_undefined = np.any(is_finite[2] != is_finite[0], axis=0)
    nearby, random = np.ma.filled(error, 0)
    return np.where(is_undefined, np.inf, np.hypot(np.maximum(nearby, random), random) / spread)


def variable_errors(scenario: Scenario, outputs: EmulatedOutputs, runs: Runs) -> dict[str, float]:
    """Return the largest `relative_error` in each variable, by name."""
    errors = dict.fromkeys(scenario.names, 0.0)
    values = (scenario.noise_free_values(each, runs[0].shapes) for each in outputs)
    for (name, is_step), *versions in zip(scenario.noise_free_sources, *values, strict=True):
        error = relative_error(EmulatedOutputs(*versions), is_step=is_step)
        errors[name] = float(error.max(initial=errors[name]))
    return errors


def added_error(array: xr.DataArray, plain: xr.DataArray) -> float:
    """Return the largest finite difference between a variable and its `plain` version."""
    sizes = abs(array.variable.astype(float) - plain.variable).values
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0))


def smallest_probability(scenario: Scenario, runs: Runs, levels: Levels) -> float:
    """Return the probability of the rarest event that the runs can rule out.

    By the rule of three, that is an event which random runs would have met with 95% certainty. Each
    run is weighted by the draws nearest to it, and the runs count as Kish's effective sample size.
    The result is at least the share of draws that lie outside the runs' range in any one input.
    """
    draws = scenario.inputs
    rows = nearest(draws, runs.inputs, levels)
    weights = np.bincount(rows) / len(draws)
    is_unknown = np.any(runs.inputs[rows] != draws, axis=1) | scenario.simulator.is_stochastic
    unmet = is_unknown.mean() * (1 - 0.05 ** np.sum(weights**2))
    return float(max(unmet, _shares_beyond(draws, runs.inputs).sum(axis=0).max()))


def _shares_beyond(draws: Array, tried: Array) -> Array:
    """Return the shares (2, d) of the `draws` that lie below, and above, all the inputs `tried`."""
    return np.mean([draws < tried.min(axis=0), draws > tried.max(axis=0)], axis=1)


def emulator_warnings(
    scenario: Scenario, runs: Runs, levels: Levels, errors: dict[str, float]
) -> Iterator[str]:
    """Yield a message for each reason not to trust a forecast from these successful `runs`."""
    simulator = scenario.simulator
    shapes = runs[0].shapes
    names = scenario.output_labels(shapes)
    is_read = scenario.is_read(shapes)
    if poor := [name for name, error in errors.items() if error > POOR]:
        yield (
            f"The forecast of {listed(poor)} is poor: its held-out error is "
            f"{listed([f'{errors[name]:.2g}' for name in poor])} posterior standard deviations. "
            "Raise max_calls. If an output has a threshold, have the simulator return the smooth "
            "quantity behind it, and apply the threshold in the model."
        )
    probability = smallest_probability(scenario, runs, levels)
    caveat = (
        f"{len(runs)} runs cannot rule out an event with a probability under {probability:.2g}."
    )
    if simulator.is_stochastic:
        yield (
            f"{simulator.name} is random, and the forecast has only the outcomes that its runs "
            f"met. {caveat} Raise max_calls, or use pm.sample_posterior_predictive."
        )
    is_finite = np.isfinite(runs.outputs)
    is_read &= is_finite.any(axis=0)
    is_flat = is_constant(runs.outputs) & is_read
    if is_flat.any() and probability:
        yield (
            f"No run has varied {_names_in(names, is_flat)}, so the forecast "
            f"takes it for a constant. {caveat} If it has a threshold, have the simulator return "
            "the smooth quantity behind it."
        )
    if (is_patchy := ~is_finite.all(axis=0) & is_read).any():
        yield f"Many runs lack {_names_in(names, is_patchy)}, and so do the draws nearest to them."


def coverage_warnings(scenario: Scenario, tried: Array, levels: Levels) -> Iterator[str]:
    """Yield a message if the inputs `tried` miss a level, or if many draws lie beyond them."""
    names = scenario.simulator.names.input_labels
    draws = scenario.inputs
    beyond = _shares_beyond(draws, tried).max(axis=0)
    more = "so the forecast there is a guess. Add runs, with max_calls or ask=True beside runs=."
    if untried := levels.untried(tried, names):
        yield f"No run has {listed(untried)}, {more}"
    elif (is_far := beyond > _MAX_SHARE_BEYOND).any():
        far = _names_in(names, is_far)
        yield f"{beyond.max():.0%} of the draws lie beyond the runs in {far}, {more}"


def _names_in(names: Sequence[str], mask: Array) -> str:
    return listed([*compress(names, mask)])
