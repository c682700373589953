"""Explore a model's posterior, and return its `Surrogate`."""

from concurrent.futures import Executor
from typing import Any

import pymc as pm

from pymc_gphmc.api.explorer import explore_afresh
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.arguments import MAX_STARTS, count, independent_rng
from pymc_gphmc.common.messages import log
from pymc_gphmc.common.types import FilePath, Seed
from pymc_gphmc.diagnostics.announcement import announce
from pymc_gphmc.emulator.subspace import MAX_DENSE
from pymc_gphmc.execution.recovery import attaching_runs_to_errors
from pymc_gphmc.execution.spot_check import spot_check
from pymc_gphmc.execution.stored_evaluator import StoredEvaluator, open_evaluator
from pymc_gphmc.learning.structure import FEW_INPUTS, check_dimensions
from pymc_gphmc.model.factorisation import Emulate, Factorisation
from pymc_gphmc.model.inverse import locate
from pymc_gphmc.model.starts import point_or_trace
from pymc_gphmc.posterior.given_runs import distinct_runs
from pymc_gphmc.posterior.true_density import TrueDensity
from pymc_gphmc.runs.run import Runs
from pymc_gphmc.runs.store.store import stored_names
from pymc_gphmc.runs.tables.table import RunTable, names_in, read_table

MAX_OUTPUTS = 1_000_000


def explore(
    model: pm.Model | None = None,
    *,
    max_calls: int | None = None,
    initvals: Any = None,
    rng: Seed = None,
    progressbar: bool = True,
    emulate: Emulate = None,
    starts: int | None = None,
    store: FilePath | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    runs: Any = None,
) -> Surrogate:
    """Find a model's posterior, and return a surrogate that is accurate there.

    Parameters
    ----------
    model : pymc.Model, optional
        By default the model of the enclosing ``with`` block.
    max_calls : int, optional
        The most calls to make. All are made, unless the error becomes negligible first. By default
        exploration stops when more calls would not pay for themselves within 4,000 exact draws.
    initvals : dict, list of dict or trace, optional
        Where the first search starts, in the form that `pymc.sample` takes. Of a list with an
        entry for each chain, the first is used. The trace of an earlier study is matched by
        variable name. Either is only a hint, and the search is as wide as without it.
    rng : int or numpy.random.Generator, optional
        The default is a fixed seed, so that a script gives the same surrogate each time.
    progressbar : bool
        Whether to show the calls as they are made.
    emulate : "loglik", tensor, name of a Deterministic, or list of tensors, optional
        What to emulate. By default the outputs of the model's opaque Ops or, if it has none,
        the log-likelihood.
    starts : int, optional
        How many searches for modes to make. By default 5 to 16 as their cost allows, and more
        if they find several.
    store : path, optional
        A SQLite file that keeps every call, so that an interrupted or changed script reuses them.
    executor : concurrent.futures.Executor, optional
        Runs the calls, many at once.
    workers : int, optional
        How many calls run at once: in local processes, unless `executor` is given.
    runs : (inputs, outputs), DataFrame, path, or the result of `read_store`, optional
        Earlier runs of the simulator, to learn from. With them, `max_calls` may be 0.
    """
    max_calls = count("max_calls", max_calls, least=int(runs is None))
    starts = count("starts", starts, most=MAX_STARTS)
    like = stored_names(store) or (None if runs is None else names_in(runs))
    point, trace = point_or_trace(initvals)
    factorisation = Factorisation(pm.modelcontext(model), emulate, point, like)
    check_size(factorisation, max_calls or None)
    simulator = factorisation.simulator
    table = None if runs is None else read_table(runs, simulator.names, simulator.declared_shapes())
    given = _usable_runs(factorisation.compile(), table, max_calls) if table else Runs()
    log.info("GPHMC emulates %s (%d inputs).", factorisation.subject, simulator.n_inputs)
    evaluator = open_evaluator(simulator, store=store, executor=executor, workers=workers)
    true_density = TrueDensity(factorisation.compile(), evaluator)
    change, n_spent = spot_check(given if max_calls != 0 else (), evaluator.unstored())
    if change:
        raise ValueError(
            f"The runs do not come from {simulator.name} as it is now: {change} "
            "Check their units and the order of the outputs, or leave runs= out."
        )
    if table and isinstance(evaluator, StoredEvaluator):
        evaluator.store.add_all([], table.columns)
    return explore_density(
        true_density,
        rng,
        known=given,
        n_spent=n_spent,
        trace=trace,
        max_calls=max_calls,
        starts=starts,
        progressbar=progressbar,
    )


def explore_density(true_density: TrueDensity, rng: Seed = None, **options: Any) -> Surrogate:
    """Return a surrogate for a factorised model. The options are those of `explore_afresh`."""
    with attaching_runs_to_errors(true_density.evaluator):
        exploration = explore_afresh(true_density, independent_rng(rng), **options)
        announce(exploration)
    return Surrogate(exploration, true_density)


def _usable_runs(factorisation: Factorisation, table: RunTable, max_calls: int | None) -> Runs:
    """Return the table's runs that the prior allows, and refuse a table with too few good ones."""
    runs = distinct_runs(factorisation, table)
    reached = [run for _, run in locate(factorisation, runs, factorisation.initial)]
    n_good = sum(not run.failure for run in reached)
    if n_good < (least := 1 if max_calls != 0 else factorisation.simulator.n_inputs + 3):
        raise ValueError(
            f"Of {len(runs)} runs, {n_good} have outputs and lie where the prior allows. At least "
            f"{least} must. Check the table's units, or leave runs= out."
        )
    if n_outside := len(runs) - len(reached):
        log.info("%d of the runs lie outside the prior, and are not used.", n_outside)
    return Runs(reached)


def check_size(factorisation: Factorisation, max_calls: int | None) -> None:
    """Refuse a model that is too large or wholly discrete, or a `max_calls` that is too small."""
    n_inputs = min(factorisation.simulator.n_inputs, factorisation.layout.size)
    is_one_number = factorisation.output_ndims == [0]
    if not factorisation.layout.continuous.any():
        raise ValueError("The model has no continuous variable. Use PyMC's discrete step methods.")
    check_dimensions(factorisation, has_blocks=n_inputs > FEW_INPUTS and not is_one_number)
    if n_inputs > MAX_DENSE and is_one_number and not factorisation.offers_jacobian(1):
        raise ValueError(
            f"GPHMC would have to emulate one number in {n_inputs} inputs with no gradient, and "
            f"the limit for that is {MAX_DENSE}. Have the simulator return its predictions, or a "
            "log-likelihood for each subject, or give its gradient."
        )
    if (n_outputs := factorisation.simulator.least_outputs()) > MAX_OUTPUTS:
        raise ValueError(
            f"GPHMC would have to emulate {n_outputs:,} outputs, and the limit is {MAX_OUTPUTS:,}. "
            "Return only what the likelihood reads, or pass emulate='loglik'."
        )
    if max_calls is not None and max_calls < (least := 2 * min(n_inputs, MAX_DENSE) + 6):
        raise ValueError(
            f"max_calls={max_calls} is too small to fit a surrogate in {n_inputs} inputs. Allow "
            f"at least {least}; about {50 * (min(n_inputs, MAX_DENSE) + 2)} is a good budget."
        )
