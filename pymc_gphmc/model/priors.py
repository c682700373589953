"""Draw from the priors as they were when the model was factorised, and find dependent inputs."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from scipy.sparse.csgraph import connected_components

from pymc_gphmc.common.types import Array
from pymc_gphmc.model.batched import Batched
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.forward import interpreted, tolerant, transformed
from pymc_gphmc.model.graph import cut_at, plain
from pymc_gphmc.model.opaque import opaque_nodes
from pymc_gphmc.model.starts import undrawable
from pymc_gphmc.runs.names import labels

_N_SWAPS = 100_000  # about how many evaluations of the prior a test of dependence may take


@np.errstate(all="ignore")
def strict_prior_draws(factorisation: Factorisation, n: int, rng: np.random.Generator) -> Array:
    """Return positions (n, D) from the prior, with NaN for variables that cannot be drawn."""
    model = factorisation.model
    layout = factorisation.layout
    rvs = dict(zip(layout.names, factorisation.free_rvs, strict=True))
    names = sorted(rvs.keys() - undrawable(model), key=layout.names.index)
    parts = [plain(transformed(rvs[name], model)).ravel() for name in names]
    flat = cut_at([pt.concatenate([pt.zeros(0), *parts])], factorisation.prior_data)
    is_drawn = layout.mask(names)
    draw = tolerant(interpreted([], flat, rng), (is_drawn.sum(),))
    draws = np.full((n, layout.size), np.nan)
    draws[:, is_drawn] = [draw() for _ in range(n)]
    return draws


def parameters(factorisation: Factorisation, positions: Array) -> tuple[Array, list[str], Array]:
    """Return the parameters' values (n, k) on the trace's scale, their labels and variable names.

    A variable whose bounds come from the simulator stays on its unconstrained scale, since
    transforming it would cost a call.
    """
    graph = factorisation.graph
    tensors = {}
    for rv, value in zip(factorisation.free_rvs, graph.values, strict=True):
        tensor = graph.quantities[rv.name]
        tensors[rv.name] = value if opaque_nodes([tensor]) else tensor
    arrays = factorisation.function_of([*tensors.values()])(positions)
    coords = {name: graph.labelled.get(tensor, ()) for name, tensor in tensors.items()}
    return (
        np.hstack([each.reshape(len(each), -1) for each in arrays]),
        labels(tensors, [each.shape[1:] for each in arrays], coords),
        np.repeat([*tensors], [each[0].size for each in arrays]),
    )


@np.errstate(all="ignore")
def dependent_groups(factorisation: Factorisation, draws: Array, others: Array) -> Array:
    """Return a group number (d,) for each input, shared by inputs that are dependent a priori.

    Two inputs are dependent if they read the same coordinate, or two coordinates that interact in
    the log prior, so that the effect of changing one depends on the other. The test changes
    coordinates from their values in `draws`, which the constraints allow, to those in `others`.
    Rows of `others` that a constraint rules out should come first.
    """
    layout = factorisation.layout
    potentials = _potentials(factorisation)
    read, priors = _behind(factorisation, [*factorisation.partition.inputs, *potentials])
    density = factorisation.function_of([pt.sum([*potentials, *priors])])
    swaps = np.eye(layout.size, dtype=bool)[layout.mask([value.name for value in read])]
    moves = _moves(factorisation.before, swaps, draws, others)
    n = np.clip(_N_SWAPS // len(swaps) ** 2, 1, len(draws))
    draws = draws[:n]
    others = others[:n]
    precision = np.sqrt(np.finfo(pytensor.config.floatX).eps)

    def logp(masks: Array) -> Array:
        positions = np.where(masks[:, None], others, draws).reshape(-1, layout.size)
        return np.nan_to_num(density(positions)[0], nan=-np.inf, neginf=-np.inf).reshape(-1, n)

    unchanged = density(draws)[0]
    alone = logp(swaps)
    links = np.block([[np.eye(len(swaps)), moves], [moves.T, np.eye(moves.shape[1])]])
    groups = connected_components(links)[1]
    for i, swap in enumerate(swaps):
        # Pairs that are in one group already need no test, and in a field those are nearly all.
        untested = i + np.flatnonzero(groups[i : len(swaps)] != groups[i])
        if len(untested):
            together = logp(swaps[untested] | swap) + unchanged
            is_apart = np.isclose(together, alone[untested] + alone[i], precision, precision)
            tied = groups[[i, *untested[~is_apart.all(axis=1)]]]
            groups[np.isin(groups, tied)] = tied.min()
    return groups[len(swaps) :]


@np.errstate(all="ignore")
def inputs_from(factorisation: Factorisation, name: str, draws: Array) -> Array:
    """Return a mask (d,) of the inputs that share a coordinate with the variable called `name`.

    A variable that is computed from the simulator's outputs has none.
    """
    tensor = factorisation.graph.quantities[name]
    others = draws[::-1]
    if opaque_nodes([tensor]):
        return np.zeros(factorisation.simulator.n_inputs, bool)
    variable = factorisation.function_of([tensor.ravel()])
    swaps = np.eye(factorisation.layout.size, dtype=bool)
    is_read = _moves(variable, swaps, draws, others).any(axis=1)
    return _moves(factorisation.before, np.array([is_read]), draws, others)[0]


def is_accepted(factorisation: Factorisation, draws: Array, rng: np.random.Generator) -> Array:
    """Return a mask (n,) that thins `draws` by rejection, to follow the inputs' Potentials."""
    read, _ = _behind(factorisation, factorisation.partition.inputs)
    terms = [term for term in _potentials(factorisation) if not read.isdisjoint(ancestors([term]))]
    [weights] = factorisation.function_of([pt.sum(terms)])(draws)
    return weights - weights.max() >= -rng.exponential(size=len(draws))


def _potentials(factorisation: Factorisation) -> list[Variable]:
    """Return the Potentials that need no call, which count as a part of the prior."""
    graph = factorisation.graph
    cheap = set(ancestors([factorisation.partition.before]))
    return [term for term in graph.likelihoods[len(graph.observed) :] if term in cheap]


def _behind(
    factorisation: Factorisation, tensors: list[Variable]
) -> tuple[set[Variable], list[Variable]]:
    """Return the value variables that `tensors` read, with their parents, and their log priors."""
    graph = factorisation.graph
    priors = dict(zip(graph.values, graph.priors, strict=True))
    cheap = set(ancestors([factorisation.partition.before]))
    read = priors.keys() & {*ancestors(tensors)}
    terms = []
    for value in reversed(graph.values):  # Children come after their parents.
        if value in read and priors[value] in cheap:
            terms.append(priors[value])
            read |= priors.keys() & {*ancestors([priors[value]])}
    return read, terms


def _moves(function: Batched, swaps: Array, draws: Array, others: Array) -> Array:
    """Return a mask (s, k) of the numbers in `function`'s first result that each swap changes.

    A swap (D,) marks the coordinates that go from their values in `draws` to those in `others`.
    """
    n = min(_N_SWAPS // len(swaps), len(draws))
    draws = draws[:n]
    others = others[:n]
    values = function(draws)[0]
    changed = (function(np.where(swap, others, draws))[0] for swap in swaps)
    return np.array([np.any(abs(each - values) > 1e-13 * abs(values), axis=0) for each in changed])
