"""Hand a vectorised blackbox the arguments of many calls at once."""

import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pymc_gphmc.common.errors import EvaluationError
from pymc_gphmc.common.types import Array
from pymc_gphmc.execution.call import Finished
from pymc_gphmc.execution.gather import call_here
from pymc_gphmc.execution.invocations import Invocation

Results = dict[Hashable, list[Array]]  # by the invocations' keys


def run_together(
    simulator: Any, points: Array, phase: str, jacobian: bool, n_parallel: int
) -> Finished:
    """Yield each point's index and run, invoking vectorised blackboxes on many rows at once.

    A dry run of each call finds its blackboxes' arguments. The invocations are then made together,
    and each call is completed from their results.
    """
    for first in range(0, len(points), n_parallel):
        began = time.perf_counter()
        chunk = points[first : first + n_parallel]
        results = _invoke_all(_needed_invocations(simulator, chunk), n_parallel)
        prepared = simulator.answered_by(partial(_look_up, results))
        seconds = (time.perf_counter() - began) / len(chunk)
        for index, point in enumerate(chunk, first):
            run = call_here(prepared, point, phase, jacobian)
            yield index, replace(run, seconds=run.seconds + seconds)


def _look_up(results: Results, invocation: Invocation) -> list[Array]:
    """Return an invocation's `results` from the batch, or else make it now."""
    return results.get(invocation.key) or invocation.op.invoke(invocation)


def _needed_invocations(simulator: Any, points: Array) -> list[Invocation]:
    """Return the invocations of vectorised blackboxes that calls at `points` would make.

    Arguments that come from another blackbox's result are not known yet, so an invocation that has
    such an argument is left out.
    """
    invocations = []

    def record(invocation: Invocation) -> list[Array]:
        op, args, _ = invocation
        if op.box.is_vectorised and not any(np.isnan(arg).all() and arg.size for arg in args):
            invocations.append(invocation._replace(args=[arg.copy() for arg in args]))
        return [np.full(shape, np.nan) for shape in op.shapes_at(args) or [()] * len(op.keys)]

    for point in points:
        simulator.dry_run(point, record)
    return invocations


def _invoke_all(invocations: list[Invocation], n_parallel: int) -> Results:
    """Return the results of the `invocations` by key, invoking up to `n_parallel` rows at once.

    An exception does not say which row raised it, so the rows of a failed batch are left out, and
    are later invoked one at a time.
    """
    alike = defaultdict(list)
    for invocation in invocations:
        alike[invocation.op.identity, *map(np.shape, invocation.args)].append(invocation)
    results: Results = {}
    for rows in alike.values():
        for first in range(0, len(rows), n_parallel):
            batch = rows[first : first + n_parallel]
            try:
                answers = batch[0].op.invoke_rows(batch)
            except EvaluationError:
                raise
            except Exception:
                continue
            results |= {row.key: answer for row, answer in zip(batch, answers, strict=True)}
    return results
