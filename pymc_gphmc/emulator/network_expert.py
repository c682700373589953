"""Fit an expert whose trend is a network. The network learns from all the runs, however far off."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.utils import gen_batches

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.expert import Expert, Hyperparameters
from pymc_gphmc.emulator.inputs import LOGARITHM, InputMap, plausible_kinds
from pymc_gphmc.emulator.network import Network
from pymc_gphmc.emulator.network_fitting import Examples, fit_network, reading
from pymc_gphmc.emulator.outputs import (
    IDENTITY,
    MOST_NUMBERS,
    Compression,
    Link,
    OutputMap,
    imputed,
)
from pymc_gphmc.emulator.trainer import Design
from pymc_gphmc.emulator.training import (
    ModeDraws,
    PosteriorSummary,
    deficits_of,
    guarded_expert,
    nearby_runs,
)
from pymc_gphmc.emulator.training_set import TrainingSet
from pymc_gphmc.runs.run import Runs

_N_FOR_KERNEL = 100  # The kernel takes what the network leaves, for which few runs are enough.


def train_with_network(
    runs: Runs,
    posterior: PosteriorSummary,
    n_runs: int,
    draws: ModeDraws,
    last: Hyperparameters | None,
) -> Expert:
    """Return an expert for all the modes, fitted to the first `n_runs` of the `runs`.

    The network goes on from the weights in `last`, if that is given.
    """
    rows = np.setdiff1d(np.arange(n_runs), posterior.foreign)
    is_own = np.isin(np.arange(len(runs)), rows)
    good = runs.take(rows[posterior.logp[rows] > -np.inf])
    warps = _evening_warps(draws.inputs, good.inputs)
    nearby, data = nearby_runs(runs, posterior, rows, is_own, draws, warps)
    data = replace(data, has_gradients=False)
    input_map = InputMap.fit(warps, draws.inputs, good.inputs)
    output_map = _output_map(data, good)
    components = np.concatenate([output_map(part) for part in _outputs_in_parts(good)])
    examples = Examples.of(input_map(good.inputs), components, data.is_loglik)
    start = _carried_over(last, examples, good.inputs) if last else None
    network = fit_network(examples, input_map.along_inputs().axes, start)
    design = Design(input_map, output_map, network)
    head = _with_misses_in_nugget(data.head(_N_FOR_KERNEL), design)
    gp = head.fit(design, None, tunes=True)
    guards = np.inf, data.ceiling  # A sheet would leave any sphere.
    hyper = Hyperparameters(
        design, gp.kernel_, nearby[:_N_FOR_KERNEL], head.nugget, 0, *guards, n_selected=len(nearby)
    )
    deficits = deficits_of(posterior, is_own, draws)
    return guarded_expert(hyper, gp, runs, posterior, rows, deficits)


def _with_misses_in_nugget(data: TrainingSet, design: Design) -> TrainingSet:
    """Return the training set with each run's nugget widened by the network's error at that run.

    The network misses far runs by a hundred times as much as typical ones. A kernel that followed
    those would spoil the fit between them, so it takes only the errors that many runs share.
    """
    misses = design.output_map(data.outputs) - design.mean(data.runs.inputs)
    return replace(data, nugget=np.hypot(data.nugget, np.linalg.norm(misses, axis=1)))


def _evening_warps(draws: Array, inputs: Array) -> Array:
    """Return the kinds of warp (d,) that log each input whose runs are more even on a log scale.

    The test is that of Box and Cox (1964), between the logarithm and no transform.
    """
    logs = np.log(np.abs(inputs))
    is_evened = logs.std(axis=0) * np.exp(logs.mean(axis=0)) < inputs.std(axis=0)
    return LOGARITHM * (is_evened & plausible_kinds(draws, inputs)[LOGARITHM])


def _output_map(data: TrainingSet, runs: Runs) -> OutputMap:
    """Return a map that compresses predictions, or one that turns a log-likelihood into nats."""
    outputs = data.outputs
    if data.is_loglik:
        per_output = data.by_outputs[:1]
        link = Link.of(IDENTITY, outputs)
        return OutputMap(link, outputs[data.loglik.argmax()], per_output, 1 / per_output)
    ranges = np.array([(part.min(axis=0), part.max(axis=0)) for part in _outputs_in_parts(runs)])
    typical = data.is_typical
    least = ranges[:, 0].min(axis=0)
    most = ranges[:, 1].max(axis=0)
    return data.output_map(Compression.of(outputs[typical], data.by_outputs[typical], least, most))


def _outputs_in_parts(runs: Runs) -> Iterator[Array]:
    """Yield the runs' outputs a few megabytes at a time."""
    for part in gen_batches(len(runs), 1 + MOST_NUMBERS // runs.take([0]).outputs.size):
        yield imputed(Runs(runs[part]).outputs)


def _carried_over(last: Hyperparameters, examples: Examples, inputs: Array) -> Network | None:
    """Return the network of `last`, rewritten to read the examples' features in place of its own.

    The old features are regressed on the new ones, which is exact unless a warp has changed.
    """
    network = last.network
    if network is None or bool(len(network.squares)) != examples.is_loglik:
        return None
    root_weights = np.sqrt(examples.weights)[:, None]
    design = np.c_[np.ones(len(inputs)), examples.features] * root_weights
    solution = np.linalg.lstsq(design, last.input_map(inputs) * root_weights)[0]
    rewritten = partial(reading, change=solution[1:], shift=solution[0])
    return Network([*map(rewritten, network.layers)], *map(rewritten, network[1:]))
