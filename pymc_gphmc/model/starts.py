"""Find points to start the search from: the initial point, and draws from the prior."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_fn
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from pymc_gphmc.common.types import Array
from pymc_gphmc.model.forward import posterior_of
from pymc_gphmc.model.layout import Layout
from pymc_gphmc.model.opaque import opaque_nodes

Initvals = Mapping[Any, Any] | Sequence[Mapping[Any, Any] | None]


def point_or_trace(initvals: Any) -> tuple[Initvals | None, Any]:
    """Return `(None, initvals)` if `initvals` is a trace, and otherwise `(initvals, None)`."""
    return (initvals, None) if posterior_of(initvals) is None else (None, initvals)


def initial_point(model: pm.Model, initvals: Initvals | None) -> dict[str, Array]:
    """Return PyMC's initial point, in the order and dtypes of the value variables."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        point = make_initial_point_fn(model=model, overrides=_for_first_chain(initvals))(0)
    return {v.name: np.asarray(point[v.name], dtype=v.dtype) for v in model.value_vars}


def _for_first_chain(initvals: Initvals | None) -> dict[Any, Any]:
    """Return the first chain's initial values, from any form of `initvals` that PyMC accepts."""
    chains: Any = initvals if isinstance(initvals, list | tuple) else [initvals]
    if all(chain is None or isinstance(chain, Mapping) for chain in chains):
        return dict(next(iter(chains), None) or {})
    try:
        return dict[Any, Any](initvals)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise TypeError(
            "initvals must be a dict from variables or their names to values, a list with one "
            f"for each chain, or a trace with a posterior, not {initvals!r:.80}."
        ) from None


def improper_variables(model: pm.Model) -> list[Variable]:
    """Return the free variables whose prior is `Flat` or `HalfFlat`."""
    flat = (pm.Flat, pm.HalfFlat)
    return [rv for rv in model.free_RVs if isinstance(rv.owner.op, flat)]


def simulated_variables(model: pm.Model) -> list[Variable]:
    """Return the free variables whose prior reads an opaque Op, so that a draw costs a call."""
    return [rv for rv in model.free_RVs if opaque_nodes([rv])]


def undrawable(model: pm.Model) -> list[str]:
    """Return the names of the value variables that cannot be drawn from the prior.

    Such a variable, or one of its ancestors, has a prior that is flat or that costs a call.
    """
    roots = {*improper_variables(model), *simulated_variables(model)}
    variables = [rv for rv in model.free_RVs if not roots.isdisjoint(ancestors([rv]))]
    return [model.rvs_to_values[rv].name for rv in variables]


def prior_draws(
    model: pm.Model, layout: Layout, initial: Array, n: int, rng: np.random.Generator
) -> Array:
    """Return positions (n, D) from the prior, with NaN for a variable that cannot be drawn.

    The children of such a variable are drawn as if it had its `initial` value.
    """
    point = layout.unflatten(initial)
    undrawn = improper_variables(model) + simulated_variables(model)
    names = [model.rvs_to_values[rv].name for rv in undrawn]
    overrides = {rv: "prior" for rv in model.free_RVs if rv not in undrawn}
    overrides |= {name: point[name] for name in names}
    try:
        draw = make_initial_point_fn(model=model, overrides=overrides)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            draws = np.array([layout.flatten(draw(int(s))) for s in rng.integers(2**31, size=n)])
    except NotImplementedError:  # A CustomDist may have no `random`.
        draws = np.full((n, layout.size), np.nan)
    return np.where(layout.mask(names), np.nan, draws)
