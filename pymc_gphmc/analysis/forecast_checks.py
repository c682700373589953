"""How far a forecast can be trusted: the emulator's errors, and what the runs cannot show."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from pymc_gphmc.analysis.forecast_outputs import EmulatedOutputs
from pymc_gphmc.common.messages import listed
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.output_errors import JITTER
from pymc_gphmc.emulator.global_emulator import is_constant
from pymc_gphmc.emulator.space_filling import Levels, nearest
from pymc_gphmc.model.scenario import Scenario
from pymc_gphmc.runs.run import Runs

POOR = 0.1  # posterior standard deviations
_BEYOND = 0.1  # of the draws


@np.errstate(all="ignore")
def relative_error(versions: EmulatedOutputs, *, is_step: bool = False) -> Array:
    """The root mean square error of each number (k,), over its standard deviation.

    A value has the mean's error, of which the larger estimate is taken, and its own random one.
    A step is wholly wrong in the few draws next to it, however good the emulator. So its error
    is the mean absolute one over the mean absolute deviation, or over what sampling leaves unsure.
    """
    values = np.reshape(versions, (3, len(versions.mean), versions.mean[0].size)).astype(float)
    is_finite = np.isfinite(values)
    known = np.ma.array(np.where(is_finite, values, 0), mask=~is_finite)
    misses, drawn = known[1:] - known[0], known[2]
    error, spread = np.sqrt(np.mean(misses**2, axis=1)), drawn.std(axis=0)
    if is_step:
        error = abs(misses).mean(axis=1)
        unsure = 2 * spread / np.sqrt(len(drawn)) / POOR
        spread = np.maximum(abs(drawn - drawn.mean(axis=0)).mean(axis=0), unsure)
    spread = np.maximum(spread.filled(0), JITTER * abs(drawn.data).max(initial=1e-290))
    is_undefined = np.any(is_finite[2] != is_finite[0], axis=0)
    nearby, random = np.ma.filled(error, 0)
    return np.where(is_undefined, np.inf, np.hypot(np.maximum(nearby, random), random) / spread)


def variable_errors(scenario: Scenario, outputs: EmulatedOutputs, runs: Runs) -> dict[str, float]:
    """The largest `relative_error` in each variable."""
    errors = dict.fromkeys(scenario.names, 0.0)
    values = (scenario.judged(each, runs[0].shapes) for each in outputs)
    for (name, is_step), *versions in zip(scenario.judged_for, *values, strict=True):
        error = relative_error(EmulatedOutputs(*versions), is_step=is_step)
        errors[name] = float(error.max(initial=errors[name]))
    return errors


def smallest_probability(scenario: Scenario, runs: Runs, levels: Levels) -> float:
    """That of an event which random runs would have met with 95% certainty: the rule of three.

    Each run is weighted by the draws nearest to it, and counts as in Kish's effective size. Nor
    can the runs rule out one that lies beyond them all.
    """
    draws = scenario.inputs
    rows = nearest(draws, runs.inputs, levels)
    weights = np.bincount(rows) / len(draws)
    is_unknown = np.any(runs.inputs[rows] != draws, axis=1) | scenario.simulator.is_stochastic
    unmet = is_unknown.mean() * (1 - 0.05 ** np.sum(weights**2))
    return float(max(unmet, _beyond(draws, runs.inputs).sum(axis=0).max()))


def _beyond(draws: Array, tried: Array) -> Array:
    """The shares (2, d) of the `draws` that lie below, and above, all the inputs `tried`."""
    return np.mean([draws < tried.min(axis=0), draws > tried.max(axis=0)], axis=1)


def emulator_warnings(
    scenario: Scenario, runs: Runs, levels: Levels, errors: dict[str, float]
) -> Iterator[str]:
    """A message for each reason not to trust a forecast from these good `runs`."""
    simulator, shapes = scenario.simulator, runs[0].shapes
    names, is_read = scenario.output_labels(shapes), scenario.is_read(shapes)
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
            f"No run has varied {_named(names, is_flat)}, so the forecast "
            f"takes it for a constant. {caveat} If it has a threshold, have the simulator return "
            "the smooth quantity behind it."
        )
    if (is_patchy := ~is_finite.all(axis=0) & is_read).any():
        yield f"Many runs lack {_named(names, is_patchy)}, and so do the draws nearest to them."


def coverage_warnings(scenario: Scenario, tried: Array, levels: Levels) -> Iterator[str]:
    """A message if some draws have a level, or many a value, beyond the inputs `tried`."""
    names, draws = scenario.simulator.names.input_labels, scenario.inputs
    beyond = _beyond(draws, tried).max(axis=0)
    more = "so the forecast there is a guess. Add runs, with max_calls or ask=True beside runs=."
    if untried := levels.untried(tried, names):
        yield f"No run has {listed(untried)}, {more}"
    elif (is_far := beyond > _BEYOND).any():
        far = _named(names, is_far)
        yield f"{beyond.max():.0%} of the draws lie beyond the runs in {far}, {more}"


def _named(names: Sequence[str], mask: Array) -> str:
    return listed([*compress(names, mask)])
