"""From a trace to predictions under new conditions, for a few calls."""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm

from pymc_gphmc._arguments import count, own_stream
from pymc_gphmc._types import Array, FilePath, Seed
from pymc_gphmc._warning import warn
from pymc_gphmc.checks.announcement import log
from pymc_gphmc.checks.recorded import JITTER
from pymc_gphmc.checks.verdict import example, listed, printable
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.emulator.wide import MAX_RUNS, WideEmulator, space_filling
from pymc_gphmc.io.asked_runs import asked_frame, matched
from pymc_gphmc.io.given import names_in, runs_in
from pymc_gphmc.io.replay import open_evaluator
from pymc_gphmc.io.store import stored_names
from pymc_gphmc.io.tables import read_table
from pymc_gphmc.model.digests import rough
from pymc_gphmc.model.forward import posterior_of
from pymc_gphmc.model.layout import join, split
from pymc_gphmc.model.opaque import opaque_nodes
from pymc_gphmc.model.scenario import Scenario
from pymc_gphmc.simulator.evaluator import Evaluator
from pymc_gphmc.simulator.names import Shape, labels
from pymc_gphmc.simulator.runs import Runs

_CALLS_PER_INPUT = 10
_LEAST_CALLS = 20  # by default
_POOR = 0.1  # posterior standard deviations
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
) -> Any:
    """Predict variables that depend on a simulator under new conditions, at every draw of a trace.

    The simulator is called at a few draws, in one round, and is emulated at the others. **The
    result is approximate**: it carries the emulator's uncertainty, and a warning names any output
    that is emulated poorly.

    Parameters
    ----------
    trace : InferenceData or DataTree
        Its variables are matched with the model's by name.
    model : pymc.Model, optional
        With the new conditions: a blackbox that was added after the fit, or new ``pm.Data``. By
        default the model of the enclosing ``with`` block.
    var_names : str or list of str, optional
        Deterministics or random variables. By default those that depend on a simulator and are not
        in the trace or, if there are none, all that depend on one.
    max_calls : int, optional
        By default ten for each of the simulator's inputs and at least 20, or none beside `runs`.
    random_seed : int or numpy.random.Generator, optional
        The default is a fixed seed, so that a script asks for the same calls each time.
    store, executor, workers
        As for `explore`.
    runs : (inputs, outputs), DataFrame or path, optional
        Results of the simulator under the new conditions, such as those of the table from `ask`.
    ask : bool
        Make no call, and return a DataFrame of the `max_calls` runs to make: a column "run" with
        their numbers, and one for each input.

    Returns
    -------
    InferenceData or DataTree
        With a group `predictions`. Its coordinate ``held_out_error`` has, for each of the
        simulator's outputs, the emulator's error in posterior standard deviations.
    """
    model = pm.modelcontext(model)
    if (posterior := posterior_of(trace)) is None:
        raise TypeError(f"forecast needs a trace with a posterior, not {type(trace).__name__}.")
    rng = own_stream(random_seed)
    like = stored_names(store) or (None if runs is None else names_in(runs))
    scenario = Scenario(model, _chosen(model, trace, var_names), trace, like, rng)
    if unfitted := printable(", ".join(rv.name for rv in scenario.unfitted)):
        log.info("The trace lacks %s, which the forecast draws from the prior.", unfitted)
    n_calls = _n_calls(max_calls, scenario, has_runs=runs is not None and not ask)
    known = Runs() if runs is None else _given(runs, scenario)
    order = rng.permutation(len(scenario.inputs))
    candidates = scenario.inputs[order]
    if ask:
        rows = space_filling(candidates, known, n_calls)
        return asked_frame(order[rows], candidates[rows], scenario.simulator.names)
    if n_calls:
        evaluator = open_evaluator(
            scenario.simulator, store=store, executor=executor, workers=workers
        )
        with closing(evaluator):
            known = _extended(known, evaluator, candidates, n_calls)
    emulator = WideEmulator.fit(_good(known, scenario), MAX_RUNS)
    shapes = emulator.runs[0].shapes
    outputs = emulator.draws(scenario.inputs, rng)
    errors = emulator.error(scenario.inputs) / _spread(outputs, shapes)
    _warn_if_poor(errors, scenario, shapes)
    sizes = posterior.sizes["chain"], posterior.sizes["draw"]
    variables = _variables(scenario, outputs, shapes, rng)
    arrays = {name: each.reshape(*sizes, *each.shape[1:]) for name, each in variables.items()}
    result = pm.predictions_to_inference_data(arrays, model=model)
    coords = {dim: posterior[dim].values for dim in ("chain", "draw")}
    coords |= {
        "emulated": labels(scenario.result_names, shapes),
        "held_out_error": ("emulated", errors),
    }
    result.predictions.coords.update(coords)
    result.predictions.attrs.update(approximate=1, n_runs=len(known))
    return result


def _chosen(model: pm.Model, trace: Any, var_names: str | Sequence[str] | None) -> list[str]:
    if var_names is None:
        variables = model.deterministics + model.basic_RVs
        fitted = [rv for rv in model.free_RVs if rv.name in posterior_of(trace)]
        names = [each.name for each in variables if opaque_nodes([each], fitted)]
        old = {*posterior_of(trace).data_vars, *getattr(trace, "observed_data", ())}
        return [name for name in names if name not in old] or names
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    if unknown := [name for name in names if name not in model.named_vars]:
        raise ValueError(
            f"The model has no variable called {unknown[0]!r}. To forecast a blackbox's result, "
            "give it a name with pm.Deterministic."
        )
    return names


def _n_calls(max_calls: int | None, scenario: Scenario, *, has_runs: bool) -> int:
    n_inputs = scenario.simulator.n_inputs
    if n_inputs > MAX_DENSE:
        raise ValueError(
            f"The simulator has {n_inputs} inputs, and the limit of forecast is {MAX_DENSE}. Use "
            "pm.sample_posterior_predictive on a thinned trace, at a call for each draw."
        )
    if max_calls is None:
        return 0 if has_runs else max(_CALLS_PER_INPUT * n_inputs, _LEAST_CALLS)
    return count("max_calls", max_calls, 0 if has_runs else n_inputs + 3, MAX_RUNS)


def _given(runs: Any, scenario: Scenario) -> Runs:
    """A run's number is that of its draw."""
    simulator = scenario.simulator
    table = read_table(runs, simulator.names, simulator.declared_shapes(), may_number=True)
    return runs_in(
        table, table.inputs if table.numbers is None else matched(table, scenario.inputs)
    )


def _extended(known: Runs, evaluator: Evaluator, candidates: Array, n_calls: int) -> Runs:
    """With the stored runs of other forecasts, and new ones at some of the `candidates`."""
    key = f"forecast {n_calls} {len(known)} {rough(candidates[:8])}"
    known = Runs([*known, *(run for run in evaluator.inherit(key) if run.phase == _PHASE)])
    inputs = candidates[space_filling(candidates, known, n_calls)]
    return Runs([*known, *evaluator.noting(key, {}).evaluate(inputs, _PHASE)])


def _good(runs: Runs, scenario: Scenario) -> Runs:
    """Those with any finite output. The others are warned of."""
    is_good = np.array([run.outputs is not None and np.isfinite(run.outputs).any() for run in runs])
    simulator = scenario.simulator
    news = f"{len(runs) - is_good.sum()} of the {len(runs)} runs of {simulator.name} failed."
    if not is_good.all():
        run = runs[is_good.argmin()]
        news += example(replace(run, failure=run.failure or "NaN"), simulator.names)
    if is_good.sum() < (n_least := simulator.n_inputs + 3):
        raise ValueError(printable(f"A forecast needs {n_least} good runs at other inputs. {news}"))
    if not is_good.all():
        news += " The forecast at such draws is emulated from the other runs, and may be wrong."
        warn(printable(news))
    return runs.take(np.flatnonzero(is_good))


def _variables(
    scenario: Scenario, outputs: Array, shapes: Sequence[Shape], rng: np.random.Generator
) -> dict[str, Array]:
    """The calls are paid for by now, so the simulator's results outlive any fault of the model."""
    results = scenario.results(outputs, shapes)
    try:
        return scenario.variables([*results.values()], rng)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        message = f"The forecast has only the simulator's results, as the model raised: {cause}"
        warn(printable(message))
        return results


def _spread(outputs: Array, shapes: Sequence[Shape]) -> Array:
    """Each output's standard deviation, but no less than a solver's error in its result may be."""
    known = np.ma.masked_invalid(outputs)
    sizes = split(np.abs(known.filled(0)).max(axis=0), shapes)
    least = join(np.full_like(each, JITTER * each.max(initial=1e-290)) for each in sizes)
    return np.maximum(known.std(axis=0).filled(0), least)


def _warn_if_poor(errors: Array, scenario: Scenario, shapes: Sequence[Shape]) -> None:
    names = labels(scenario.result_names, shapes)
    readers = scenario.readers(shapes)
    if poor := [i for i in np.argsort(-errors) if errors[i] > _POOR and readers[i]]:
        variables = ", ".join(dict.fromkeys(name for i in poor for name in readers[i]))
        message = (
            f"The forecast of {variables} is poor. The emulator's held-out error, in posterior "
            f"standard deviations, is {listed([f'{errors[i]:.2g} for {names[i]}' for i in poor])}."
            " Raise max_calls or, if the output has a threshold, have the simulator return the "
            "smooth quantity behind it, and apply the threshold in the model."
        )
        warn(printable(message))
