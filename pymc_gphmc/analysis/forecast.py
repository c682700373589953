"""Predict under new conditions at every draw of a trace, for a few calls."""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pymc_gphmc.analysis.forecast_checks import (
    POOR,
    added_error,
    coverage_warnings,
    emulator_warnings,
    relative_error,
    smallest_probability,
    variable_errors,
)
from pymc_gphmc.analysis.forecast_outputs import EmulatedOutputs
from pymc_gphmc.analysis.forecast_real import real_forecast
from pymc_gphmc.analysis.forecast_runs import AskedDraws
from pymc_gphmc.common.arguments import as_list, count, independent_rng
from pymc_gphmc.common.hashes import digest
from pymc_gphmc.common.messages import listed, log, printable, warn
from pymc_gphmc.common.types import Array, FilePath, Seed
from pymc_gphmc.diagnostics.verdict import example
from pymc_gphmc.emulator.global_emulator import MAX_RUNS
from pymc_gphmc.emulator.outputs import imputed
from pymc_gphmc.emulator.space_filling import CALLS_PER_INPUT, Levels
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.execution.spot_check import change_at_extremes
from pymc_gphmc.execution.stored_evaluator import open_evaluator
from pymc_gphmc.model.forward import posterior_of
from pymc_gphmc.model.levels import categorical_variables
from pymc_gphmc.model.opaque import opaque_nodes
from pymc_gphmc.model.scenario import Scenario
from pymc_gphmc.runs.run import SENTINEL, Runs, flat
from pymc_gphmc.runs.store.store import stored_names
from pymc_gphmc.runs.tables.asked import asked_frame
from pymc_gphmc.runs.tables.table import names_in

_MIN_DEFAULT_CALLS = 20  # the fewest calls that are made by default
_REAL_CALLS = 200  # by default, where the draws between the calls cannot be emulated
_MAX_NAN_SHARE = 0.25  # the share of runs up to which a NaN among the outputs is a failure
_PHASE = "forecast"


def forecast(
    trace: Any,
    model: pm.Model | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    max_calls: int | None = None,
    random_seed: Seed = None,
    store: FilePath | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    runs: Any = None,
    ask: bool = False,
    labels: bool = False,
) -> Any:
    """Predict variables that depend on a simulator under new conditions, at every draw of a trace.

    The simulator is called at a few draws, in one round, and is emulated at the others. **The
    result is approximate**: it carries the emulator's uncertainty, and a warning names any variable
    that is emulated poorly, and whatever else the runs leave unknown. With over 64 inputs nothing
    is emulated, and the result has only a random `max_calls` of the draws.

    Parameters
    ----------
    trace : InferenceData or DataTree
        The fitted draws. Variables are matched with the model's by name, and values by label.
    model : pymc.Model, optional
        The model with the new conditions: a blackbox that was added after the fit, or new
        ``pm.Data``. By default the model of the enclosing ``with`` block.
    var_names : str or list of str, optional
        Deterministics or random variables. By default those that depend on a simulator and are not
        in the trace or, if there are none, all that depend on one.
    max_calls : int, optional
        How many new runs to make. By default ten for each of the simulator's inputs, or for each
        level of a categorical one, at least 20, and 200 with over 64 inputs. If `runs` are given,
        the default is none.
    random_seed : int or numpy.random.Generator, optional
        The default is a fixed seed.
    store, executor, workers
        As for `explore`.
    runs : (inputs, outputs), DataFrame or path, optional
        Results of the simulator under the new conditions, such as those of the table from `ask`.
    ask : bool
        Make no call, and return a DataFrame of the `max_calls` runs to make: a column "run" with
        their numbers, and one for each input.
    labels : bool
        Name those columns by the model's coords, as in ``k[sand]``, and not by position.

    Returns
    -------
    InferenceData or DataTree
        The forecast is in the group `predictions`. Its coordinate ``held_out_error`` has, for each
        of the simulator's outputs, the emulator's error in posterior standard deviations. Each
        variable has its own largest error in an attribute of that name. The group's attribute
        ``smallest_probability`` is the probability of the rarest event that the runs can rule out.
        Two more groups serve `data_worth`: `parameters` has the fitted variables at the same draws,
        and `without_added_error` has the forecast from the emulator's mean alone.
    """
    model = pm.modelcontext(model)
    if (posterior := posterior_of(trace)) is None:
        raise TypeError(f"forecast needs a trace with a posterior, not {type(trace).__name__}.")
    rng = independent_rng(random_seed)
    like = stored_names(store) or (None if runs is None else names_in(runs))
    scenario = Scenario(model, _forecast_names(model, trace, var_names), trace, like, rng)
    if unfitted := printable(", ".join(rv.name for rv in scenario.unfitted)):
        log.info("The trace lacks %s, which the forecast draws from the prior.", unfitted)
    if scenario.outdated:
        warn(
            f"The priors of {listed(scenario.outdated)} read other pm.Data than in the fit, so the "
            "forecast draws them afresh. To keep their fitted draws, pass trace.posterior."
        )
    simulator = scenario.simulator
    levels = Levels.of(scenario.inputs, scenario.is_nominal)
    n_calls = _n_calls(max_calls, scenario, levels, has_runs=runs is not None, ask=ask)
    asked = AskedDraws(simulator, scenario.inputs, levels)
    known = Runs() if runs is None else _with_failures_marked(asked.read(runs), scenario)
    if ask:
        rows = np.sort(asked.next(n_calls, known))
        return asked_frame(asked.numbers[rows], asked.inputs[rows], simulator.names, labels=labels)
    if n_calls:
        with closing(
            open_evaluator(
                simulator, recheck=_PHASE, store=store, executor=executor, workers=workers
            )
        ) as evaluator:
            known = _with_new_runs(known, evaluator, asked, n_calls)
    elif missing := [*map(str, asked.missing(known))]:
        warn(
            f"Runs that were asked for are missing, such as {listed(missing)}. If the slow ones "
            "were lost, the forecast lacks what made them slow. ask=True beside runs= asks again."
        )
    parameters = xr.Dataset(
        {name: posterior[name] for name in scenario.fitted}, attrs=posterior.attrs
    )
    for name in {*scenario.fitted} & {*categorical_variables(model)}:
        parameters[name] = parameters[name].assign_attrs(is_category=1)
    if asked.is_random:
        good = _successful_runs(known, scenario, 1, "leaves out such draws")
        return real_forecast(model, scenario, asked, good, parameters, rng)
    n_least = min(simulator.n_inputs + 3, len(asked.inputs))
    good = _successful_runs(known, scenario, n_least, "emulates such draws from the other runs")
    outputs, versions, errors = _emulate(scenario, good, levels, rng)
    for message in (
        *emulator_warnings(scenario, good, levels, errors),
        *coverage_warnings(scenario, known.inputs, levels),
    ):
        warn(printable(message))
    result, plain = (_labelled(variables, model, posterior) for variables in versions)
    coords = {
        "emulated": scenario.output_labels(good[0].shapes),
        "held_out_error": ("emulated", flat(_result_errors(scenario, outputs, good).values())),
    }
    predictions = result.predictions
    predictions.coords.update(coords)
    probability = smallest_probability(scenario, good, levels)
    predictions.attrs.update(approximate=1, n_runs=len(known), smallest_probability=probability)
    for name, error in errors.items():
        predictions[name].attrs["held_out_error"] = error
        version = plain.predictions[name]
        version.attrs["largest_added_error"] = added_error(predictions[name], version)
    result["parameters"] = parameters
    result["without_added_error"] = plain.predictions
    return result


def _labelled(variables: dict[str, Array], model: pm.Model, posterior: Any) -> Any:
    """Return a trace whose `predictions` are the `variables` (n, ...) at the posterior's draws."""
    sizes = (posterior.sizes["chain"], posterior.sizes["draw"])
    arrays = {name: each.reshape(*sizes, *each.shape[1:]) for name, each in variables.items()}
    result = pm.predictions_to_inference_data(arrays, model=model)
    result.predictions.coords.update({dim: posterior[dim].values for dim in ("chain", "draw")})
    return result


def _forecast_names(
    model: pm.Model, trace: Any, var_names: str | Sequence[str] | None
) -> list[str]:
    """Return the names of the variables to forecast: `var_names`, checked, or else the default."""
    if var_names is None:
        variables = model.deterministics + model.basic_RVs
        fitted = [rv for rv in model.free_RVs if rv.name in posterior_of(trace)]
        names = [each.name for each in variables if opaque_nodes([each], fitted)]
        old = {*posterior_of(trace).data_vars, *getattr(trace, "observed_data", ())}
        return [name for name in names if name not in old] or names
    names = as_list(var_names)
    if unknown := [name for name in names if name not in model.named_vars]:
        raise ValueError(
            f"The model has no variable called {unknown[0]!r}. To forecast a blackbox's result, "
            "give it a name with pm.Deterministic."
        )
    return names


def _n_calls(
    max_calls: int | None, scenario: Scenario, levels: Levels, *, has_runs: bool, ask: bool
) -> int:
    """Return the number of calls to make or to ask for: `max_calls`, checked, or the default."""
    n_inputs = scenario.simulator.n_inputs
    if n_inputs > MAX_DENSE:
        usual = 0 if has_runs and not ask else _REAL_CALLS
        return count("max_calls", usual if max_calls is None else max_calls, int(not has_runs))
    if max_calls is None:
        n_features = levels.encoded(scenario.inputs[:1]).size
        n_calls = min(max(CALLS_PER_INPUT * n_features, _MIN_DEFAULT_CALLS), MAX_RUNS)
        return 0 if has_runs and not ask else n_calls
    return count("max_calls", max_calls, 0 if has_runs else n_inputs + 3, MAX_RUNS)


def _with_new_runs(known: Runs, evaluator: Evaluator, asked: AskedDraws, n_calls: int) -> Runs:
    """Return the `known` runs, the stored runs of other forecasts, and up to `n_calls` new runs.

    A few known runs are repeated first, to test that they come from this simulator.
    """
    if change := change_at_extremes(known, evaluator.unstored()):
        raise ValueError(
            f"The runs do not come from {evaluator.simulator.name} as it is now: {change} "
            "Check their units and the order of the outputs, or leave runs= out."
        )
    key = f"forecast {n_calls} {len(known)} {digest(asked.numbers[:8])}"
    known = Runs([*known, *(run for run in evaluator.inherit(key) if run.phase == _PHASE)])
    inputs = asked.inputs[asked.next(n_calls, known)]
    return Runs([*known, *evaluator.with_plan(key, {}).evaluate(inputs, _PHASE)])


def _successful_runs(runs: Runs, scenario: Scenario, n_least: int, treatment: str) -> Runs:
    """Return the runs that did not fail. Warn of any that did, and raise if too few are left."""
    runs = _with_failures_marked(runs, scenario)
    simulator = scenario.simulator
    good = Runs(run for run in runs if not run.failure)
    message = f"{len(runs.failures)} of the {len(runs)} runs of {simulator.name} failed."
    message += example(runs.failures[0], simulator.names) if runs.failures else ""
    if len(good) < n_least:
        raise ValueError(
            printable(f"A forecast needs {n_least} good runs at other inputs. {message}")
        )
    if runs.failures:
        message += f" The forecast {treatment}, and may be wrong."
        warn(printable(message))
    return good


def _with_failures_marked(runs: Runs, scenario: Scenario) -> Runs:
    """Return `runs`, with those marked as failed that have NaN or a fill value for an output.

    An output that no variable reads, or that many runs lack, may well be undefined on purpose, and
    so does not fail a run.
    """
    if not (returned := Runs(run for run in runs if not run.failure)):
        return runs
    sizes = np.abs(returned.outputs)
    is_read = scenario.is_read(returned[0].shapes)
    lacks = ~np.isfinite(sizes)
    usual = np.max(sizes, axis=0, where=sizes < -SENTINEL, initial=-1)
    is_fill = (sizes >= np.maximum(-SENTINEL, 1e6 * usual)) & (usual >= 0) & is_read & ~lacks
    is_blank = lacks.all(axis=1)
    has_gap = lacks[:, is_read & ~lacks.all(axis=0)].any(axis=1) & ~is_blank
    causes = np.select(
        [is_fill.any(axis=1), is_blank | has_gap & (has_gap.mean() <= _MAX_NAN_SHARE)],
        ["a fill value", "NaN"],
        "",
    )
    pairs = zip(returned, causes, strict=True)
    return Runs([*runs.failures, *(replace(run, failure=cause or None) for run, cause in pairs)])


def _emulate(
    scenario: Scenario, runs: Runs, levels: Levels, rng: np.random.Generator
) -> tuple[EmulatedOutputs, list[dict[str, Array]], dict[str, float]]:
    """Return the emulated outputs, the forecast variables, and each variable's error.

    The variables come in two versions, with and without the emulator's added error, that share the
    model's own noise. A random simulator's scatter is real, and so stays in both.

    The calls are paid for by now. So if the model raises, the simulator's results are returned in
    place of the variables.
    """
    outputs = EmulatedOutputs.of(runs, scenario.inputs, levels, rng)
    shapes = runs[0].shapes

    def versions() -> list[Array]:
        return [
            outputs.random,
            outputs.random if scenario.simulator.is_stochastic else outputs.mean,
        ]

    try:
        errors = variable_errors(scenario, outputs, runs)
        if max(errors.values()) > POOR and outputs.mean.shape[1] > 1:
            # A small difference of outputs is a principal component, and gets a kernel to itself.
            basis = make_pipeline(StandardScaler(), PCA(svd_solver="full"))
            other = EmulatedOutputs.of(runs, scenario.inputs, levels, rng, basis)
            its_errors = variable_errors(scenario, other, runs)
            old, new = np.array([[*errors.values()], [*its_errors.values()]])
            if new.max() < max(old.max() / 2, POOR) and np.all(new <= np.maximum(old, POOR)):
                outputs = other
                errors = its_errors
        seen = imputed(runs.outputs)
        variables = [
            scenario.variables(each, _with_usual_bounds(each, seen), shapes, deepcopy(rng))
            for each in versions()
        ]
        return outputs, variables, errors
    except Exception as error:
        cause = str(error).partition("\n")[0]
        message = f"The forecast has only the simulator's results, as the model raised: {cause}"
        warn(printable(message))
        errors = {
            k: each.max(initial=0) for k, each in _result_errors(scenario, outputs, runs).items()
        }
        return outputs, [scenario.results(each, shapes) for each in versions()], errors


def _with_usual_bounds(outputs: Array, seen: Array) -> Array:
    """Return `outputs`, kept above zero or below one in each column where all `seen` are."""
    low = seen.min(axis=0)
    high = seen.max(axis=0)
    outputs = np.where((low >= 0) & (outputs < 0), low / 2, outputs)
    return np.where((high <= 1) & (outputs > 1), (1 + high) / 2, outputs)


def _result_errors(scenario: Scenario, outputs: EmulatedOutputs, runs: Runs) -> dict[str, Array]:
    """Return the `relative_error` of each number in each of the simulator's results, by name."""
    results = [scenario.results(each, runs[0].shapes) for each in outputs]
    return {
        name: relative_error(EmulatedOutputs(*(each[name] for each in results)))
        for name in results[0]
    }
